//! One IMAP connection: commands, and answers within limits on size and time.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::NO_PAD;
use base64::prelude::BASE64_STANDARD;
use imap_proto::{Capability, MailboxDatum, Response, ResponseCode, Status};
use rookery_actors::callback::{Dialer, Stream};
use rookery_actors::model::json::excerpt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::config::source::Mailbox;
use crate::sources::fetched::{ANSWER_BYTES, sleep};

/// The parser goes down one level of the stack for each, and mail decides how many there are.
const NESTING: usize = 64;

pub enum Credential {
    Password(String),
    Token(String),
}

pub struct Connection {
    stream: BufReader<Stream>,
    timeout: Duration,
    pub can_idle: bool,
    /// The server has told of a new mail since the folder was last opened.
    has_news: bool,
}

#[derive(Default)]
pub struct Folder {
    pub validity: u32,
    pub next_uid: Option<u32>,
    pub count: u32,
}

/// One response of the server, with its literals.
pub struct Frame {
    bytes: Vec<u8>,
    is_too_deep: bool,
}

impl Frame {
    /// `None` for one that cannot be read, which then does not keep the others from being read.
    pub fn parse(&self) -> Option<Response<'_>> {
        Some(Response::parse(Some(&self.bytes).filter(|_| !self.is_too_deep)?).ok()?.1)
    }

    fn words(&self) -> String {
        excerpt(String::from_utf8_lossy(&self.bytes).trim_end().split_once(' ').unwrap_or_default().1)
    }
}

fn quoted(text: &str) -> Result<String> {
    ensure!(!text.contains(['\r', '\n']), "a name or password has a line break in it");
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
}

/// A folder's name in IMAP's own UTF-7 (RFC 3501, 5.1.3).
fn utf7(name: &str) -> String {
    let (base64, chars) = (GeneralPurpose::new(&base64::alphabet::IMAP_MUTF7, NO_PAD), Vec::from_iter(name.chars()));
    let is_plain = |c: &char| (' '..='~').contains(c);
    let run = |run: &[char]| match String::from_iter(run) {
        text if is_plain(&run[0]) => text.replace('&', "&-"),
        text => format!("&{}-", base64.encode(Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes)))),
    };
    chars.chunk_by(|a, b| is_plain(a) == is_plain(b)).map(run).collect()
}

