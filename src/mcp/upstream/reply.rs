//! An upstream's response, as JSON or as a stream, on its way to the client.

use std::io;
use std::time::Duration;

use actix_web::http::{StatusCode, header};
use actix_web::web::Bytes;
use actix_web::{HttpMessage, HttpResponse};
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use rookery_actors::model::json;
use serde_json::Value;

use super::bridge::Pending;
use super::{SESSION_HEADER, unavailable};
use crate::mcp::rpc::Fault;
use crate::mcp::sse;
use crate::web::frames::{Frame, Splitter, frame};

/// The most of one message that is held, where it has to be read to be passed on.
pub const MESSAGE_BYTES: usize = 64 * 1024 * 1024;
/// How long the rest of a stream is read after its answer.
const DRAIN_FOR: Duration = Duration::from_secs(3);

type Change = Box<dyn Fn(&str) -> Option<String>>;

/// What happens to each message. With nothing to do, the bytes are passed on unread.
#[derive(Default)]
struct Editor {
    pending: Option<Pending>,
    id: Option<String>,
    changes: Vec<Change>,
}

impl Editor {
    /// The error for a bridged request whose stream has ended without its answer.
    fn missing_answer(&self) -> Option<String> {
        let id = self.id.as_ref().filter(|_| self.pending.as_ref().is_some_and(Pending::is_open))?;
        Some(json::with_member(&unavailable("broke off").message(&Value::Null), "id", id))
    }

