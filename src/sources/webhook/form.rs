//! Form bodies and queries.

use std::borrow::Cow;

use rookery_actors::model::json;

use crate::web::problem::Problem;

/// A form is read before its signature is known to be good, so it may not cost much.
const FIELDS: usize = 10_000;

/// Sorted by name, with the values of one name in their order.
pub struct Form<'a>(pub Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Form<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self, Problem> {
        let mut fields: Vec<_> = url::form_urlencoded::parse(bytes).take(FIELDS + 1).collect();
        if fields.len() > FIELDS {
            return Err(Problem::too_large(format!("The form has more than {FIELDS} fields.")));
        }
        fields.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(Self(fields))
    }

    /// As it is signed: the values of one name are sorted too, and each counts once.
    pub fn canonical(mut self) -> Self {
        self.0.sort();
        self.0.dedup();
        self
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    /// An object of strings, with a list for a name that repeats.
    pub fn to_json(&self) -> String {
        let mut object = String::from("{");
        for fields in self.0.chunk_by(|(a, _), (b, _)| a == b) {
            let value = match fields {
                [(_, value)] => json::quote(value),
                fields => serde_json::Value::from_iter(fields.iter().map(|(_, value)| &**value)).to_string(),
            };
            json::push(&mut object, Some(&fields[0].0), &value);
        }
        object + "}"
    }
}
