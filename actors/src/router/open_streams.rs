//! The streams that are open on this router, by login.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::model::login::Login;
use crate::model::time::Moment;

pub struct StreamInfo {
    pub number: u64,
    pub login: String,
    pub workspace: String,
    /// `None` for a stream of catalog changes.
    pub name: Option<String>,
    pub arguments: String,
    pub opened_at: Moment,
    pub position: AtomicU64,
    pub(super) must_recheck: AtomicBool,
    pub(super) wake: Arc<Notify>,
    /// Signals each change of its login or of the catalog, to those who only watch the stream.
    pub(super) changes: watch::Sender<()>,
}

impl StreamInfo {
    pub(super) fn recheck(&self) {
        self.must_recheck.store(true, SeqCst);
        self.changes.send_replace(());
        self.wake.notify_one();
    }
}

#[derive(Default)]
pub struct OpenStreams {
    opened: AtomicU64,
    by_login: Mutex<HashMap<String, BTreeMap<u64, Arc<StreamInfo>>>>,
}

impl OpenStreams {
    /// Returns `None` if the login has `most` open already.
    pub fn open(&self, login: &Login, name: Option<&str>, arguments: String, most: u64) -> Option<Arc<StreamInfo>> {
        let mut by_login = self.by_login.lock();
        if by_login.get(&login.id).map_or(0, BTreeMap::len) as u64 >= most {
            return None;
        }
        let info = Arc::new(StreamInfo {
            number: self.opened.fetch_add(1, SeqCst),
            login: login.id.clone(),
            workspace: login.workspace.clone(),
            name: name.map(Into::into),
            arguments,
            opened_at: Moment::now(),
            position: 0.into(),
            // Set from the start, since the login may have changed after its request was let in.
            must_recheck: true.into(),
            wake: Arc::default(),
            changes: Default::default(),
        });
        info.wake.notify_one();
        by_login.entry(login.id.clone()).or_default().insert(info.number, info.clone());
        Some(info)
    }

    pub fn close(&self, info: &StreamInfo) {
        let mut by_login = self.by_login.lock();
        let Some(streams) = by_login.get_mut(&info.login) else { return };
        streams.remove(&info.number);
        if streams.is_empty() {
            by_login.remove(&info.login);
        }
    }

    pub fn list(&self, workspace: Option<&str>, limit: usize) -> Vec<Arc<StreamInfo>> {
        let by_login = self.by_login.lock();
        let all = by_login
            .values()
            .flat_map(BTreeMap::values)
            .filter(|info| workspace.is_none_or(|workspace| workspace == info.workspace));
        let mut streams: Vec<_> = all.take(limit).cloned().collect();
        streams.sort_by_key(|info| info.number);
        streams
    }

    pub fn count(&self, login: &str) -> usize {
        self.by_login.lock().get(login).map_or(0, BTreeMap::len)
    }

    /// Has the streams of one login, or all of them, check their access before they send more.
    pub fn recheck(&self, login: Option<&str>) {
        let by_login = self.by_login.lock();
        let chosen: Vec<_> =
            login.map_or_else(|| by_login.values().collect(), |login| by_login.get(login).into_iter().collect());
        chosen.into_iter().flat_map(BTreeMap::values).for_each(|info| info.recheck());
    }
}
