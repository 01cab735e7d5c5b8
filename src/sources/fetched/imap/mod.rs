//! `imap`: the new mails of one folder. Its place is the next UID.

mod connection;
mod fetch;
mod mail;
mod place;
mod quotes;
mod token;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use self::connection::{Connection, Credential, Folder};
use self::mail::{Body, Summary};
use self::place::Place;
use super::memory::Memory;
use super::{Fetcher, Found, Item, Source, sleep};
use crate::config::source::Mailbox;

/// The newest mails that are remembered, by which the place is found again when the folder is numbered anew.
const REMEMBERED: u32 = 500;
/// The mails of one look. The next follows at once.
const AT_ONCE: usize = 100;
const SAMPLE: u32 = 5;
const POLL_EVERY: Duration = Duration::from_secs(10);
/// IDLE tells of neither a connection that has died nor a folder that was made anew.
const IDLE_FOR: Duration = Duration::from_secs(15);
/// The least time between two looks that find nothing, whatever the server says.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// With the pauses after failures, a mail that cannot be fetched holds up the rest for 14 s.
const TRIES: u32 = 3;

pub struct Imap<'a> {
    source: &'a Source,
    mailbox: &'a Mailbox,
    connection: Option<Connection>,
    /// The UIDs that are known to be new, and are not read yet.
    waiting: VecDeque<u32>,
    /// The next look has something to do at once.
    is_behind: bool,
    /// The last look has found no mail.
    was_idle: bool,
    /// Mails up to this UID are fetched one by one, since one of them has failed.
    suspect_through: u32,
    /// The mail that could not be fetched, or 0 for the newest ones, and how often.
    failed: (u32, u32),
}

impl<'a> Imap<'a> {
    pub fn new(source: &'a Source, mailbox: &'a Mailbox) -> Self {
        Self {
            source,
            mailbox,
            connection: None,
            waiting: VecDeque::new(),
            is_behind: false,
            was_idle: false,
            suspect_through: 0,
            failed: (0, 0),
        }
    }

    /// Uses the kept connection, or a new one if that has died.
    async fn open(&mut self) -> Result<(Connection, Folder)> {
        if let Some(mut connection) = self.connection.take()
            && let Ok(folder) = connection.examine(&self.mailbox.folder).await
        {
            return Ok((connection, folder));
        }
        self.waiting.clear();
        let Source { config, secret, dialer, .. } = self.source;
        let credential = match &self.mailbox.token_command {
            Some((command, folder)) => Credential::Token(token::from_command(command, folder, config.timeout).await?),
            None => Credential::Password(secret.clone().unwrap_or_default()),
        };
        let mut connection = Connection::open(dialer, self.mailbox, &credential, config.timeout).await?;
        let folder = connection.examine(&self.mailbox.folder).await?;
        Ok((connection, folder))
    }

    fn has_given_up(&self, uid: u32) -> bool {
        self.failed.0 == uid && self.failed.1 >= TRIES
    }

    fn note_failure(&mut self, uid: u32) {
        self.failed = (uid, if self.failed.0 == uid { self.failed.1 + 1 } else { 1 });
    }

    async fn look_in_folder(&mut self, memory: &Memory) -> Result<Found> {
        let (mut connection, folder) = self.open().await?;
        let old = Option::<Place>::deserialize(&memory.place)?;
        let Some(mut place) = old.filter(|old| old.validity == folder.validity) else {
            let mails = match self.has_given_up(0) && folder.next_uid.is_some() {
                true => Vec::new(),
                false => newest(&mut connection, &folder, REMEMBERED).await.inspect_err(|_| self.note_failure(0))?,
            };
            *self = Self { connection: Some(connection), is_behind: true, ..Self::new(self.source, self.mailbox) };
            return Ok(Place::begin(&folder, &mails, old, memory));
        };
        // Mails that came during a backlog are searched for after it.
        let has_backlog = !self.waiting.is_empty();
        if !has_backlog && folder.count > 0 && folder.next_uid.is_none_or(|uid| uid > place.next_uid) {
            self.waiting = connection.uids_from(place.next_uid).await?.into();
        }
        self.was_idle = self.waiting.is_empty();
        let mut found = Found::default();
        let outcome = self.read_waiting(&mut connection, &mut place, memory, &mut found).await;
        self.is_behind = outcome.is_err() || has_backlog || !self.waiting.is_empty();
        match outcome {
            Ok(()) => self.connection = Some(connection),
            Err(error) if found.items.is_empty() && found.warnings.is_empty() => return Err(error),
            // What has been read is stored first, and the next look meets the error again.
            Err(_) => {}
        }
        Ok(Found { place: json!(place), ..found })
    }

