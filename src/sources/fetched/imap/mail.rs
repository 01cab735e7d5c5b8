//! A mail as the payload of `email_mailbox.message_received`.

use mail_parser::{Address, Message, MessageParser, MimeHeaders};
use rookery_actors::model::json::shorten;
use serde_json::{Value, json};

use super::quotes;
use crate::sources::fetched::Item;
use crate::sources::fetched::memory::hash;

/// All that are read here.
pub const HEADERS: &str = "MESSAGE-ID DATE FROM TO CC SUBJECT IN-REPLY-TO REFERENCES CONTENT-TYPE RETURN-PATH \
    AUTO-SUBMITTED PRECEDENCE X-AUTOREPLY X-AUTORESPOND X-FAILED-RECIPIENTS";
/// With these, a payload fits a webhook.
const TEXT_CHARS: usize = 30_000;
const HEADER_CHARS: usize = 1_000;
const ADDRESS_CHARS: usize = 254;
const ADDRESSES: usize = 100;

pub struct Summary {
    pub uid: u32,
    /// When the server got it, in seconds.
    pub arrived: i64,
    pub size: u32,
    headers: Message<'static>,
}

pub struct Body {
    pub text: String,
    pub is_cut: bool,
    pub attachments: usize,
}

impl Body {
    pub const UNREAD: Self = Self { text: String::new(), is_cut: true, attachments: 0 };
}

impl Default for Summary {
    fn default() -> Self {
        // The library expects one part.
        Self { uid: 0, arrived: 0, size: 0, headers: Message { parts: vec![Default::default()], ..Default::default() } }
    }
}

fn addresses(header: Option<&Address>) -> Vec<String> {
    let all = header.into_iter().flat_map(Address::iter).filter_map(|address| address.address());
    all.take(ADDRESSES).map(|address| shorten(address, ADDRESS_CHARS).into()).collect()
}

/// Whether a program has sent it: `bounce`, `reply`, or `bulk` for a notification or a list's mail.
fn automatic(mail: &Message, from: &str) -> Option<&'static str> {
    let header = |name: &'static str| mail.header_raw(name).map(|value| value.trim().to_ascii_lowercase());
    let begins =
        |name, starts: &[&str]| header(name).is_some_and(|value| starts.iter().any(|start| value.starts_with(start)));
    let report = mail.content_type().and_then(|kind| kind.attribute("report-type")).map(str::to_ascii_lowercase);
    if report.as_deref() == Some("delivery-status")
        || from.to_ascii_lowercase().starts_with("mailer-daemon")
        || header("X-Failed-Recipients").is_some()
    {
        Some("bounce")
    } else if begins("Auto-Submitted", &["auto-replied"])
        || begins("Precedence", &["auto_reply"])
        || header("X-Autoreply").or_else(|| header("X-Autorespond")).or(report).is_some()
    {
        Some("reply")
    } else if begins("Return-Path", &["<>"]) {
        Some("bounce")
    } else if begins("Auto-Submitted", &["auto-"]) || begins("Precedence", &["bulk", "junk", "list"]) {
        Some("bulk")
    } else {
        None
    }
}

impl Summary {
    pub fn read_headers(&mut self, bytes: &[u8]) {
        if let Some(headers) = MessageParser::default().parse_headers(bytes).filter(|mail| !mail.parts.is_empty()) {
            self.headers = headers.into_owned();
        }
    }

    pub fn has_message_id(&self) -> bool {
        self.headers.message_id().is_some()
    }

    pub fn sent(&self) -> Option<i64> {
        self.headers.date().filter(|date| date.is_valid()).map(|date| date.to_timestamp())
    }

    /// Its id stays when the folder is numbered anew. A mail without a Message-ID has only its number to tell it from a twin.
    pub fn item(&self, validity: u32) -> Item {
        let mail = &self.headers;
        let name = mail.message_id().map_or_else(|| format!("{validity}/{}", self.uid), String::from);
        let rest = hash(&json!([self.sent(), addresses(mail.from()), mail.subject(), self.size]).to_string());
        let timestamp = jiff::Timestamp::from_second(self.arrived).ok().filter(|_| self.arrived > 0);
        Item { id: format!("{name} {rest:x}"), timestamp, ..Item::default() }
    }

