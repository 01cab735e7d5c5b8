//! Where a value is in a provider's request: a field of the body, or a text made of fields and headers.

use std::str::FromStr;

use actix_web::http::header::HeaderName;
use rookery_actors::model::json;
use serde::Deserialize;

/// One name or several, of which the first that is there counts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Names {
    One(String),
    Many(Vec<String>),
    #[default]
    #[serde(skip)]
    None,
}

impl Names {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
            Self::None => &[],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all().is_empty()
    }
}

/// A JSON pointer into one item of a request. Each `..` before it goes up a level.
#[derive(Clone, Debug)]
pub struct Pointer {
    pub up: usize,
    pub steps: Vec<String>,
}

impl FromStr for Pointer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut up, mut rest) = (0, text);
        while let Some(after) = rest.strip_prefix(if up == 0 { ".." } else { "/.." }) {
            (up, rest) = (up + 1, after);
        }
        if !(rest.starts_with('/') || rest.is_empty() && up > 0) {
            return Err(format!("{text:?} is not a JSON pointer, which starts with \"/\""));
        }
        let steps: Vec<_> = json::steps(rest).collect();
        if steps.iter().any(|step| step == "*") {
            return Err(format!("{text:?} must name one value; to make an event of each item, put the `*` in `each`"));
        }
        Ok(Self { up, steps })
    }
}

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    /// A field's text, which must begin with `prefix` and is taken without it.
    Field {
        pointer: Pointer,
        prefix: String,
    },
    Header(HeaderName),
    /// The name under which the item stands in its object.
    Key,
    /// A hash of what the event says.
    Content,
}

impl Part {
    /// Takes what stands between braces.
    fn placeholder(name: &str) -> Result<Self, String> {
        match (name, name.strip_prefix("header:")) {
            ("key", _) => Ok(Self::Key),
            ("content", _) => Ok(Self::Content),
            (_, Some(header)) => {
                header.parse().map(Self::Header).map_err(|_| format!("{header:?} is no header's name"))
            }
            _ if name.starts_with(['/', '.']) => {
                let (pointer, prefix) = name.split_once('#').unwrap_or((name, ""));
                Ok(Self::Field { pointer: pointer.parse()?, prefix: prefix.into() })
            }
            _ => Err(format!("{{{name}}} is none of {{/pointer}}, {{header:NAME}}, {{key}} and {{content}}")),
        }
    }
}

/// Splits a template into its plain texts, each with the name in the braces after it.
pub fn pieces(mut template: &str) -> Result<Vec<(&str, Option<&str>)>, String> {
    let mut pieces = Vec::new();
    while let Some((text, rest)) = template.split_once('{') {
        let (name, rest) = rest.split_once('}').ok_or("a { is not closed")?;
        pieces.push((text, Some(name)));
        template = rest;
    }
    pieces.push((template, None));
    Ok(pieces)
}

#[derive(Clone, Debug)]
pub enum Place {
    /// The value keeps its JSON type.
    Field(Pointer),
    /// It is there if each of its parts is.
    Template(Vec<Part>),
}

impl Place {
    fn template(text: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        for (text, name) in pieces(text)? {
            parts.extend((!text.is_empty()).then(|| Part::Text(text.into())));
            parts.extend(name.map(Part::placeholder).transpose()?);
        }
        Ok(Self::Template(parts))
    }

    /// How many levels it goes up at most.
    pub fn height(&self) -> usize {
        let of_part = |part: &Part| if let Part::Field { pointer, .. } = part { pointer.up } else { 0 };
        match self {
            Self::Field(pointer) => pointer.up,
            Self::Template(parts) => parts.iter().map(of_part).max().unwrap_or(0),
        }
    }
}

impl FromStr for Place {
    type Err = String;

    /// A text without a placeholder is taken for a pointer, so that one which lacks its slash is noticed.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('{') && !text.starts_with('/') { Self::template(text) } else { text.parse().map(Self::Field) }
    }
}

/// Places of which the first that is there counts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Names")]
pub struct Places {
    pub all: Vec<Place>,
    /// The first as it is written, for messages.
    pub name: String,
}

impl Places {
    fn new(names: &Names, read: impl Fn(&str) -> Result<Place, String>) -> Result<Self, String> {
        let all = names.all().iter().map(|text| read(text)).collect::<Result<_, _>>()?;
        Ok(Self { all, name: names.all().first().cloned().unwrap_or_default() })
    }

    /// Reads templates that may be plain text.
    pub fn texts<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::new(&Names::deserialize(input)?, Place::template).map_err(serde::de::Error::custom)
    }

    /// Reads the names of headers.
    pub fn headers<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let header = |name: &str| Place::template(&format!("{{header:{name}}}"));
        Self::new(&Names::deserialize(input)?, header).map_err(serde::de::Error::custom)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

impl TryFrom<Names> for Places {
    type Error = String;

    fn try_from(names: Names) -> Result<Self, String> {
        Self::new(&names, str::parse)
    }
}
