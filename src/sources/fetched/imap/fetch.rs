//! What is fetched of mails: some headers of each, and the text of a new one. The server takes the mail apart.

use anyhow::{Context, Result};
use imap_proto::{AttributeValue, BodyContentCommon, BodyStructure, ContentEncoding, MailboxDatum, Response};
use mail_parser::decoders::base64::base64_decode;
use mail_parser::decoders::quoted_printable::quoted_printable_decode;

use super::connection::{Connection, Frame};
use super::mail::{Body, HEADERS, Summary};
use crate::sources::fetched::html;

const HEADER_BYTES: usize = 16 * 1024;
const TEXT_BYTES: usize = 512 * 1024;
/// Some clients split their text around each picture.
const TEXT_PARTS: usize = 8;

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
        let wanted = format!("(UID INTERNALDATE RFC822.SIZE BODY.PEEK[HEADER.FIELDS ({HEADERS})]<0.{HEADER_BYTES}>)");
        let mut summaries = Vec::new();
        for frame in self.ask(&format!("{fetch} {wanted}")).await? {
            let mut summary = Summary::default();
            for attribute in attributes(&frame) {
                match attribute {
                    AttributeValue::Uid(uid) => summary.uid = uid,
                    AttributeValue::Rfc822Size(size) => summary.size = size,
                    AttributeValue::BodySection { data, .. } => summary.read_headers(&data.unwrap_or_default()),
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

    pub async fn body(&mut self, uid: u32) -> Result<Body> {
        let frames = self.ask(&format!("UID FETCH {uid} BODYSTRUCTURE")).await?;
        let parts = frames.iter().flat_map(attributes).find_map(|attribute| {
            let AttributeValue::BodyStructure(structure) = attribute else { return None };
            let mut parts = Parts::default();
            parts.add(&structure, "");
            Some(parts)
        });
        let Some(Parts { plain, html, attachments }) = parts else { return Ok(Body::UNREAD) };
        let mut body = Body { text: String::new(), is_cut: false, attachments };
        // Some send an empty plain text beside the HTML.
        for (parts, is_html) in [(plain, false), (html, true)] {
            for part in parts.iter().take(TEXT_PARTS) {
                let bytes = self.section(uid, &part.section).await?;
                let text = part.decode(&bytes);
                body.text += &if is_html { html::to_text(&text, true) } else { text };
                body.text.push('\n');
                body.is_cut |= bytes.len() >= TEXT_BYTES || parts.len() > TEXT_PARTS;
            }
            if !body.text.trim().is_empty() {
                break;
            }
        }
        Ok(body)
    }

    async fn section(&mut self, uid: u32, section: &str) -> Result<Vec<u8>> {
        let frames = self.ask(&format!("UID FETCH {uid} BODY.PEEK[{section}]<0.{TEXT_BYTES}>")).await?;
        let text = frames.iter().flat_map(attributes).find_map(|attribute| match attribute {
            AttributeValue::BodySection { data, .. } => Some(data?.into()),
            _ => None,
        });
        text.context("the server has sent no text for a mail")
    }
}

struct TextPart {
    section: String,
    charset: &'static encoding_rs::Encoding,
    is_base64: bool,
    is_quoted_printable: bool,
}

impl TextPart {
    /// What cannot be decoded is shown as it is.
    fn decode(&self, bytes: &[u8]) -> String {
        let decoded = match self {
            Self { is_base64: true, .. } => base64_decode(bytes),
            Self { is_quoted_printable: true, .. } => quoted_printable_decode(bytes),
            _ => None,
        };
        self.charset.decode(decoded.as_deref().unwrap_or(bytes)).0.into_owned()
    }
}

/// A mail's texts that are not empty, and how many other parts it has.
#[derive(Default)]
struct Parts {
    plain: Vec<TextPart>,
    html: Vec<TextPart>,
    attachments: usize,
}

/// Servers say ASCII where the mail says nothing, and UTF-8 is then the best guess.
fn charset(part: &BodyContentCommon) -> &'static encoding_rs::Encoding {
    let label = part.ty.params.iter().flatten().find(|(name, _)| name.eq_ignore_ascii_case("charset"));
    let label = label.map(|(_, label)| label).filter(|label| !label.eq_ignore_ascii_case("us-ascii"));
    label.and_then(|label| encoding_rs::Encoding::for_label(label.as_bytes())).unwrap_or(encoding_rs::UTF_8)
}

impl Parts {
    fn add(&mut self, part: &BodyStructure, section: &str) {
        match part {
            BodyStructure::Multipart { bodies, .. } => {
                for (inner, number) in bodies.iter().zip(1..) {
                    self.add(inner, format!("{section}.{number}").trim_start_matches('.'));
                }
            }
            BodyStructure::Text { common, other, .. }
                if !common.disposition.as_ref().is_some_and(|how| how.ty.eq_ignore_ascii_case("attachment")) =>
            {
                let text = (other.octets > 0).then(|| TextPart {
                    section: if section.is_empty() { "1" } else { section }.into(),
                    charset: charset(common),
                    is_base64: other.transfer_encoding == ContentEncoding::Base64,
                    is_quoted_printable: other.transfer_encoding == ContentEncoding::QuotedPrintable,
                });
                match common.ty.subtype.to_ascii_lowercase().as_str() {
                    "plain" => self.plain.extend(text),
                    "html" => self.html.extend(text),
                    _ => self.attachments += 1,
                }
            }
            _ => self.attachments += 1,
        }
    }
}