    /// Returns `None` for a message that the client is not to see.
    fn edit(&mut self, mut message: String) -> Option<String> {
        let mut keys = Vec::new();
        let Some(()) = json::each_member(&message, |key, _| keys.push(key)) else { return Some(message) };
        let has = |name| keys.iter().any(|key| key == name);
        if has("method") {
            let declining = self.pending.as_ref().filter(|_| has("id")).inspect(|pending| pending.decline(&message));
            return declining.is_none().then_some(message);
        }
        self.pending.iter_mut().for_each(Pending::answered);
        for change in &self.changes {
            if let Some(result) =
                json::member(&message, "result").filter(|result| result.starts_with('{')).and_then(change)
            {
                message = json::with_member(&message, "result", &result);
            }
        }
        Some(self.id.as_ref().map_or_else(|| message.clone(), |id| json::with_member(&message, "id", id)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Json,
    Stream,
    Other,
}

pub struct Reply {
    pub(super) status: StatusCode,
    pub(super) session: Option<String>,
    kind: Kind,
    body: LocalBoxStream<'static, io::Result<Bytes>>,
    editor: Editor,
}

impl Reply {
    fn new(kind: Kind, body: impl Stream<Item = io::Result<Bytes>> + 'static) -> Self {
        Self { status: StatusCode::OK, session: None, kind, body: body.boxed_local(), editor: Editor::default() }
    }

    pub(super) fn of(response: awc::ClientResponse) -> Self {
        let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        let is_plain =
            header(header::CONTENT_ENCODING).is_none_or(|encoding| encoding.eq_ignore_ascii_case("identity"));
        let kind = match response.content_type().to_ascii_lowercase().as_str() {
            "application/json" if is_plain => Kind::Json,
            "text/event-stream" if is_plain => Kind::Stream,
            _ => Kind::Other,
        };
        let (status, session) = (response.status(), header(SESSION_HEADER));
        Self { status, session, ..Self::new(kind, response.map_err(io::Error::other)) }
    }

    pub(super) fn of_message(message: String) -> Self {
        Self::new(Kind::Json, stream::iter([Ok(message.into())]))
    }

    pub(super) fn of_messages(messages: impl Stream<Item = String> + 'static) -> Self {
        Self::new(Kind::Stream, messages.map(|message| Ok(frame(&message).into())))
    }

    pub(super) fn bridged(mut self, pending: Pending) -> Self {
        self.editor.pending = Some(pending);
        self
    }

    pub(super) fn answering(mut self, id: &Value) -> Self {
        self.editor.id = Some(id.to_string());
        self
    }

    pub(super) fn until(self, end: impl Future<Output = ()> + 'static) -> Self {
        Self { body: self.body.take_until(end).boxed_local(), ..self }
    }

    /// `change` gets the text of the result, and returns another or `None`.
    pub fn change_result(mut self, change: impl Fn(&str) -> Option<String> + 'static) -> Self {
        self.editor.changes.push(Box::new(change));
        self
    }

    fn not_mcp(&self) -> Fault {
        unavailable(&format!("answered with status {} and no MCP message", self.status.as_u16()))
    }

    fn frames(self) -> LocalBoxStream<'static, Frame> {
        let (mut editor, mut splitter) = (self.editor, Splitter::default());
        let chunks = self.body.take_while(|chunk| std::future::ready(chunk.is_ok()));
        let split = chunks.scan((), move |(), chunk| {
            std::future::ready(chunk.ok().and_then(|chunk| splitter.push(&chunk, MESSAGE_BYTES)))
        });
        let edit = move |frame: Option<Frame>| match frame {
            Some(frame) => Some(Frame { data: frame.data.and_then(|data| editor.edit(data)), ..frame }),
            None => editor.missing_answer().map(|error| Frame { data: Some(error), ..Frame::default() }),
        };
        let with_end = split.flat_map(stream::iter).map(Some).chain(stream::iter([None]));
        with_end.map(edit).filter_map(std::future::ready).boxed_local()
    }

    pub(super) async fn messages(mut self) -> Result<LocalBoxStream<'static, String>, Fault> {
        if self.kind == Kind::Stream {
            return Ok(self
                .frames()
                .filter_map(|frame| std::future::ready(frame.data.filter(|data| !data.is_empty())))
                .boxed_local());
        }
        let mut body = Vec::new();
        while self.kind == Kind::Json
            && let Some(chunk) = self.body.next().await
        {
            body.extend_from_slice(&chunk.ok().filter(|_| body.len() < MESSAGE_BYTES).ok_or_else(|| self.not_mcp())?);
        }
        let message = String::from_utf8(body).ok().filter(|body| !body.is_empty()).ok_or_else(|| self.not_mcp())?;
        Ok(stream::iter(self.editor.edit(message)).boxed_local())
    }

    /// Waits for the answer, and returns the text of its result without `resultType`, or its error.
    pub async fn result(self) -> Result<String, Fault> {
        let (status, not_mcp) = (self.status, self.not_mcp());
        let mut messages = self.messages().await?;
        while let Some(message) = messages.next().await {
            if let Some(result) = json::member(&message, "result") {
                // Read to its end, the connection can be used again.
                actix_web::rt::spawn(tokio::time::timeout(DRAIN_FOR, messages.count()));
                return Ok(json::without_members(result, |key| key == "resultType"));
            } else if let Some(error) = json::member(&message, "error")
                .and_then(|error| serde_json::from_str::<Value>(error).ok())
                .filter(|error| error["code"].is_i64())
            {
                return Err(Fault::of(status, error));
            }
        }
        Err(not_mcp)
    }

    pub async fn relay(self) -> Result<HttpResponse, Fault> {
        let (status, is_stream) = (self.status, self.kind == Kind::Stream);
        let is_edited = self.editor.pending.is_some() || !self.editor.changes.is_empty();
        if is_edited && is_stream {
            return Ok(sse::response(self.frames().map(Frame::into_text)));
        } else if is_edited {
            let not_mcp = self.not_mcp();
            let is_answer = |message: &String| {
                json::member(message, "result").or_else(|| json::pointed(message, "/error/code")).is_some()
            };
            let answer = self.messages().await?.next().await.filter(is_answer).ok_or(not_mcp)?;
            return Ok(crate::mcp::json_response(status, answer));
        } else if self.kind == Kind::Other {
            // A session's own statuses need no body.
            return if status.is_success() || matches!(status.as_u16(), 404 | 405) {
                Ok(HttpResponse::new(status))
            } else {
                Err(self.not_mcp())
            };
        }
        let mut response = if is_stream {
            crate::web::frames::head()
        } else {
            HttpResponse::build(status).content_type(crate::web::JSON).take()
        };
        Ok(response.streaming(self.body))
    }
}
