//! Errors outside MCP, as problem details (RFC 9457).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, ResponseError};
use rookery_actors::model::error::Chain;
use rookery_actors::model::json::shorten;
use rookery_actors::model::time::Moment;
use rookery_actors::router::RefusedEvent;
use rookery_actors::store::StoreError;
use serde::Serialize;
use utoipa::ToSchema;

/// Lets a warning be logged once in ten seconds, since an outage fails many requests for one cause.
pub struct Seldom(AtomicU64);

impl Seldom {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn is_due(&self) -> bool {
        let period = Moment::now().seconds() / 10;
        self.0.swap(period, Relaxed) != period
    }
}

#[derive(Debug, Serialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub title: &'static str,
    pub status: u16,
    /// The cause, and what to do about it.
    pub detail: String,
    /// For ingest: the place of the event in the request, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// For ingest: where the payload breaks its schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pointer: Option<Box<str>>,
    /// For the list of refusals.
    #[serde(skip)]
    pub event: Option<Box<RefusedEvent>>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self {
            kind: "about:blank",
            title: status.canonical_reason().unwrap_or("Error"),
            status: status.as_u16(),
            detail: detail.into(),
            index: None,
            pointer: None,
            event: None,
        }
    }

    /// Notes which event was refused.
    pub fn about(self, id: Option<&str>, name: Option<&str>, workspace: Option<&str>) -> Self {
        let [id, name, workspace] = [id, name, workspace].map(|text| Some(shorten(text?, 200).into_owned()));
        Self { event: Some(RefusedEvent { id, name, workspace }.into()), ..self }
    }

    pub fn bad_request(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn unauthorized(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, detail)
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn too_large(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    }

    pub fn unprocessable(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail)
    }

    pub fn unavailable(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Busy => Self::new(
                StatusCode::TOO_MANY_REQUESTS,
                "The event log is not keeping up. Nothing was stored; send it again after Retry-After.",
            ),
            StoreError::Full(cause) => {
                Self::unavailable(format!("Nothing can be stored, because {cause}. Send it again after Retry-After."))
            }
            // The cause can name files and hosts, so it is for the log alone.
            StoreError::Failed(cause) => {
                static SELDOM: Seldom = Seldom::new();
                if SELDOM.is_due() {
                    tracing::warn!(cause = %Chain(&cause), "a request met a storage error");
                }
                Self::unavailable(
                    "The router cannot use its storage; its log has the cause. Send it again after Retry-After.",
                )
            }
        }
    }
}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self.status {
            401 => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            429 => response.insert_header((header::RETRY_AFTER, 1)),
            503 => response.insert_header((header::RETRY_AFTER, 2)),
            _ => &mut response,
        };
        response.content_type("application/problem+json").json(self)
    }
}
