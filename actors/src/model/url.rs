//! A callback's address, checked once.

use std::fmt;

use awc::http::Uri;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::model::limits::URL_BYTES;

/// An absolute HTTP or HTTPS URL in normal form, without credentials or fragment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallbackUrl(Box<str>);

impl CallbackUrl {
    /// The error completes a sentence that begins with the name of the field.
    pub fn parse(text: &str, allow_http: bool) -> Result<Self, String> {
        if text.len() > URL_BYTES {
            return Err(format!("is longer than {URL_BYTES} bytes"));
        }
        let url = Url::parse(text)
            .map_err(|error| format!("is not an absolute URL ({error}); give one like https://example.com/hooks"))?;
        if url.scheme() != "https" && !(allow_http && url.scheme() == "http") {
            Err(if allow_http { "must begin with https:// or http://" } else { "must begin with https://" }.into())
        } else if !url.username().is_empty() || url.password().is_some() {
            Err("must not hold a user name or password".into())
        } else if url.fragment().is_some() {
            Err("must not have a #fragment".into())
        } else if let Err(error) = url.as_str().parse::<Uri>() {
            Err(format!("cannot be requested ({error}); percent-encode its special characters"))
        } else {
            Ok(Self(url.as_str().into()))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Scheme, host and port.
    pub fn origin(&self) -> &str {
        &self.0[..self.0.match_indices('/').nth(2).map_or(self.0.len(), |(at, _)| at)]
    }

    /// Path and query.
    pub fn target(&self) -> &str {
        &self.0[self.origin().len()..]
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        self.0
            .split_once('?')
            .is_some_and(|(_, query)| url::form_urlencoded::parse(query.as_bytes()).any(|(key, _)| key == name))
    }
}

impl fmt::Display for CallbackUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn an_accepted_url_splits_where_the_parser_does(text in r"(https?:)?/{0,3}(a|é|\[::1\]|0x7f\.1|u@a)(:[0-9]{1,5})?[/?\\#a \n%é]{0,8}") {
            if let Ok(url) = CallbackUrl::parse(&text, true) {
                let parsed = Url::parse(&text).unwrap();
                prop_assert_eq!(url.origin(), parsed.origin().ascii_serialization());
                prop_assert_eq!(url.target(), &parsed[url::Position::BeforePath..]);
            }
        }
    }
}
