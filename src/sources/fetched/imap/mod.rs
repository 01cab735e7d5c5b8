//! `imap`: the new mails of one folder. Its place is the next UID.

mod connection;
mod fetch;
mod mail;
mod quotes;
mod token;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::connection::{Connection, Credential, Folder};
use self::fetch::Summary;
use self::mail::Raw;
use super::memory::Memory;
use super::{Fetcher, Found, Item, Source, sleep};
use crate::config::source::Mailbox;

/// The newest mails that are remembered, by which the place is found again when the folder is numbered anew.
const REMEMBERED: u32 = 500;
/// The mails of one look. The next follows at once.
const AT_ONCE: usize = 100;
const SAMPLE: u32 = 5;
const POLL_EVERY: Duration = Duration::from_secs(10);
/// With IDLE a look only shows that the connection is alive. Routers forget one that is silent for five minutes.
const IDLE_FOR: Duration = Duration::from_secs(120);
/// A mail that has failed this often makes its event from its summary, so that it does not hold up the rest.
const TRIES: u32 = 2;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Place {
    validity: u32,
    next_uid: u32,
    /// When the newest mail so far arrived, by the server's clock.
    newest: i64,
    /// What `newest` was when the folder was last numbered anew. An older mail is a copy, even if it comes later.
    floor: i64,
}

impl Place {
    fn pass(&mut self, mail: &Summary) {
        self.next_uid = self.next_uid.max(mail.uid.saturating_add(1));
        // A sender that stores mail with a date in the future must not hide what comes before then.
        self.newest = self.newest.max(mail.arrived.min(jiff::Timestamp::now().as_second()));
    }
}

pub struct Imap<'a> {
    source: &'a Source,
    mailbox: &'a Mailbox,
    connection: Option<Connection>,
    /// The UIDs that are known to be new, and are not read yet.
    waiting: VecDeque<u32>,
    /// The next look has something to do at once.
    is_behind: bool,
    /// A mail that could not be fetched, and how often.
    failed: (u32, u32),
}

impl<'a> Imap<'a> {
    pub fn new(source: &'a Source, mailbox: &'a Mailbox) -> Self {
        Self { source, mailbox, connection: None, waiting: VecDeque::new(), is_behind: false, failed: (0, 0) }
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

    async fn look_in_folder(&mut self, memory: &Memory) -> Result<Found> {
        let (mut connection, folder) = self.open().await?;
        self.is_behind = false;
        let old = Option::<Place>::deserialize(&memory.place)?;
        let Some(mut place) = old.filter(|old| old.validity == folder.validity) else {
            let mails = newest(&mut connection, &folder, REMEMBERED).await?;
            self.connection = Some(connection);
            self.waiting.clear();
            self.is_behind = true;
            return Ok(begin(&folder, &mails, old, memory));
        };
        if self.waiting.is_empty() && folder.count > 0 && folder.next_uid.is_none_or(|uid| uid > place.next_uid) {
            self.waiting = connection.uids_from(place.next_uid).await?.into();
            if self.waiting.is_empty() {
                place.next_uid = place.next_uid.max(folder.next_uid.unwrap_or(0));
            }
        }
        let uids: Vec<_> = self.waiting.drain(..self.waiting.len().min(AT_ONCE)).map(|uid| uid.to_string()).collect();
        let mails = if uids.is_empty() {
            Vec::new()
        } else {
            connection.summaries(&format!("UID FETCH {}", uids.join(","))).await?
        };
        let mut found = Found::default();
        for mail in &mails {
            if mail.arrived >= place.floor && !memory.knows(&mail.item(folder.validity)) {
                match self.read(&mut connection, mail, folder.validity, &mut found).await {
                    Err(error) if found.items.is_empty() => return Err(error),
                    // What has been read is stored first, and the next look meets the error again.
                    Err(_) => {
                        self.is_behind = true;
                        return Ok(Found { place: json!(place), ..found });
                    }
                    Ok(()) => {}
                }
            }
            place.pass(mail);
        }
        self.connection = Some(connection);
        self.is_behind = !self.waiting.is_empty();
        Ok(Found { place: json!(place), ..found })
    }

    async fn read(
        &mut self,
        connection: &mut Connection,
        mail: &Summary,
        validity: u32,
        found: &mut Found,
    ) -> Result<()> {
        let tries = if self.failed.0 == mail.uid { self.failed.1 } else { 0 };
        let raw = if tries < TRIES {
            connection.mail(mail).await.inspect_err(|_| self.failed = (mail.uid, tries + 1))?
        } else {
            found
                .warnings
                .push(format!("The mail with UID {} could not be fetched, so its event has no text.", mail.uid));
            Some(Raw { head: mail.headers.clone(), is_cut: true, ..Raw::default() })
        };
        let Some(raw) = raw else { return Ok(()) };
        let (item, mailbox_id) = (mail.item(validity), self.mailbox.mailbox_id.clone());
        let id = item.id.clone();
        let payload = tokio::task::spawn_blocking(move || raw.payload(&mailbox_id, &id)).await;
        let payload = payload.inspect_err(|_| self.failed = (mail.uid, TRIES))?;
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

/// The place in a folder that is seen for the first time, or whose UIDs have changed since `old`. `mails` are its newest.
fn begin(folder: &Folder, mails: &[Summary], old: Option<Place>, memory: &Memory) -> Found {
    let floor = old.map_or(0, |old| old.newest);
    let is_old = |mail: &Summary| {
        mail.arrived < floor
            || mail.arrived == floor && !mail.has_message_id()
            || memory.knows(&mail.item(folder.validity))
    };
    // With no old mail among them, new ones cannot be told from a copy of another folder.
    let can_tell = old.is_some() && mails.iter().any(is_old);
    let passed = &mails[..mails.iter().position(|mail| can_tell && !is_old(mail)).unwrap_or(mails.len())];
    let mut place = Place { validity: folder.validity, next_uid: 1, newest: floor, floor };
    passed.iter().for_each(|mail| place.pass(mail));
    if passed.len() == mails.len() {
        place.next_uid = place.next_uid.max(folder.next_uid.unwrap_or(0));
    }
    let warning = "The folder was numbered anew and has no known mail, so what came in between makes no events.";
    let warnings = Vec::from_iter((old.is_some() && !can_tell && !mails.is_empty()).then(|| warning.into()));
    Found { items: passed.iter().map(|mail| mail.item(folder.validity)).collect(), place: json!(place), warnings }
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
        if connection.idle(pause).await.is_err() {
            self.connection.take_if(|connection| connection.can_idle);
            sleep(self.back_off_from()).await;
        }
    }
}
