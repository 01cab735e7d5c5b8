//! Reads request bodies within limits on size, time and the memory that all of them hold.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::http::StatusCode;
use actix_web::web::{Bytes, BytesMut, Payload};
use futures_util::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::budget::Budget;
use super::header;
use super::problem::Problem;
use crate::config::Limits;

/// The bodies in memory at once, unless one request may be larger.
const BUDGET_BYTES: usize = 256 * 1024 * 1024;
/// Each of these that arrives earns a body another second.
const BYTES_PER_SECOND: u32 = 16 * 1024;
/// Larger bodies are parsed off the thread that serves other requests.
const INLINE_BYTES: usize = 64 * 1024;
/// JSON compresses to about a tenth. Without a limit, 25 KB from anybody would be inflated to 25 MB.
const OPEN_INFLATION: usize = 100;
/// For forms and the admin API.
pub const SMALL_BYTES: usize = 64 * 1024;

pub struct Bodies {
    budget: Budget,
    /// Large bodies that are being parsed or stored. A parsed one takes several times its size.
    large: Arc<Semaphore>,
    timeout: Duration,
    /// How many times its size a compressed body may have when decompressed.
    inflation: usize,
}

pub struct Body {
    bytes: Bytes,
    is_gzip: bool,
    limit: usize,
    _share: Option<OwnedSemaphorePermit>,
}

fn over(limit: usize) -> Problem {
    Problem::too_large(format!("The body is larger than the limit of {limit} bytes; send less in each request."))
}

fn busy() -> Problem {
    let detail = "The router holds as many request bodies as it can; send it again after Retry-After.";
    Problem::new(StatusCode::TOO_MANY_REQUESTS, detail)
}

impl Bodies {
    /// For routes that need no key.
    pub fn open(limits: &Limits) -> Self {
        Self { inflation: OPEN_INFLATION, ..Self::new(limits) }
    }

    pub fn new(limits: &Limits) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            budget: Budget::new(BUDGET_BYTES.max(2 * limits.ingest_bytes), limits.body_timeout),
            large: Semaphore::new(cores + 1).into(),
            timeout: limits.body_timeout,
            inflation: usize::MAX,
        }
    }

    pub async fn read(&self, request: &HttpRequest, mut payload: Payload, limit: usize) -> Result<Body, Problem> {
        let is_gzip = match header(request, "content-encoding").map(str::to_ascii_lowercase).as_deref() {
            None | Some("identity" | "") => false,
            Some("gzip" | "x-gzip") => true,
            Some(_) => {
                return Err(Problem::new(
                    StatusCode::UNSUPPORTED_MEDIA_TYPE,
                    "The only Content-Encoding that is understood is gzip.",
                ));
            }
        };
        let declared = header(request, "content-length").and_then(|length| length.parse::<usize>().ok()).unwrap_or(0);
        if declared > limit {
            return Err(over(limit));
        }
        let (mut first, mut joined, mut share) = (None::<Bytes>, BytesMut::new(), None::<OwnedSemaphorePermit>);
        let (mut length, mut upload) = (0, None);
        loop {
            let chunk = match payload.next().now_or_never() {
                Some(chunk) => chunk,
                None => {
                    let upload = upload.get_or_insert_with(|| self.budget.begin_upload());
                    let earned = upload.began() + Duration::from_secs(length as u64) / BYTES_PER_SECOND;
                    let slow = |_| {
                        Problem::new(StatusCode::REQUEST_TIMEOUT, "The body came too slowly; see limits.body_timeout.")
                    };
                    tokio::select! {
                        biased;
                        () = upload.displaced(length) => return Err(busy()),
                        chunk = timeout_at(earned.min(Instant::now()) + self.timeout, payload.next()) => chunk.map_err(slow)?,
                    }
                }
            };
            let Some(chunk) = chunk else { break };
            let chunk = chunk.map_err(|error| Problem::bad_request(format!("The body could not be read: {error}.")))?;
            length += chunk.len();
            if length > limit {
                return Err(over(limit));
            }
            let permit = self.budget.take(chunk.len(), declared.max(length), upload.as_ref()).await.ok_or_else(busy)?;
            match &mut share {
                None => (share, first) = (Some(permit), Some(chunk)),
                Some(share) => {
                    share.merge(permit);
                    first.take().iter().chain([&chunk]).for_each(|chunk| joined.extend_from_slice(chunk));
                }
            }
        }
        let limit = limit.min(length.saturating_mul(self.inflation).max(SMALL_BYTES));
        Ok(Body { bytes: first.unwrap_or_else(|| joined.freeze()), is_gzip, limit, _share: share })
    }

    /// Hands the decompressed body to `parse`. Keep the guard for as long as the result takes memory.
    pub async fn parse<T: Send + 'static>(
        &self,
        body: Body,
        parse: impl FnOnce(&[u8]) -> Result<T, Problem> + Send + 'static,
    ) -> Result<(T, Option<OwnedSemaphorePermit>), Problem> {
        if !body.is_gzip && body.bytes.len() <= INLINE_BYTES {
            return Ok((parse(&body.bytes)?, None));
        }
        let permit = self.large.clone().acquire_owned().await.ok();
        let parsed = tokio::task::spawn_blocking(move || Ok((parse(&body.decompressed()?)?, permit)));
        parsed.await.map_err(|_| {
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "Reading the body failed; the router's log has the cause.")
        })?
    }

    /// A small JSON body, whatever content type it claims.
    pub async fn json<T: DeserializeOwned>(&self, request: &HttpRequest, payload: Payload) -> Result<T, Problem> {
        let body = self.read(request, payload, SMALL_BYTES).await?;
        let bytes = body.decompressed()?;
        let value: serde_json::Value = match text(&bytes)?.trim() {
            "" => serde_json::json!({}),
            text => serde_json::from_str(text)
                .map_err(|error| Problem::bad_request(format!("The body is not JSON: {error}.")))?,
        };
        serde_path_to_error::deserialize(value)
            .map_err(|error| Problem::unprocessable(format!("The body is wrong: {error}.")))
    }
}

impl Body {
    pub fn decompressed(&self) -> Result<Cow<'_, [u8]>, Problem> {
        if !self.is_gzip {
            return Ok(Cow::Borrowed(&self.bytes));
        }
        let mut bytes = Vec::new();
        let read =
            flate2::bufread::MultiGzDecoder::new(&*self.bytes).take(self.limit as u64 + 1).read_to_end(&mut bytes);
        read.map_err(|error| {
            Problem::bad_request(format!("The body is not gzip, though Content-Encoding says so: {error}."))
        })?;
        if bytes.len() > self.limit { Err(over(self.limit)) } else { Ok(bytes.into()) }
    }
}

/// The text of a body, without its byte-order mark.
pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>, Problem> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        _ => Err(Problem::bad_request("The body is not UTF-8; send it in that encoding.")),
    }
}
