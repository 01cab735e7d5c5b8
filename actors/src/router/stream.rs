//! Push: a reader that follows the log for one open request.
//!
//! It reads only when its consumer asks for more, so a slow client falls behind in the log and holds no buffer.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::owner::reselect;
use super::{Command, Reply, Router};
use crate::model::cursor::{Cursor, Position};
use crate::model::event::Event;
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::model::time::Moment;
use crate::reader::Resume;
use crate::registry::{Watch, Watching};
use crate::store::{Order, StoreError};

/// What one read hands to the connection.
const BATCH_EVENTS: usize = 128;
const BATCH_BYTES: usize = 64 * 1024;

pub struct StreamInfo {
    pub number: u64,
    pub login: String,
    pub workspace: String,
    /// `None` for a stream of catalog changes.
    pub name: Option<String>,
    pub arguments: String,
    pub opened_at: Moment,
    pub position: AtomicU64,
    must_recheck: AtomicBool,
    wake: Arc<Notify>,
}

#[derive(Default)]
pub(super) struct Streams {
    opened: AtomicU64,
    by_login: Mutex<HashMap<String, BTreeMap<u64, Arc<StreamInfo>>>>,
}

impl Streams {
    pub fn count(&self, login: &str) -> usize {
        self.by_login.lock().get(login).map_or(0, BTreeMap::len)
    }

    /// Has the streams of one login, or all of them, check their access before they send more.
    pub fn recheck(&self, login: Option<&str>) {
        let by_login = self.by_login.lock();
        let chosen: Vec<_> =
            login.map_or_else(|| by_login.values().collect(), |login| by_login.get(login).into_iter().collect());
        for info in chosen.into_iter().flat_map(BTreeMap::values) {
            info.must_recheck.store(true, SeqCst);
            info.wake.notify_one();
        }
    }
}

/// One of a login's places for open streams. Dropping it frees the place.
pub struct Seat {
    router: Router,
    info: Arc<StreamInfo>,
}

impl Seat {
    /// Returns once the login is revoked.
    pub async fn revoked(&self) {
        loop {
            self.info.wake.notified().await;
            if let Ok(None) = self.router.directory().login(&self.info.login).await {
                return;
            }
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut by_login = self.router.0.streams.by_login.lock();
        if by_login
            .get_mut(&self.info.login)
            .is_some_and(|streams| streams.remove(&self.info.number).is_some() && streams.is_empty())
        {
            by_login.remove(&self.info.login);
        }
        self.router.metrics().streams.dec();
    }
}

pub enum Frame {
    /// The first frame, and again after events have left retention unread.
    Active {
        truncated: bool,
    },
    Events(Vec<Arc<Event>>),
    Heartbeat,
    /// The log cannot be read just now. The stream goes on.
    Trouble(Refusal),
    Terminated(Refusal),
    /// The router is stopping.
    Closed,
}

pub struct Stream {
    seat: Seat,
    selector: Selector,
    watching: Option<Watching>,
    position: Position,
    heartbeat: Duration,
    quiet_until: Instant,
    /// The `truncated` of an `Active` frame that is still to be sent.
    announce: Option<bool>,
    is_troubled: bool,
}

impl Router {
    /// The seat is taken before the other routers are asked, so that two which ask at once cannot both pass the limit.
    pub async fn seat(&self, login: &Login, name: Option<&str>, arguments: String) -> Result<Seat, Refusal> {
        let (seat, max) = (self.seat_here(login, name, arguments)?, self.settings().streams_per_login);
        if self.0.peers.is_some() {
            let counts = Box::pin(self.ask_all(Command::Streams { login: login.id.clone() })).await?;
            if counts.iter().map(|reply| if let Reply::Count(count) = reply { *count as u64 } else { 0 }).sum::<u64>()
                > max
            {
                return Err(Refusal::Exhausted { limit: "streams", max });
            }
        }
        Ok(seat)
    }

    fn seat_here(&self, login: &Login, name: Option<&str>, arguments: String) -> Result<Seat, Refusal> {
        let (streams, max) = (&self.0.streams, self.settings().streams_per_login);
        let mut by_login = streams.by_login.lock();
        if by_login.get(&login.id).map_or(0, BTreeMap::len) as u64 >= max {
            return Err(Refusal::Exhausted { limit: "streams", max });
        }
        let info = Arc::new(StreamInfo {
            number: streams.opened.fetch_add(1, SeqCst),
            login: login.id.clone(),
            workspace: login.workspace.clone(),
            name: name.map(Into::into),
            arguments,
            opened_at: Moment::now(),
            position: 0.into(),
            // Set from the start, since the login may have changed after its request was let in.
            must_recheck: true.into(),
            wake: Arc::default(),
        });
        info.wake.notify_one();
        by_login.entry(login.id.clone()).or_default().insert(info.number, info.clone());
        self.metrics().streams.inc();
        Ok(Seat { router: self.clone(), info })
    }

