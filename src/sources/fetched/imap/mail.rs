//! A mail as the payload of `email_mailbox.message_received`.

use mail_parser::{Address, Message, MessageParser, MimeHeaders, PartType};
use rookery_actors::model::json::shorten;
use serde_json::{Value, json};

use super::quotes;
use crate::sources::fetched::html;
use crate::sources::fetched::memory::hash;

/// With these, a payload fits a webhook.
const TEXT_CHARS: usize = 30_000;
const HEADER_CHARS: usize = 1_000;
const ADDRESS_CHARS: usize = 254;
const ADDRESSES: usize = 100;
/// Mails within a mail. The parser's result has a level for each, and taking it apart uses the stack.
const ENCLOSED: usize = 100;

/// As much of a mail as was fetched.
#[derive(Default)]
pub struct Raw {
    pub head: Vec<u8>,
    /// The mail goes on after `head`.
    pub is_cut: bool,
    /// From the structure of a mail that is cut: the part with its text, and how many attachments it has.
    pub text_part: Option<Vec<u8>>,
    pub attachments: Option<usize>,
}

fn parse(bytes: &[u8]) -> Message<'_> {
    let lower = bytes.to_ascii_lowercase();
    let end = memchr::memmem::find_iter(&lower, b"message/").nth(ENCLOSED).unwrap_or(bytes.len());
    MessageParser::default()
        .parse(&bytes[..end])
        .filter(|mail| !mail.parts.is_empty())
        .unwrap_or_else(|| Message { parts: vec![Default::default()], ..Default::default() })
}

fn addresses(header: Option<&Address>) -> Vec<String> {
    let all = header.into_iter().flat_map(Address::iter).filter_map(|address| address.address());
    all.take(ADDRESSES).map(|address| shorten(address, ADDRESS_CHARS).into()).collect()
}

/// Some clients split their text around a picture, and some send an empty one beside the HTML.
fn text(mail: &Message) -> Option<String> {
    let of_part = |part: &mail_parser::MessagePart| match &part.body {
        PartType::Text(text) => Some(text.replace("\r\n", "\n")),
        PartType::Html(text) => Some(html::to_text(text, true)),
        _ => None,
    };
    let plain = Some(mail.text_bodies().filter_map(of_part).collect::<Vec<_>>().join("\n"))
        .filter(|text| !text.trim().is_empty());
    plain.or_else(|| mail.html_bodies().find_map(of_part)).filter(|text| !text.trim().is_empty())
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

impl Raw {
    /// `id` is for a mail that has no Message-ID.
    pub fn payload(&self, mailbox_id: &str, id: &str) -> Value {
        let mail = parse(&self.head);
        let header = |text: &str| shorten(text, HEADER_CHARS).into_owned();
        let message_id = mail.message_id().map_or_else(|| format!("{:016x}@rookery.invalid", hash(id)), String::from);
        let first_of = |ids: &mail_parser::HeaderValue| Some(ids.as_text_list()?.first()?.to_string());
        let root = first_of(mail.references()).or_else(|| first_of(mail.in_reply_to())).unwrap_or(message_id.clone());
        let from = addresses(mail.from()).into_iter().next().unwrap_or_default();

        let whole = self.text_part.as_deref().and_then(|part| text(&parse(part))).or_else(|| text(&mail));
        let text = whole.as_deref().map(|text| quotes::without_quotes(text, mail.subject().unwrap_or_default()));
        let is_cut =
            text.as_ref().map_or(self.is_cut && self.attachments.is_none(), |text| text.chars().count() > TEXT_CHARS);
        let automatic = automatic(&mail, &from);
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
            "attachment_count": self.attachments.unwrap_or(mail.attachment_count()),
            "automatic": automatic.is_some(),
            "automatic_kind": automatic,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn payload(mail: &str) -> Value {
        Raw { head: mail.replace('\n', "\r\n").into(), ..Raw::default() }.payload("mbx_1", "id")
    }

    const MIXED: &str = "From: =?ISO-8859-1?Q?Ren=E9e?= <renee@example.com>\nTo: Team: a@example.com, B <b@example.com>;\n\
        Subject: =?UTF-8?B?UmU6IGNhZsOp?=\nMessage-ID: <3@x>\nIn-Reply-To: <2@x>\nReferences: <1@x>\n <2@x>\n\
        Content-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: text/html; charset=iso-8859-1\n\
        Content-Transfer-Encoding: quoted-printable\n\n<div>Tr=E8s bien</div><div class=3Dgmail_quote><div>Le 1 janv. 2027, A a =E9crit :</div>\
        <blockquote>Old</blockquote></div>\n--b\nContent-Type: application/pdf\nContent-Disposition: attachment\n\n%PDF\n--b--\n";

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
    fn deep_nesting_and_long_text_give_a_payload_that_fits() {
        let deep = [
            "Content-Type: message/rfc822\n\n".repeat(30_000),
            format!("Content-Type: text/html\n\n{}", "<blockquote>x".repeat(70_000)),
        ];
        for mail in deep.into_iter().chain([format!("\n{}", "\u{1}".repeat(900_000)), String::new()]) {
            assert!(payload(&mail).to_string().len() < 200_000);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_damaged_mail_still_has_the_shipped_shape(at in 0..MIXED.len(), length in 0usize..40, bytes in proptest::collection::vec(any::<u8>(), 0..6)) {
            let mut head = MIXED.as_bytes().to_vec();
            head.splice(at..(at + length).min(MIXED.len()), bytes);
            let payload = Raw { head, ..Raw::default() }.payload("mbx_1", "id");
            prop_assert!(["message_id", "thread_id", "from"].iter().all(|key| payload[key].is_string()) && payload["to"].is_array());
        }
    }
}
