//! A provider's own webhook: one verifier and one reader, driven by the source's settings.

use std::borrow::Cow;
use std::time::Duration;

use actix_web::http::header::HeaderMap;
use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::catalog::Catalog;
use rookery_actors::model::event::{Event, EventId, Submission};
use rookery_actors::model::json;
use rookery_actors::model::limits::READ_VALUES;
use rookery_actors::model::secret::{decode_secret, hmac};
use rookery_actors::model::time::Moment;
use subtle::ConstantTimeEq;

use super::parse::{about_event, checked, id_text, timestamp, unquote};
use crate::config::{DEFAULT_WORKSPACE, Encoding, KeyForm, Names, Source, check_tenant, secret_from};
use crate::web::body;
use crate::web::problem::Problem;

/// What Standard Webhooks, Stripe and Slack allow.
const TOLERANCE: Duration = Duration::from_secs(300);
/// As seconds this is the year 5138, and as milliseconds 1973.
const MILLISECONDS_FROM: u64 = 100_000_000_000;

pub struct Provider {
    pub source: Source,
    keys: Vec<Vec<u8>>,
}

pub enum Taken {
    Event(Box<Event>),
    /// The name of a type that the catalog lacks.
    Ignored(String),
    /// The JSON with which to answer the provider's check of the address.
    Echo(String),
}

fn header<'a>(headers: &'a HeaderMap, names: &Names) -> Option<&'a str> {
    names.all().iter().find_map(|name| headers.get(name.as_str())?.to_str().ok())
}

/// A body's members, so that each look-up does not read all of it again.
struct Members<'a>(Vec<(Cow<'a, str>, &'a str)>);

impl<'a> Members<'a> {
    fn of(body: &'a str) -> Result<Self, Problem> {
        let mut members = Vec::new();
        json::each_member(body, |key, value| members.extend((members.len() <= READ_VALUES).then_some((key, value))))
            .ok_or_else(|| Problem::bad_request("The signature is good, but the body is not a JSON object."))?;
        if members.len() > READ_VALUES {
            return Err(Problem::too_large(format!("The body has more than {READ_VALUES} members.")));
        }
        Ok(Self(members))
    }

    fn at(&self, pointer: &str) -> Option<&'a str> {
        let (first, rest) =
            (json::steps(pointer).next()?, pointer.get(1..)?.find('/').map_or("", |at| &pointer[at + 1..]));
        json::pointed(self.0.iter().rfind(|(key, _)| *key == first)?.1, rest).filter(|text| *text != "null")
    }

    fn first(&self, pointers: &Names) -> Option<&'a str> {
        pointers.all().iter().find_map(|pointer| self.at(pointer))
    }

    fn text(&self, pointers: &Names) -> Option<Cow<'a, str>> {
        id_text(self.first(pointers)).ok().flatten()
    }
}

fn epoch_time(text: &str) -> Option<Moment> {
    text.parse().ok().map(|number: u64| Moment(if number < MILLISECONDS_FROM { number * 1000 } else { number }))
}

impl Provider {
    pub fn new(source: &Source) -> anyhow::Result<Self> {
        let key = |variable: &String| {
            let (owner, form) = (format!("the source {:?}", source.name), "whsec_ followed by base64");
            let secret = secret_from(variable, &owner)?;
            match source.key {
                KeyForm::Text => Ok(secret.into_bytes()),
                KeyForm::Whsec => decode_secret(&secret)
                    .filter(|key| !key.is_empty())
                    .with_context(|| format!("{owner} needs {form} in {variable}")),
            }
        };
        Ok(Self {
            keys: source.secret_env.all().iter().map(key).collect::<anyhow::Result<_>>()?,
            source: source.clone(),
        })
    }