    /// Up to `limit` of this router's open streams, oldest first.
    pub fn streams(&self, workspace: Option<&str>, limit: usize) -> Vec<Arc<StreamInfo>> {
        let by_login = self.0.streams.by_login.lock();
        let all = by_login
            .values()
            .flat_map(BTreeMap::values)
            .filter(|info| workspace.is_none_or(|workspace| workspace == info.workspace));
        let mut streams: Vec<_> = all.take(limit).cloned().collect();
        streams.sort_by_key(|info| info.number);
        streams
    }

    pub async fn stream(
        &self,
        seat: Seat,
        selector: Selector,
        resume: Resume,
        heartbeat: Duration,
    ) -> Result<Stream, Refusal> {
        let start = self.reader().start(&selector, resume).await?;
        let (position, announce) = (start.position, Some(start.truncated));
        Ok(Stream {
            seat,
            selector,
            watching: None,
            position,
            heartbeat,
            quiet_until: Instant::now(),
            announce,
            is_troubled: false,
        })
    }
}

impl Stream {
    /// The cursor for a position, or for how far the stream has read.
    pub fn cursor(&self, position: Option<Position>) -> Option<Cursor> {
        self.selector
            .kind
            .replay
            .then(|| self.seat.router.reader().log.epochs().cursor(position.unwrap_or(self.position)))
    }

    pub async fn next(&mut self) -> Frame {
        if std::mem::take(&mut self.is_troubled) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let frame = match self.read().await {
            Ok(frame) => frame,
            Err(refusal @ Refusal::Store(_)) => {
                self.is_troubled = true;
                self.seat.info.must_recheck.store(true, SeqCst);
                Frame::Trouble(refusal)
            }
            Err(refusal) => Frame::Terminated(refusal),
        };
        self.quiet_until = Instant::now() + self.heartbeat;
        self.seat.info.position.store(self.position, SeqCst);
        frame
    }

    async fn read(&mut self) -> Result<Frame, Refusal> {
        let (router, info) = (self.seat.router.clone(), self.seat.info.clone());
        loop {
            if let Some(truncated) = self.announce.take() {
                return Ok(Frame::Active { truncated });
            }
            if router.closing().is_cancelled() {
                return Ok(Frame::Closed);
            }
            let head = router.reader().log.watch().borrow().head;
            // A router whose lease has lapsed is not told of revocations.
            if info.must_recheck.swap(false, SeqCst) || router.0.shared.ownership.has_lapsed() {
                Box::pin(self.recheck()).await?;
                if router.reader().log.watch().borrow().head > head {
                    info.wake.notify_one();
                }
            }
            if self.position < head {
                let page = Box::pin(router.reader().page(
                    &self.selector,
                    self.position + 1..=head,
                    Order::OldestFirst,
                    BATCH_EVENTS,
                    BATCH_BYTES,
                ))
                .await?;
                let trimmed = router.reader().log.watch().borrow().trimmed;
                if info.must_recheck.load(SeqCst) {
                    continue;
                } else if trimmed > self.position {
                    (self.position, self.announce) = (trimmed, self.selector.kind.replay.then_some(true));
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
            let look_again = self.quiet_until.min(Instant::now() + router.settings().retention / 4);
            tokio::select! {
                () = info.wake.notified() => {}
                () = tokio::time::sleep_until(look_again) => {}
                () = router.closing().cancelled() => {}
            }
        }
    }

    async fn recheck(&mut self) -> Result<(), Refusal> {
        let Seat { router, info } = &self.seat;
        let login = router.directory().login(&info.login).await?;
        self.selector =
            reselect(&router.0.selecting.load(), login.as_ref(), &self.selector.kind.name, &info.arguments)?;
        let (slot, watching) = oneshot::channel();
        router.0.registry.do_send(Watch { selector: self.selector.clone(), wake: info.wake.clone(), slot });
        self.watching = Some(watching.await.map_err(StoreError::failed)?);
        Ok(())
    }
}