/// How deep the parentheses of a response's line go, outside its strings.
fn deepest(line: &[u8], depth: &mut usize) -> usize {
    let (mut bytes, mut is_quoted, mut deepest) = (line.iter(), false, 0);
    while let Some(byte) = bytes.next() {
        match (byte, is_quoted) {
            (b'"', _) => is_quoted = !is_quoted,
            (b'\\', true) => _ = bytes.next(),
            (b'(', false) => *depth += 1,
            (b')', false) => *depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(*depth);
    }
    deepest
}

impl Connection {
    pub async fn open(dialer: &Dialer, mailbox: &Mailbox, credential: &Credential, timeout: Duration) -> Result<Self> {
        let stream =
            within(timeout, async { Ok(dialer.unguarded().stream(&mailbox.host, mailbox.is_tls).await?) }).await?;
        let mut connection = Self { stream: BufReader::new(stream), timeout, can_idle: false, has_news: false };
        let greeting = within(timeout, connection.read_frame(ANSWER_BYTES)).await?;
        ensure!(greeting.bytes.starts_with(b"* OK"), "it is no IMAP server, or not ready: {}", greeting.words());
        let user = &mailbox.user;
        let login = match credential {
            Credential::Token(token) => {
                connection
                    .exchange("AUTHENTICATE XOAUTH2", &format!("user={user}\x01auth=Bearer {token}\x01\x01"))
                    .await
            }
            Credential::Password(password) if connection.offers(Capability::Auth("PLAIN".into())).await? => {
                connection.exchange("AUTHENTICATE PLAIN", &format!("\0{user}\0{password}")).await
            }
            Credential::Password(password) => {
                connection.ask(&format!("LOGIN {} {}", quoted(user)?, quoted(password)?)).await
            }
        };
        login.context("the login failed")?;
        connection.can_idle = connection.offers(Capability::Atom("IDLE".into())).await?;
        Ok(connection)
    }

    async fn offers(&mut self, wanted: Capability<'_>) -> Result<bool> {
        let frames = self.ask("CAPABILITY").await?;
        Ok(frames
            .iter()
            .any(|frame| matches!(frame.parse(), Some(Response::Capabilities(all)) if all.contains(&wanted))))
    }

    /// Opens the folder for reading only, so that no flag changes, not even `\Recent`.
    pub async fn examine(&mut self, name: &str) -> Result<Folder> {
        let frames = self.ask(&format!("EXAMINE {}", quoted(&utf7(name))?)).await;
        let mut folder = Folder::default();
        for response in frames.with_context(|| format!("the folder {name:?}"))?.iter().filter_map(Frame::parse) {
            match response {
                Response::MailboxData(MailboxDatum::Exists(count)) => folder.count = count,
                Response::Data { outcome, .. } => match outcome.code {
                    Some(ResponseCode::UidValidity(validity)) => folder.validity = validity,
                    Some(ResponseCode::UidNext(uid)) => folder.next_uid = Some(uid),
                    _ => {}
                },
                _ => {}
            }
        }
        self.has_news = false;
        Ok(folder)
    }

    /// Returns the untagged responses to a command.
    pub async fn ask(&mut self, command: &str) -> Result<Vec<Frame>> {
        self.exchange(command, "").await
    }

    /// `answer` is for the server's first challenge. A later one carries an error, and gets an empty answer.
    async fn exchange(&mut self, command: &str, mut answer: &str) -> Result<Vec<Frame>> {
        let (timeout, is_login) = (self.timeout, command.starts_with("LOGIN") || !answer.is_empty());
        let exchange = async {
            self.send(&format!("a {command}")).await?;
            let (mut frames, mut room) = (Vec::new(), ANSWER_BYTES);
            loop {
                let frame = self.read_frame(room).await?;
                room = room.saturating_sub(frame.bytes.len().max(size_of::<Frame>()));
                match frame.bytes[0] {
                    b'+' => self.send(&BASE64_STANDARD.encode(std::mem::take(&mut answer))).await?,
                    b'*' => frames.push(frame),
                    _ if frame.bytes.to_ascii_uppercase().starts_with(b"A OK") => return Ok(frames),
                    // Such an answer may repeat the command.
                    _ if is_login && frame.bytes.to_ascii_uppercase().starts_with(b"A BAD") => {
                        bail!("the server does not understand it")
                    }
                    _ => bail!("the server says {}", frame.words()),
                }
            }
        };
        within(timeout, exchange).await
    }

    /// Returns when the server tells of a new mail, or after `pause`.
    pub async fn idle(&mut self, pause: Duration) -> Result<()> {
        if self.has_news {
            return Ok(());
        }
        let timeout = self.timeout;
        within(timeout, self.send("a IDLE")).await?;
        within(timeout, self.read_through(b'+')).await?;
        let mut pause = std::pin::pin!(sleep(pause));
        while !self.has_news {
            tokio::select! {
                arrived = self.stream.fill_buf() => drop(arrived?),
                () = &mut pause => break,
            }
            within(timeout, self.read_frame(ANSWER_BYTES)).await?;
        }
        within(timeout, self.send("DONE")).await?;
        within(timeout, self.read_through(b'a')).await
    }

    /// Reads up to the first response that is not untagged, which has to begin with `mark`.
    async fn read_through(&mut self, mark: u8) -> Result<()> {
        loop {
            match self.read_frame(ANSWER_BYTES).await? {
                frame if frame.bytes[0] == b'*' => {}
                frame if frame.bytes[0] == mark => return Ok(()),
                frame => {
                    self.can_idle = false;
                    bail!("the server says {}", frame.words());
                }
            }
        }
    }

    async fn send(&mut self, line: &str) -> Result<()> {
        self.stream.write_all(format!("{line}\r\n").as_bytes()).await?;
        Ok(self.stream.flush().await?)
    }

    async fn read_frame(&mut self, room: usize) -> Result<Frame> {
        let (mut frame, mut depth) = (Frame { bytes: Vec::new(), is_too_deep: false }, 0);
        let mut stream = (&mut self.stream).take(room as u64);
        loop {
            let start = frame.bytes.len();
            stream.read_until(b'\n', &mut frame.bytes).await?;
            let line = &frame.bytes[start..];
            ensure!(stream.limit() > 0, "an answer has more than {ANSWER_BYTES} bytes");
            ensure!(line.ends_with(b"\n"), "the server has closed the connection");
            frame.is_too_deep |= deepest(line, &mut depth) > NESTING;
            let digits = line.strip_suffix(b"}\r\n").and_then(|line| line.rsplit(|byte| *byte == b'{').next());
            let Some(length) = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()) else { break };
            (&mut stream).take(length).read_to_end(&mut frame.bytes).await?;
        }
        // Only short responses can be these, and the others need not be parsed twice.
        match Some(&frame).filter(|frame| frame.bytes.len() < 256).and_then(Frame::parse) {
            Some(Response::MailboxData(MailboxDatum::Exists(_))) => self.has_news = true,
            Some(Response::Data { status: Status::Bye, .. }) => bail!("the server has left: {}", frame.words()),
            _ => {}
        }
        Ok(frame)
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || format!("no whole answer came within {}; see `timeout`", humantime::format_duration(limit));
    tokio::time::timeout(limit, work).await.ok().with_context(late)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folders_name_is_written_as_imap_wants() {
        assert_eq!(["Entwürfe", "R&D/台北"].map(utf7), ["Entw&APw-rfe", "R&-D/&U,BTFw-"]);
    }
}
