//! The entries of RSS and Atom, in one pass. It goes by names alone and forgives broken markup, as feed readers do.

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::{Entry, Parsed};
use crate::sources::fetched::html;
use crate::sources::fetched::memory::MOST_ITEMS;

const ROOTS: [&str; 3] = ["rss", "feed", "RDF"];
/// Elements whose children count as their parent's.
const OPEN: [&str; 3] = ["channel", "items", "media:group"];

struct Xml<'a> {
    text: &'a str,
    reader: Reader<&'a [u8]>,
    /// That of the root's name, with its colon.
    prefix: String,
}

/// What an element holds.
struct Content<'a> {
    /// With entities and CDATA resolved, and without tags.
    text: String,
    /// As it is written, if it has tags.
    markup: Option<&'a str>,
}

impl Content<'_> {
    fn into_text(self, is_html: bool) -> Option<String> {
        let text = match self.markup {
            Some(markup) => html::to_text(markup, false),
            None if is_html => html::to_text(&self.text, false),
            // Many escape their entities twice.
            None => html::unescape(self.text.trim()),
        };
        Some(text).filter(|text| !text.is_empty())
    }
}

fn attribute(tag: &BytesStart, name: &str) -> Option<String> {
    Some(html::unescape(&tag.try_get_attribute(name).ok()??.value))
}

fn time(text: &str) -> Option<Timestamp> {
    let as_in_mail = || {
        jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true).parse_timestamp(text.replace("UTC", "GMT")).ok()
    };
    text.parse().ok().or_else(as_in_mail)
}

pub fn read(text: &str) -> Result<Parsed> {
    let mut xml = Xml { text, reader: Reader::from_str(text), prefix: String::new() };
    let config = xml.reader.config_mut();
    config.allow_dangling_amp = true;
    config.allow_unmatched_ends = true;
    config.check_end_names = false;
    config.expand_empty_elements = true;
    // A server's warnings may come first.
    let root = loop {
        match xml.reader.read_event()? {
            Event::Start(tag) if ROOTS.contains(&tag.local_name().as_ref()) => break tag,
            Event::Eof => bail!("it has no <rss> or <feed>"),
            _ => {}
        }
    };
    xml.prefix = root.name().0.rsplit_once(':').map(|(prefix, _)| format!("{prefix}:")).unwrap_or_default();
    let (mut feed, mut entries) = (Entry::default(), Vec::new());
    while let Some(tag) = xml.child_of(&root)? {
        if matches!(tag.local_name().as_ref(), "item" | "entry") {
            ensure!(entries.len() < MOST_ITEMS, "it has more than {MOST_ITEMS} entries");
            let mut entry = Entry { id: attribute(&tag, "rdf:about"), ..Entry::default() };
            while let Some(field) = xml.child_of(&tag)? {
                xml.field(&field, &mut entry)?;
            }
            entries.push(entry);
        } else {
            xml.field(&tag, &mut feed)?;
        }
    }
    Ok(Parsed { feed, entries })
}

impl<'a> Xml<'a> {
    fn next(&mut self) -> Result<Event<'a>> {
        match self.reader.read_event()? {
            Event::Eof => bail!("it ends too early"),
            event => Ok(event),
        }
    }

    /// `None` at the end of `parent`.
    fn child_of(&mut self, parent: &BytesStart) -> Result<Option<BytesStart<'a>>> {
        loop {
            match self.next()? {
                Event::Start(tag) if !OPEN.contains(&tag.name().0) => return Ok(Some(tag)),
                Event::End(tag) if tag.name() == parent.name() => return Ok(None),
                _ => {}
            }
        }
    }

    /// Reads to the end of `tag`. Only tags of its own name have to be closed.
    fn content(&mut self, tag: &BytesStart) -> Result<Content<'a>> {
        let (start, mut text, mut has_tags, mut depth) = (self.reader.buffer_position(), String::new(), false, 0);
        loop {
            let end = self.reader.buffer_position();
            match self.next()? {
                Event::Text(part) => text.push_str(&part),
                Event::CData(part) => text.push_str(&part),
                Event::GeneralRef(name) => text.push_str(&html::unescape(&format!("&{};", &*name))),
                Event::Start(inner) => {
                    has_tags = true;
                    depth += usize::from(inner.name() == tag.name());
                }
                Event::End(inner) if inner.name() == tag.name() && depth > 0 => depth -= 1,
                Event::End(inner) if inner.name() == tag.name() => {
                    return Ok(Content {
                        text,
                        markup: self.text.get(start as usize..end as usize).filter(|_| has_tags),
                    });
                }
                _ => {}
            }
        }
    }

    /// RSS has `address (Name)` as text, and Atom the name and the address as elements.
    fn person(&mut self, tag: &BytesStart) -> Result<Option<String>> {
        let content = self.content(tag)?;
        let between = |text: &str, open, close| Some(text.split_once(open)?.1.split_once(close)?.0.to_owned());
        let name = match content.markup {
            Some(markup) => between(markup, "name>", "</")
                .map(|name| html::unescape(&name.replace("<![CDATA[", "").replace("]]>", ""))),
            None => between(&content.text, "(", ")").filter(|_| content.text.contains('@')),
        };
        Ok(name.or(Some(content.text)))
    }

    /// The first element for each field counts.
    fn field(&mut self, tag: &BytesStart, entry: &mut Entry) -> Result<()> {
        let name = tag.name().0;
        let name = name.strip_prefix(&self.prefix).unwrap_or(name);
        if matches!(name, "author" | "dc:creator" | "itunes:author") {
            entry.author = entry.author.take().or(self.person(tag)?);
            return Ok(());
        }
        let content = self.content(tag)?;
        let is_html = attribute(tag, "type").is_some_and(|kind| kind.contains("html"));
        let plain = Some(content.text.trim().to_owned()).filter(|text| !text.is_empty());
        let (place, value) = match name {
            "guid" | "id" => (&mut entry.id, plain),
            "title" => (&mut entry.title, content.into_text(is_html)),
            "link" if attribute(tag, "rel").is_none_or(|rel| rel == "alternate") => {
                (&mut entry.url, attribute(tag, "href").or(plain))
            }
            "enclosure" => (&mut entry.other_url, attribute(tag, "url")),
            "description" => (&mut entry.summary, content.into_text(true)),
            "summary" => (&mut entry.summary, content.into_text(is_html)),
            "content:encoded" => (&mut entry.content, content.into_text(true)),
            "content" | "media:description" => (&mut entry.content, content.into_text(is_html)),
            "pubDate" | "published" | "issued" | "dc:date" => {
                entry.published = plain.as_deref().and_then(time).or(entry.published);
                return Ok(());
            }
            "updated" | "modified" => {
                entry.published = entry.published.or(plain.as_deref().and_then(time));
                return Ok(());
            }
            _ => return Ok(()),
        };
        *place = place.take().or(value);
        Ok(())
    }
}