    async fn read_waiting(
        &mut self,
        connection: &mut Connection,
        place: &mut Place,
        memory: &Memory,
        found: &mut Found,
    ) -> Result<()> {
        let Some(&first) = self.waiting.front() else { return Ok(()) };
        let count = if first <= self.suspect_through { 1 } else { self.waiting.len().min(AT_ONCE) };
        let uids: Vec<_> = self.waiting.drain(..count).collect();
        let list = uids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let mails = match connection.summaries(&format!("UID FETCH {list}")).await {
            Ok(mails) => mails,
            Err(error) if self.has_given_up(first) => {
                found.warnings.push(format!("The mail with UID {first} was passed over, because {error:#}."));
                place.next_uid = first.saturating_add(1);
                return Err(error);
            }
            Err(error) => {
                self.suspect_through = self.suspect_through.max(uids[count - 1]);
                self.note_failure(first);
                return Err(error);
            }
        };
        for mail in &mails {
            if !place.has_had(mail, memory) {
                self.read(connection, mail, place.validity, found).await?;
            }
            place.pass(mail);
        }
        Ok(())
    }

    async fn read(
        &mut self,
        connection: &mut Connection,
        mail: &Summary,
        validity: u32,
        found: &mut Found,
    ) -> Result<()> {
        let body = if self.has_given_up(mail.uid) {
            found.warnings.push(format!(
                "The text of the mail with UID {} could not be fetched, so its event has none.",
                mail.uid
            ));
            Body::UNREAD
        } else {
            connection.body(mail.uid).await.inspect_err(|_| self.note_failure(mail.uid))?
        };
        let item = mail.item(validity);
        let payload = mail.payload(&body, &self.mailbox.mailbox_id, &item.id);
        found.items.push(Item { payload: Some(payload.to_string()), ..item });
        Ok(())
    }
}

async fn newest(connection: &mut Connection, folder: &Folder, most: u32) -> Result<Vec<Summary>> {
    match folder.count {
        0 => Ok(Vec::new()),
        count => connection.summaries(&format!("FETCH {}:{count}", count.saturating_sub(most) + 1)).await,
    }
}

#[async_trait(?Send)]
impl Fetcher for Imap<'_> {
    async fn look(&mut self, memory: &Memory) -> Result<Found> {
        self.look_in_folder(memory).await.with_context(|| self.mailbox.host.clone())
    }

    async fn sample(&mut self) -> Result<Found> {
        let (mut connection, folder) = self.open().await.with_context(|| self.mailbox.host.clone())?;
        let mut found = Found::default();
        for mail in newest(&mut connection, &folder, SAMPLE).await? {
            self.read(&mut connection, &mail, folder.validity, &mut found).await?;
        }
        Ok(found)
    }

    fn pause(&self) -> Duration {
        let can_idle = self.connection.as_ref().is_some_and(|connection| connection.can_idle);
        if self.is_behind {
            Duration::ZERO
        } else {
            self.mailbox.every.unwrap_or(if can_idle { IDLE_FOR } else { POLL_EVERY })
        }
    }

    fn back_off_from(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn remembers(&self) -> usize {
        2 * REMEMBERED as usize
    }

    async fn wait(&mut self) {
        let pause = self.pause();
        let Some(connection) = self.connection.as_mut().filter(|connection| connection.can_idle && !pause.is_zero())
        else {
            return sleep(pause).await;
        };
        // The look that follows makes a new connection if it has to. One that has only refused IDLE is polled.
        let began = Instant::now();
        if connection.idle(pause).await.is_err() {
            self.connection.take_if(|connection| connection.can_idle);
            sleep(self.back_off_from()).await;
        } else if self.was_idle {
            sleep(LEAST_PAUSE.min(pause).saturating_sub(began.elapsed())).await;
        }
    }
}
