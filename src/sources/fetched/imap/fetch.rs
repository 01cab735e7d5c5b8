//! What is fetched of mails: a few headers by which each is known again, and as much of a new one as its event needs.

use anyhow::Result;
use imap_proto::{AttributeValue, BodyStructure, MailboxDatum, Response};

use super::connection::{Connection, Frame};
use super::mail::Raw;
use crate::sources::fetched::Item;

/// How much of a mail is fetched, and again of its text if that comes later.
const HEAD_BYTES: u32 = 1024 * 1024;
const SUMMARY: &str = "(UID INTERNALDATE RFC822.SIZE BODY.PEEK[HEADER.FIELDS (MESSAGE-ID DATE FROM SUBJECT)]<0.8192>)";

#[derive(Default)]
pub struct Summary {
    pub uid: u32,
    /// When the server got it, in seconds.
    pub arrived: i64,
    size: u32,
    pub headers: Vec<u8>,
}

impl Summary {
    pub fn has_message_id(&self) -> bool {
        self.headers.split(|byte| *byte == b'\n').any(|line| line.to_ascii_lowercase().starts_with(b"message-id:"))
    }

    /// Its id stays when the folder is numbered anew. A mail without a Message-ID has only its number to tell it from a twin.
    pub fn item(&self, validity: u32) -> Item {
        let number = if self.has_message_id() { String::new() } else { format!(" {validity}/{}", self.uid) };
        let headers = String::from_utf8_lossy(&self.headers).split_whitespace().collect::<Vec<_>>().join(" ");
        let timestamp = jiff::Timestamp::from_second(self.arrived).ok().filter(|_| self.arrived > 0);
        Item { id: format!("{headers} {}{number}", self.size), timestamp, ..Item::default() }
    }
}

fn attributes(frame: &Frame) -> Vec<AttributeValue<'_>> {
    if let Some(Response::Fetch(_, attributes)) = frame.parse() { attributes } else { Vec::new() }
}

impl Connection {
    /// The UIDs from `first` on, in order.
    pub async fn uids_from(&mut self, first: u32) -> Result<Vec<u32>> {
        let mut all = Vec::new();
        for frame in self.ask(&format!("UID SEARCH UID {first}:*")).await? {
            if let Some(Response::MailboxData(MailboxDatum::Search(uids))) = frame.parse() {
                // The range always has the last mail in it.
                all.extend(uids.into_iter().filter(|uid| *uid >= first));
            }
        }
        all.sort_unstable();
        Ok(all)
    }

    /// `fetch` is the command with its range. The mails are in the order of their UIDs.
    pub async fn summaries(&mut self, fetch: &str) -> Result<Vec<Summary>> {
        let mut summaries = Vec::new();
        for frame in self.ask(&format!("{fetch} {SUMMARY}")).await? {
            let mut summary = Summary::default();
            for attribute in attributes(&frame) {
                match attribute {
                    AttributeValue::Uid(uid) => summary.uid = uid,
                    AttributeValue::Rfc822Size(size) => summary.size = size,
                    AttributeValue::BodySection { data, .. } => summary.headers = data.unwrap_or_default().into(),
                    AttributeValue::InternalDate(date) => {
                        let time = jiff::Timestamp::strptime("%d-%b-%Y %H:%M:%S %z", date.trim());
                        summary.arrived = time.map_or(0, |time| time.as_second());
                    }
                    _ => {}
                }
            }
            // The server may also tell of flags that another client has changed.
            if summary.uid > 0 && (summary.size > 0 || summary.arrived != 0) {
                summaries.push(summary);
            }
        }
        summaries.sort_by_key(|summary| summary.uid);
        Ok(summaries)
    }

    /// `None` if the mail has gone.
    pub async fn mail(&mut self, summary: &Summary) -> Result<Option<Raw>> {
        let Some(head) = self.section(summary.uid, "").await? else { return Ok(None) };
        let mut raw = Raw { is_cut: head.len() >= HEAD_BYTES as usize, head, ..Raw::default() };
        if !raw.is_cut {
            return Ok(Some(raw));
        }
        let mut parts = Parts::default();
        for frame in self.ask(&format!("UID FETCH {} BODYSTRUCTURE", summary.uid)).await? {
            for attribute in attributes(&frame) {
                if let AttributeValue::BodyStructure(structure @ BodyStructure::Multipart { .. }) = attribute {
                    parts.add(&structure, "");
                    raw.attachments = Some(parts.attachments);
                }
            }
        }
        if let Some(part) = parts.plain.or(parts.html) {
            let headers = self.section(summary.uid, &format!("{part}.MIME")).await?.unwrap_or_default();
            raw.text_part = self.section(summary.uid, &part).await?.map(|text| [headers, text].concat());
        }
        Ok(Some(raw))
    }

    async fn section(&mut self, uid: u32, section: &str) -> Result<Option<Vec<u8>>> {
        let frames = self.ask(&format!("UID FETCH {uid} BODY.PEEK[{section}]<0.{HEAD_BYTES}>")).await?;
        Ok(frames.iter().flat_map(attributes).find_map(|attribute| match attribute {
            AttributeValue::BodySection { data, .. } => Some(data?.into()),
            _ => None,
        }))
    }
}

/// The sections of a mail's first texts, and how many other parts it has.
#[derive(Default)]
struct Parts {
    plain: Option<String>,
    html: Option<String>,
    attachments: usize,
}

impl Parts {
    fn add(&mut self, part: &BodyStructure, section: &str) {
        match part {
            BodyStructure::Multipart { bodies, .. } => {
                for (inner, number) in bodies.iter().zip(1..) {
                    self.add(inner, format!("{section}.{number}").trim_start_matches('.'));
                }
            }
            BodyStructure::Text { common, .. }
                if !common.disposition.as_ref().is_some_and(|how| how.ty.eq_ignore_ascii_case("attachment")) =>
            {
                match common.ty.subtype.to_ascii_lowercase().as_str() {
                    "plain" => drop(self.plain.get_or_insert(section.into())),
                    "html" => drop(self.html.get_or_insert(section.into())),
                    _ => self.attachments += 1,
                }
            }
            _ => self.attachments += 1,
        }
    }
}
