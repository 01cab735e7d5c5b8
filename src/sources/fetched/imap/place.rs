//! How far a folder has been read, and how that is found again when the server numbers its mails anew.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::connection::Folder;
use super::mail::Summary;
use crate::sources::fetched::Found;
use crate::sources::fetched::memory::Memory;

/// A mail can be this many seconds on its way, and so have an earlier date than one that came before it.
const ON_ITS_WAY: i64 = 3600;
/// So many unknown mails are taken for new even where the order of the folder does not show that.
const FEW: usize = 5;

/// When a mail arrived by the server's clock, and when it was sent by its sender's, in seconds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Times {
    arrived: i64,
    sent: i64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Place {
    pub validity: u32,
    pub next_uid: u32,
    /// The latest times so far.
    newest: Times,
    /// What `newest` was when the folder was last numbered anew.
    floor: Times,
}

impl Place {
    pub fn pass(&mut self, mail: &Summary) {
        self.next_uid = self.next_uid.max(mail.uid.saturating_add(1));
        self.newest.arrived = self.newest.arrived.max(mail.arrived.min(jiff::Timestamp::now().as_second()));
        // A date in the future must not hide what comes before then.
        self.newest.sent = self.newest.sent.max(mail.sent().unwrap_or(0).min(self.newest.arrived));
    }

    /// Whether the mail is known, or is older than the last numbering, as a copy is even if it comes later.
    pub fn has_had(&self, mail: &Summary, memory: &Memory) -> bool {
        mail.arrived < self.floor.arrived
            || self.floor.sent > 0 && mail.sent().is_some_and(|sent| sent < self.floor.sent - ON_ITS_WAY)
            || memory.knows(&mail.item(self.validity))
    }

    /// The place in a folder that is seen for the first time, or whose UIDs have changed since `old`. `mails` are its newest.
    pub fn begin(folder: &Folder, mails: &[Summary], old: Option<Self>, memory: &Memory) -> Found {
        let floor = old.map(|old| old.newest).unwrap_or_default();
        let next_uid = mails.first().map_or(1, |mail| mail.uid);
        let mut place = Self { validity: folder.validity, next_uid, newest: floor, floor };
        let is_new = |mail| old.is_some() && !place.has_had(mail, memory) && mail.has_message_id();
        let new: Vec<_> = mails.iter().map(is_new).collect();
        // Many that follow no old mail, or lie between old ones, are a copy of a folder.
        let is_plausible =
            new.first() == Some(&false) && new.is_sorted() || new.iter().filter(|is_new| **is_new).count() <= FEW;
        let passed = &mails[..new.iter().position(|is_new| is_plausible && *is_new).unwrap_or(mails.len())];
        passed.iter().for_each(|mail| place.pass(mail));
        if passed.len() == mails.len() {
            place.next_uid = place.next_uid.max(folder.next_uid.unwrap_or(0));
        }
        let warning =
            "The folder was numbered anew, and new mails cannot be told from old ones, so none of them makes an event.";
        let warnings = Vec::from_iter((!is_plausible).then(|| warning.into()));
        Found { items: passed.iter().map(|mail| mail.item(folder.validity)).collect(), place: json!(place), warnings }
    }
}