    /// The items of the signature header. Without one, the body need not be read.
    pub fn signature_items<'a>(
        &self,
        headers: &'a HeaderMap,
    ) -> Result<impl Iterator<Item = &'a str> + Clone + use<'a>, Problem> {
        let missing = || {
            Problem::unauthorized(format!(
                "The request has no {} header; set the webhook's secret at the provider.",
                self.source.header.all()[0]
            ))
        };
        Ok(header(headers, &self.source.header)
            .ok_or_else(missing)?
            .split(self.source.separator.unwrap_or(' '))
            .map(str::trim))
    }

    fn verify(&self, headers: &HeaderMap, bytes: &[u8], now: Moment) -> Result<(), Problem> {
        let (source, items) = (&self.source, self.signature_items(headers)?);
        let in_items = || {
            source.timestamp_prefix.as_ref().and_then(|prefix| items.clone().find_map(|item| item.strip_prefix(prefix)))
        };
        let (time, id) = (
            header(headers, &source.timestamp_header).or_else(in_items).unwrap_or_default(),
            header(headers, &source.id_header).unwrap_or_default(),
        );
        let signed = source.signed.as_deref().unwrap_or("{body}");
        let fill = |part: &str| {
            part.split("{id}").map(|piece| piece.replace("{timestamp}", time)).collect::<Vec<_>>().join(id)
        };
        let (before, after) =
            signed.split_once("{body}").map(|(before, after)| (fill(before), fill(after))).unwrap_or_default();
        let decode = |item: &str| match (item.strip_prefix(&source.signature_prefix)?, source.encoding) {
            (text, Encoding::Hex) => hex::decode(text).ok(),
            (text, Encoding::Base64) => BASE64_STANDARD.decode(text).ok(),
        };
        let given: Vec<_> = items.clone().filter_map(decode).collect();
        let mut expected = self.keys.iter().map(|key| hmac(key, [before.as_bytes(), bytes, after.as_bytes()]));
        if !expected.any(|expected| given.iter().any(|given| bool::from(given.ct_eq(&expected)))) {
            return Err(Problem::unauthorized(
                "The signature does not match; the provider and the router must have the same secret, and nothing between them may change the body.",
            ));
        }
        if signed.contains("{timestamp}") { self.require_fresh(Some(time), now) } else { Ok(()) }
    }

    fn require_fresh(&self, time: Option<&str>, now: Moment) -> Result<(), Problem> {
        let tolerance = self.source.tolerance.unwrap_or(TOLERANCE);
        if time.and_then(epoch_time).is_some_and(|time| time.since(now).max(now.since(time)) <= tolerance) {
            return Ok(());
        }
        Err(Problem::unauthorized(format!(
            "The signed timestamp is not within {} of now; check the router's clock.",
            humantime::format_duration(tolerance)
        )))
    }

    pub fn take(&self, headers: &HeaderMap, bytes: &[u8], catalog: &Catalog, now: Moment) -> Result<Taken, Problem> {
        self.verify(headers, bytes, now)?;
        let source = &self.source;
        let in_form = source
            .form_field
            .as_ref()
            .filter(|field| bytes.starts_with(field.as_bytes()))
            .and_then(|field| url::form_urlencoded::parse(bytes).find(|(key, _)| key == field));
        let text = in_form.map_or_else(|| body::text(bytes), |(_, payload)| Ok(payload))?;
        let members = Members::of(&text)?;
        if !source.timestamp_field.all().is_empty() {
            self.require_fresh(members.text(&source.timestamp_field).as_deref(), now)?;
        }

        let kind = header(headers, &source.type_header).map(Cow::Borrowed).or_else(|| members.text(&source.type_field));
        let place = source.type_header.all().iter().chain(source.type_field.all()).next().map_or("", String::as_str);
        let kind = kind.ok_or_else(|| Problem::unprocessable(format!("The request has no event type in {place}.")))?;
        if let Some(echo) = source.echo.as_ref().filter(|echo| echo.kind == kind) {
            let key = json::steps(&echo.field).last().unwrap_or_default();
            return Ok(Taken::Echo(json::with_member("{}", &key, members.at(&echo.field).unwrap_or("null"))));
        }
        let action = members.first(&source.action_field).and_then(unquote).filter(|action| !action.is_empty());
        let name = [
            source.prefix.as_str(),
            &*kind,
            action.as_ref().map_or("", |_| "."),
            action.as_deref().unwrap_or_default(),
        ]
        .concat();
        let Some(kind) = catalog.get(&name).ok().filter(|kind| kind.definition.from.is_none()) else {
            return Ok(Taken::Ignored(name));
        };

        let workspace = match source.workspace_field.all().first() {
            Some(field) => members
                .text(&source.workspace_field)
                .ok_or_else(|| Problem::unprocessable(format!("The body has no workspace at {field}.")))?,
            None => source.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE).into(),
        };
        check_tenant("workspace_field", &workspace).map_err(Problem::unprocessable)?;
        let id = header(headers, &source.id_header)
            .filter(|id| !id.is_empty())
            .map(Cow::Borrowed)
            .or_else(|| members.text(&source.id_field));
        // A time that cannot be read is no reason to lose the event.
        let timestamp = members
            .text(&source.time_field)
            .and_then(|time| timestamp(&epoch_time(&time).map_or(time.into_owned(), |time| time.to_string())).ok());
        let data = members.first(&source.data_field).filter(|data| data.starts_with('{')).unwrap_or(text.trim());
        let event =
            checked(kind, Submission { workspace: &workspace, id: id.map(|id| EventId::given(&id)), timestamp, data });
        event.map(|event| Taken::Event(event.into())).map_err(|problem| about_event(0, problem))
    }
}

#[cfg(test)]
mod tests {
    use actix_web::http::header::HeaderName;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn no_change_to_a_signed_request_passes(at in 0usize..200, byte in b'!'..b'~') {
            let settings = r#"{"header": "s", "separator": ",", "signature_prefix": "v1=", "timestamp_prefix": "t=", "signed": "{timestamp}.{body}"}"#;
            let provider = Provider { source: serde_json::from_str(settings).unwrap(), keys: vec![b"old".into(), b"new".into()] };
            let verifies = |request: &[u8]| {
                let (signature, body) = request.split_at(request.len() - 7);
                let headers = [(HeaderName::from_static("s"), signature.try_into().unwrap())].into_iter().collect();
                provider.verify(&headers, body, Moment(1_800_000_000_000)).is_ok()
            };
            let good = format!("t=1800000000,v1={}{{\"a\":1}}", hex::encode(hmac(b"new", [b"1800000000.{\"a\":1}"]))).into_bytes();
            let mut changed = good.clone();
            changed[at % good.len()] = byte;
            prop_assert!(verifies(&good));
            prop_assert!(!verifies(&changed) || changed.eq_ignore_ascii_case(&good));
        }
    }
}
