//! The two long-lived requests: `events/stream` and `subscriptions/listen`.

use std::convert::Infallible;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{Bytes, Data};
use futures_util::stream::{self, Stream, StreamExt};
use rookery_actors::model::dialect::Dialect;
use rookery_actors::model::event::write_cursor;
use rookery_actors::model::json::canonical;
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::time::millis;
use rookery_actors::router;
use rookery_actors::router::Frame;
use serde_json::{Value, json};

use super::params;
use super::rpc::Call;
use super::upstream::Link;
use crate::context::App;
use crate::web::answers::Room;
use crate::web::frames::{frame, head, one_line};
use crate::web::stall::CutOff;

/// The Events specification recommends this; proxies close idle connections from a minute on.
pub const HEARTBEAT: Duration = Duration::from_secs(30);
const HEARTBEATS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(55));
const SUBSCRIPTION_KEY: &str = "io.modelcontextprotocol/subscriptionId";

pub fn response(frames: impl Stream<Item = String> + 'static) -> HttpResponse {
    head().streaming(frames.map(|frame| Ok::<_, Infallible>(Bytes::from(frame))))
}

/// Writes the messages of one request's stream.
pub struct Framer {
    /// The member that ties a message to the request.
    meta: String,
    last: String,
}

impl Framer {
    pub fn new(call: &Call) -> Self {
        let meta = json!({ SUBSCRIPTION_KEY: call.id });
        Self { meta: format!(r#""_meta":{meta}"#), last: frame(&call.answer(&json!({ "_meta": meta }).to_string())) }
    }

    pub fn notification(&self, method: &str, params: &Value) -> String {
        let (mut frame, params) = (String::new(), params.to_string());
        self.write(&mut frame, method, |frame| frame.push_str(&params[..params.len() - 1]));
        frame
    }

    /// `open_params` writes the parameters without their closing brace.
    fn write(&self, out: &mut String, method: &str, open_params: impl FnOnce(&mut String)) {
        out.extend([r#"data: {"jsonrpc":"2.0","method":""#, method, r#"","params":"#]);
        open_params(out);
        let comma = if out.ends_with('{') { "" } else { "," };
        out.extend([comma, &self.meta, "}}\n\n"]);
    }
}

/// For a client that has stopped reading, and so would never get to its stream's end.
pub fn cut_off(mut response: HttpResponse, at: impl Future<Output = ()> + 'static) -> HttpResponse {
    response.extensions_mut().insert(CutOff(Box::pin(at)));
    response
}

struct Push {
    stream: router::Stream,
    framer: Framer,
    dialect: Dialect,
    heartbeat: Duration,
    app: Data<App>,
    login: String,
    /// For the frames that are being sent.
    room: Room,
}

impl Push {
    /// While its login has too much unread, a stream waits with its events left in the log.
    async fn next_with_room(&mut self) -> Frame {
        self.room = Room::default();
        let frame = self.stream.next().await;
        let Frame::Events(events) = &frame else { return frame };
        let bytes = events.iter().map(|event| event.agent_data().len()).sum();
        if let Some(room) = self.app.answers.try_take(&self.login, bytes) {
            self.room = room;
            return frame;
        }
        self.stream.put_back(frame);
        self.room = self.app.answers.take(&self.login, bytes).await;
        self.stream.next().await
    }

    /// The next frames, and whether more follow.
    async fn next(&mut self) -> (String, bool) {
        let frame = self.next_with_room().await;
        let Self { stream, framer, dialect, heartbeat, .. } = self;
        let cursor = || stream.cursor(None).map(|cursor| cursor.to_string());
        let text = match frame {
            Frame::Active { truncated } => framer.notification(
                "notifications/events/active",
                &json!({ "cursor": cursor(), "truncated": truncated, "heartbeatMs": millis(*heartbeat) }),
            ),
            Frame::Heartbeat => framer.notification("notifications/events/heartbeat", &json!({ "cursor": cursor() })),
            Frame::Unavailable(refusal) => {
                framer.notification("notifications/events/error", &json!({ "error": dialect.error(&refusal) }))
            }
            Frame::Terminated(refusal) => {
                return (
                    framer
                        .notification("notifications/events/terminated", &json!({ "error": dialect.error(&refusal) }))
                        + &framer.last,
                    false,
                );
            }
            Frame::Closed => return (framer.last.clone(), false),
            Frame::Events(events) => {
                let mut frames = String::with_capacity(events.iter().map(|event| event.agent_data().len() + 384).sum());
                for event in events {
                    framer.write(&mut frames, "notifications/events/event", |out| {
                        event.write_open(out, &one_line(event.agent_data()));
                        write_cursor(out, stream.cursor(Some(event.position)));
                    });
                }
                frames
            }
        };
        (text, true)
    }
}

pub async fn stream(app: &Data<App>, login: &Login, call: &Call) -> Result<HttpResponse, Refusal> {
    let params = &call.params;
    let (kind, arguments) = (params::event_type(app, params)?, params::arguments(params));
    let selector = login.select(&kind, arguments)?;
    let (heartbeat, resume) = (
        params::duration(params, "heartbeatMs")?.unwrap_or(HEARTBEAT).clamp(HEARTBEATS.0, HEARTBEATS.1),
        params::resume(params)?,
    );
    let slot = app.router.streams.reserve(login, Some(&kind.name), canonical(arguments)).await?;
    let revoked = slot.revoked();
    let push = Push {
        stream: app.router.streams.start(slot, selector, resume, heartbeat).await?,
        framer: Framer::new(call),
        dialect: call.dialect,
        heartbeat,
        app: app.clone(),
        login: login.id.clone(),
        room: Room::default(),
    };
    let frames = stream::unfold(Some(Box::new(push)), async |push| {
        let mut push = push?;
        let (frames, goes_on) = push.next().await;
        Some((frames, goes_on.then_some(push)))
    });
    Ok(cut_off(response(frames), revoked))
}

/// Tells of catalog changes, together with whatever the upstream has to tell.
pub async fn listen(
    app: &App,
    login: &Login,
    call: &Call,
    text: &str,
    link: Option<&Link<'_>>,
) -> Result<HttpResponse, Refusal> {
    let slot = app.router.streams.reserve(login, None, String::new()).await?;
    let (framer, asked) = (Framer::new(call), &call.params["notifications"]);
    let offered = [
        ("eventsListChanged", "notifications/events/list_changed"),
        ("toolsListChanged", "notifications/tools/list_changed"),
    ];
    let agreed: Vec<_> = offered.into_iter().filter(|(flag, _)| asked[flag] == true).collect();
    let theirs = match link {
        Some(link) => link.listen(call, text).await,
        None => None,
    };
    let (mut flags, theirs) = theirs.unwrap_or_else(|| (Default::default(), stream::pending().boxed_local()));
    flags.extend(agreed.iter().map(|(flag, _)| (flag.to_string(), true.into())));
    let first = framer.notification("notifications/subscriptions/acknowledged", &json!({ "notifications": flags }));
    let on_change: String = agreed.iter().map(|(_, method)| framer.notification(method, &json!({}))).collect();

    let revoked = slot.revoked();
    let state = (slot, app.router.catalog_changes(), app.router.closing().clone(), on_change, framer.last, theirs);
    let rest = stream::unfold(Some(state), async |state| {
        let (slot, mut changes, closing, on_change, last, mut theirs) = state?;
        let frames = tokio::select! {
            _ = changes.changed(), if !on_change.is_empty() => on_change.clone(),
            message = theirs.next() => match message {
                Some(message) => frame(&message),
                // The client listens again, and so finds the upstream when it is back.
                None => return Some((last, None)),
            },
            () = tokio::time::sleep(HEARTBEAT) => ": keep-alive\n\n".into(),
            () = slot.revoked() => return Some((last, None)),
            () = closing.cancelled() => return Some((last, None)),
        };
        Some((frames, Some((slot, changes, closing, on_change, last, theirs))))
    });
    Ok(cut_off(response(stream::iter([first]).chain(rest)), revoked))
}