    /// `id` is for a mail that has no Message-ID.
    pub fn payload(&self, body: &Body, mailbox_id: &str, id: &str) -> Value {
        let mail = &self.headers;
        let header = |text: &str| shorten(text, HEADER_CHARS).into_owned();
        let message_id = mail.message_id().map_or_else(|| format!("{:016x}@rookery.invalid", hash(id)), String::from);
        let first_of = |ids: &mail_parser::HeaderValue| Some(ids.as_text_list()?.first()?.to_string());
        let earlier = first_of(mail.references()).or_else(|| first_of(mail.in_reply_to()));
        let text = quotes::without_quotes(&body.text, mail.subject().unwrap_or_default(), earlier.is_some());
        let text = Some(text).filter(|text| !text.is_empty());
        let is_cut = body.is_cut || text.as_ref().is_some_and(|text| text.chars().count() > TEXT_CHARS);
        let root = earlier.unwrap_or(message_id.clone());
        let from = addresses(mail.from()).into_iter().next().unwrap_or_default();
        let automatic = automatic(mail, &from);
        json!({
            "message_id": header(&message_id),
            "mailbox_id": mailbox_id,
            "thread_id": format!("thr_{:016x}", hash(&root)),
            "from": from,
            "from_name": mail.from().and_then(Address::first).and_then(|from| from.name()).map(header),
            "to": addresses(mail.to()),
            "cc": addresses(mail.cc()),
            "subject": mail.subject().map(header),
            "extracted_text": text.as_ref().map(|text| shorten(text, TEXT_CHARS)),
            "text_truncated": is_cut,
            "attachment_count": body.attachments,
            "automatic": automatic.is_some(),
            "automatic_kind": automatic,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn payload_of(headers: &[u8], text: &str) -> Value {
        let mut summary = Summary::default();
        summary.read_headers(headers);
        summary.payload(&Body { text: text.into(), is_cut: false, attachments: 1 }, "mbx_1", "id")
    }

    fn payload(mail: &str) -> Value {
        payload_of(mail.replace('\n', "\r\n").as_bytes(), "Très bien\r\n\r\n> Old")
    }

    const MIXED: &str = "From: =?ISO-8859-1?Q?Ren=E9e?= <renee@example.com>\nTo: Team: a@example.com, B <b@example.com>;\n\
        Subject: =?UTF-8?B?UmU6IGNhZsOp?=\nMessage-ID: <3@x>\nIn-Reply-To: <2@x>\nReferences: <1@x>\n <2@x>\n\
        Date: Mon, 4 Jan 2027 09:00:00 +0100\nContent-Type: multipart/mixed; boundary=b\n\n";

    #[test]
    fn headers_are_decoded_and_a_reply_has_the_thread_of_the_first_mail() {
        let thread = payload("Message-ID: <1@x>\n\nHi")["thread_id"].take();
        assert_eq!(payload("Message-ID: <2@x>\nIn-Reply-To: <1@x>\n\nHi")["thread_id"], thread);
        assert_ne!(payload("Message-ID: <4@x>\n\nHi")["thread_id"], thread);
        assert_eq!(
            payload(MIXED),
            json!({
                "message_id": "3@x", "mailbox_id": "mbx_1", "thread_id": thread, "from": "renee@example.com", "from_name": "Renée",
                "to": ["a@example.com", "b@example.com"], "cc": [], "subject": "Re: café", "extracted_text": "Très bien",
                "text_truncated": false, "attachment_count": 1, "automatic": false, "automatic_kind": null,
            })
        );
    }

    #[test]
    fn what_a_program_has_sent_is_marked() {
        for (header, kind) in [
            ("Auto-Submitted: Auto-Replied (vacation)\nReturn-Path: <>", json!("reply")),
            ("X-Autoreply: yes", json!("reply")),
            (
                "Content-Type: multipart/report; report-type=delivery-status; boundary=b\nAuto-Submitted: auto-replied",
                json!("bounce"),
            ),
            ("From: MAILER-DAEMON@example.com", json!("bounce")),
            ("Return-Path: <>", json!("bounce")),
            ("Auto-Submitted: auto-generated", json!("bulk")),
            ("Precedence: bulk", json!("bulk")),
            ("Auto-Submitted: no", Value::Null),
        ] {
            let payload = payload(&format!("{header}\n\nHi"));
            assert_eq!(
                [&payload["automatic"], &payload["automatic_kind"]],
                [&json!(!kind.is_null()), &kind],
                "{header}"
            );
        }
    }

    #[test]
    fn a_long_text_is_cut_to_fit_a_webhook() {
        let payload = payload_of(b"", &"\u{1}".repeat(500_000));
        assert!(payload.to_string().len() < 200_000 && payload["text_truncated"] == true);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_damaged_mail_still_has_the_shipped_shape(at in 0..MIXED.len(), length in 0usize..40, bytes in proptest::collection::vec(any::<u8>(), 0..6)) {
            let mut head = MIXED.as_bytes().to_vec();
            head.splice(at..(at + length).min(MIXED.len()), bytes);
            let payload = payload_of(&head, "");
            prop_assert!(["message_id", "thread_id", "from"].iter().all(|key| payload[key].is_string()) && payload["to"].is_array());
        }
    }
}
