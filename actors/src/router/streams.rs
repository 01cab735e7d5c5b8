//! Push: a reader that follows the log for one open request.
//!
//! It reads only when its consumer asks for more, so a slow client falls behind in the log and holds no buffer.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use actix::Addr;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::catalogs::Catalogs;
use super::commands::{Command, Commands, Reply};
use super::judge::reselect;
use super::open_streams::{OpenStreams, StreamInfo};
use crate::model::cursor::{Cursor, Position};
use crate::model::event::Event;
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::reader::Resume;
use crate::registry::{Registry, Watch, Watching};
use crate::shared::Shared;
use crate::store::{Order, StoreError};

/// What one read hands to the connection.
const BATCH_EVENTS: usize = 128;
const BATCH_BYTES: usize = 64 * 1024;

/// One of a login's places for open streams. Dropping it frees the place.
pub struct StreamSlot {
    streams: Arc<Streams>,
    pub(super) info: Arc<StreamInfo>,
}

impl StreamSlot {
    /// Ready once the login is revoked. It does not hold the slot.
    pub fn revoked(&self) -> impl Future<Output = ()> + use<> {
        let (shared, info) = (self.streams.shared.clone(), self.info.clone());
        let mut changes = info.changes.subscribe();
        // The login may have changed after its request was let in.
        changes.mark_changed();
        async move {
            while changes.changed().await.is_ok() {
                if let Ok(None) = Box::pin(shared.directory.login(&info.login)).await {
                    return;
                }
            }
        }
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        self.streams.open.close(&self.info);
        self.streams.shared.metrics.streams.dec();
    }
}

pub enum Frame {
    /// The first frame, and again after events have left retention unread or were damaged.
    Active {
        truncated: bool,
    },
    Events(Vec<Arc<Event>>),
    Heartbeat,
    /// The log cannot be read just now. The stream goes on.
    Unavailable(Refusal),
    Terminated(Refusal),
    /// The router is stopping.
    Closed,
}

pub struct Stream {
    slot: StreamSlot,
    selector: Selector,
    watching: Option<Watching>,
    position: Position,
    heartbeat: Duration,
    quiet_until: Instant,
    /// The `truncated` of an `Active` frame that is still to be sent.
    announce: Option<bool>,
    /// The latest damaged event that it has announced.
    damaged: Position,
    is_backing_off: bool,
}

pub struct Streams {
    pub(super) shared: Arc<Shared>,
    pub(super) registry: Addr<Registry>,
    pub(super) catalogs: Arc<Catalogs>,
    pub(super) commands: Arc<Commands>,
    pub(super) open: Arc<OpenStreams>,
    pub(super) closing: CancellationToken,
}

impl Streams {
    /// The slot is taken before the other routers are asked, so that two which ask at once cannot both pass the limit.
    pub async fn reserve(
        self: &Arc<Self>,
        login: &Login,
        name: Option<&str>,
        arguments: String,
    ) -> Result<StreamSlot, Refusal> {
        let max = self.shared.settings.streams_per_login;
        let exhausted = || Refusal::Exhausted { limit: "streams", max };
        let info = self.open.open(login, name, arguments, max).ok_or_else(exhausted)?;
        self.shared.metrics.streams.inc();
        let slot = StreamSlot { streams: self.clone(), info };
        let counts = Box::pin(self.commands.ask_all(Command::Streams { login: login.id.clone() })).await?;
        let open: usize = counts.iter().map(|reply| if let Reply::Count(count) = reply { *count } else { 0 }).sum();
        if open as u64 > max { Err(exhausted()) } else { Ok(slot) }
    }

    /// Up to `limit` of this router's open streams, oldest first.
    pub fn list(&self, workspace: Option<&str>, limit: usize) -> Vec<Arc<StreamInfo>> {
        self.open.list(workspace, limit)
    }

    /// Has the registry wake a stream for each event that matches, until the result is dropped.
    pub(super) async fn watch(&self, selector: &Selector, info: &StreamInfo) -> Result<Watching, StoreError> {
        let (reply, watching) = oneshot::channel();
        self.registry.do_send(Watch { selector: selector.clone(), wake: info.wake.clone(), reply });
        watching.await.map_err(StoreError::failed)
    }

