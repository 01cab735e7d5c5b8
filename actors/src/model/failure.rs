//! The ways in which a request to a callback fails, and what `Retry-After` asks for.

use std::error::Error;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::error::Cause;
use crate::model::time::Moment;

/// The order of the variants is part of the storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("the host name does not resolve")]
    Unresolved,
    #[error("the address is not public, and not in callbacks.allow_networks")]
    Forbidden,
    #[error("the connection was refused")]
    Refused,
    #[error("the connection broke, or the answer was not HTTP")]
    Broken,
    #[error("the TLS handshake failed")]
    Tls,
    #[error("no answer came in time")]
    Timeout,
    #[error("the answer had status {0}")]
    Status(u16),
    #[error("the body of the answer was cut short, too long, or not what was asked for")]
    WrongBody,
    #[error(
        "its certificate's issuer is unknown; the server has to send its intermediate certificates too, and a private root belongs in callbacks.ca_file"
    )]
    UnknownIssuer,
    #[error(
        "its certificate is marked as a CA's, as `openssl req -x509` does by default; make it with -addext basicConstraints=CA:FALSE"
    )]
    CaCertificate,
    #[error("its certificate is for another name, or lacks a subjectAltName")]
    OtherName,
    #[error("its certificate has expired, or is not valid yet")]
    OutOfDate,
}

/// A failure with what caused it, which is for operators alone.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{failure}")]
pub struct CallbackError {
    pub failure: Failure,
    #[source]
    cause: Option<Cause>,
}

impl From<Failure> for CallbackError {
    fn from(failure: Failure) -> Self {
        Self { failure, cause: None }
    }
}

impl Failure {
    pub fn because(self, cause: impl Into<Box<dyn Error + Send + Sync>>) -> CallbackError {
        CallbackError { failure: self, cause: Some(Cause::new(cause)) }
    }

    /// Whether the callback may have refused just this payload, and did not say that it is busy or away.
    pub fn may_be_refusal(self) -> bool {
        matches!(self, Self::Status(status) if !matches!(status, 408 | 429 | 502..=504))
    }

    /// The class of the failure, which is all that a client may learn of it.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Unresolved | Self::Forbidden | Self::Refused | Self::Broken => "connection_refused",
            Self::Tls | Self::UnknownIssuer | Self::CaCertificate | Self::OtherName | Self::OutOfDate => "tls_error",
            Self::Timeout => "timeout",
            Self::Status(400..500) => "http_4xx",
            Self::Status(500..) => "http_5xx",
            Self::Status(_) | Self::WrongBody => "challenge_failed",
        }
    }

    /// What a client can do about this class of failure.
    pub fn advice(self) -> &'static str {
        match self.reason() {
            "connection_refused" => {
                "it could not be reached. It must be listening on a public address, or on one in the router's callbacks.allow_networks."
            }
            "tls_error" => "the TLS handshake failed. It needs a certificate for its name that the router trusts.",
            "timeout" => {
                "it did not answer in time. Answer the challenge at once, while events/subscribe is still waiting."
            }
            _ => {
                "it must answer the signed verification POST, without a redirect, with a 2xx status and {\"challenge\": the value sent}."
            }
        }
    }
}

/// Reads `Retry-After` as seconds or as a date.
pub fn retry_after(header: &str, now: Moment) -> Option<Duration> {
    let date = || httpdate::parse_http_date(header).ok().map(|date| Moment::from(date).since(now));
    header.trim().parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_or_ignored() {
        let seconds = |header| retry_after(header, Moment(784_111_717_000)).map(|wait| wait.as_secs());
        let headers =
            ["7", "Sun, 06 Nov 1994 08:49:37 GMT", "Sat, 05 Nov 1994 08:49:37 GMT", "9999999999", "-1", "1e30", ""];
        assert_eq!(headers.map(seconds), [Some(7), Some(60), Some(0), Some(9_999_999_999), None, None, None]);
    }
}
