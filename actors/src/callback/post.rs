//! A signed POST. A large one goes out in pieces, so that a callback that hangs holds little memory.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use awc::body::SizedStream;
use awc::http::header::{self, HeaderName, HeaderValue};
use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::OwnedSemaphorePermit;

use crate::model::cursor::{Cursor, Position};
use crate::model::event::Event;
use crate::model::secret::SigningSecret;
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;
use crate::store::{EventLog, StoreError, StoreResult};

/// The most of a body that an attempt holds without a share of the budget for bodies.
const PIECE: usize = 32 * 1024;

/// What a POST says besides its body.
pub struct Head<Secrets> {
    pub subscription: SubscriptionId,
    pub id: String,
    pub secrets: Secrets,
    pub now: Moment,
}

pub struct Post {
    headers: [(HeaderName, HeaderValue); 5],
    body: Body,
}

enum Body {
    Whole(Bytes),
    Pieces(Rc<Source>),
}

struct Source {
    /// The event, if there was room to keep it until it is written. Otherwise each piece gets it from the log.
    kept: Cell<Option<(Arc<Event>, OwnedSemaphorePermit)>>,
    log: Arc<dyn EventLog>,
    position: Position,
    cursor: Option<Cursor>,
    length: usize,
    lacks_piece: Cell<bool>,
}

impl<'a, Secrets: IntoIterator<Item = &'a SigningSecret>> Head<Secrets> {
    pub fn with_text(self, body: impl Into<Bytes>) -> Post {
        let body = body.into();
        Post { headers: self.sign(&[&body]), body: Body::Whole(body) }
    }

    /// `None` if the event is too large for a webhook. `room` is asked for the bytes that keeping it would take.
    pub fn with_event(
        self,
        event: Arc<Event>,
        cursor: Option<Cursor>,
        log: &Arc<dyn EventLog>,
        room: impl FnOnce(usize) -> Option<OwnedSemaphorePermit>,
    ) -> Option<Post> {
        let body = event.webhook_body(cursor)?;
        let length = body.length();
        if length <= PIECE {
            return Some(self.with_text(body.piece(0..length)));
        }
        let (headers, position) = (self.sign(&body.parts()), event.position);
        let kept = room(event.weight()).map(|room| (event, room)).into();
        let source = Source { kept, log: log.clone(), position, cursor, length, lacks_piece: false.into() };
        Some(Post { headers, body: Body::Pieces(source.into()) })
    }

    fn sign(self, body: &[&[u8]]) -> [(HeaderName, HeaderValue); 5] {
        let (timestamp, mut signature) = (self.now.seconds().to_string(), String::with_capacity(96));
        self.secrets.into_iter().for_each(|secret| secret.sign(&self.id, &timestamp, body, &mut signature));
        let value = |text: String| HeaderValue::try_from(text).expect("ids, digits and base64 are printable");
        [
            (const { HeaderName::from_static("webhook-id") }, value(self.id)),
            (const { HeaderName::from_static("webhook-timestamp") }, value(timestamp)),
            (const { HeaderName::from_static("webhook-signature") }, value(signature)),
            (const { HeaderName::from_static("x-mcp-subscription-id") }, value(self.subscription.to_string())),
            (header::CONTENT_TYPE, const { HeaderValue::from_static("application/json") }),
        ]
    }
}

impl Post {
    pub(super) fn send(&self, mut request: awc::ClientRequest) -> awc::SendClientRequest {
        for (name, value) in self.headers.clone() {
            request.headers_mut().insert(name, value);
        }
        match &self.body {
            Body::Whole(bytes) => request.send_body(bytes.clone()),
            Body::Pieces(source) => request.send_body(SizedStream::new(source.length as u64, source.clone().pieces())),
        }
    }

    /// Whether the request ended for want of a piece from the log, which is no fault of the callback.
    pub fn is_held_up_by_log(&self) -> bool {
        matches!(&self.body, Body::Pieces(source) if source.lacks_piece.get())
    }
}

impl Source {
    /// Lets go of what was kept after the last piece, and so before the wait for an answer.
    fn pieces(self: Rc<Self>) -> impl Stream<Item = StoreResult<Bytes>> {
        futures_util::stream::try_unfold((self.kept.take(), self, 0), async |(kept, source, start)| {
            if start >= source.length {
                return Ok(None);
            }
            source.lacks_piece.set(true);
            let event = match &kept {
                Some((event, _)) => Some(event.clone()),
                None => source.log.get(source.position).await?,
            };
            let piece = event.and_then(|event| Some(event.webhook_body(source.cursor)?.piece(start..start + PIECE)));
            let piece = piece.ok_or_else(|| StoreError::failed("the event has left retention"))?;
            source.lacks_piece.set(false);
            Ok(Some((piece.into(), (kept, source, start + PIECE))))
        })
    }
}