    pub async fn start(
        &self,
        slot: StreamSlot,
        selector: Selector,
        resume: Resume,
        heartbeat: Duration,
    ) -> Result<Stream, Refusal> {
        let start = self.shared.reader.start(&selector, resume).await?;
        let (position, announce) = (start.position, Some(start.truncated));
        Ok(Stream {
            slot,
            selector,
            watching: None,
            position,
            heartbeat,
            quiet_until: Instant::now(),
            announce,
            damaged: 0,
            is_backing_off: false,
        })
    }
}

impl Stream {
    /// The cursor for a position, or for how far the stream has read.
    pub fn cursor(&self, position: Option<Position>) -> Option<Cursor> {
        self.selector
            .kind
            .replay
            .then(|| self.slot.streams.shared.reader.log.epochs().cursor(position.unwrap_or(self.position)))
    }

    /// Has the events of the latest frame read again.
    pub fn put_back(&mut self, frame: Frame) {
        if let Frame::Events(events) = frame {
            self.position = events.first().map_or(self.position, |first| first.position - 1);
        }
    }

    pub async fn next(&mut self) -> Frame {
        if std::mem::take(&mut self.is_backing_off) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let frame = match self.read().await {
            Ok(frame) => frame,
            Err(refusal @ Refusal::Store(_)) => {
                self.is_backing_off = true;
                self.slot.info.must_recheck.store(true, SeqCst);
                Frame::Unavailable(refusal)
            }
            Err(refusal) => Frame::Terminated(refusal),
        };
        self.quiet_until = Instant::now() + self.heartbeat;
        self.slot.info.position.store(self.position, SeqCst);
        frame
    }

    async fn read(&mut self) -> Result<Frame, Refusal> {
        let (streams, info) = (self.slot.streams.clone(), self.slot.info.clone());
        loop {
            if let Some(truncated) = self.announce.take() {
                return Ok(Frame::Active { truncated });
            }
            if streams.closing.is_cancelled() {
                return Ok(Frame::Closed);
            }
            let head = streams.shared.reader.log.watch().borrow().head;
            // A router whose lease has lapsed is not told of revocations.
            if info.must_recheck.swap(false, SeqCst) || streams.shared.ownership.has_lapsed() {
                Box::pin(self.recheck()).await?;
                if streams.shared.reader.log.watch().borrow().head > head {
                    info.wake.notify_one();
                }
            }
            if self.position < head {
                let page = Box::pin(streams.shared.reader.page(
                    &self.selector,
                    self.position + 1..=head,
                    Order::OldestFirst,
                    BATCH_EVENTS,
                    BATCH_BYTES,
                ))
                .await?;
                let trimmed = streams.shared.reader.log.watch().borrow().trimmed;
                if info.must_recheck.load(SeqCst) {
                    continue;
                } else if trimmed > self.position {
                    (self.position, self.announce) = (trimmed, self.selector.kind.replay.then_some(true));
                    continue;
                } else if let Some(&last) = page.damaged.last().filter(|last| **last > self.damaged) {
                    (self.damaged, self.announce) = (last, self.selector.kind.replay.then_some(true));
                    continue;
                }
                self.position = page.through;
                if !page.events.is_empty() {
                    return Ok(Frame::Events(page.events));
                }
            }
            if Instant::now() >= self.quiet_until {
                return Ok(Frame::Heartbeat);
            }
            if self.position < head {
                tokio::task::yield_now().await;
                continue;
            }
            // A quiet stream moves up well before retention could pass it, which would look like a gap.
            let look_again = self.quiet_until.min(Instant::now() + streams.shared.settings.retention / 4);
            tokio::select! {
                () = info.wake.notified() => {}
                () = tokio::time::sleep_until(look_again) => {}
                () = streams.closing.cancelled() => {}
            }
        }
    }

    async fn recheck(&mut self) -> Result<(), Refusal> {
        let StreamSlot { streams, info } = &self.slot;
        let login = streams.shared.directory.login(&info.login).await?;
        self.selector = reselect(
            &streams.catalogs.for_selectors.load(),
            login.as_ref(),
            &self.selector.kind.name,
            &info.arguments,
            self.selector.kind.schema_version,
        )?;
        self.watching = Some(streams.watch(&self.selector, info).await?);
        Ok(())
    }
}
