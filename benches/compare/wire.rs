//! Just enough HTTP/1.1, and cheap enough that one core can load another.

use std::ops::Range;

use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Reader<T> {
    pub io: T,
    pub buffer: Vec<u8>,
    /// How much of the buffer belongs to messages that were already returned.
    used: usize,
}

pub fn find(text: &[u8], needle: &[u8]) -> Option<usize> {
    memchr::memmem::find(text, needle)
}

/// The value of a header, where `name` is in lower case.
pub fn header<'a>(head: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let is_it =
        |line: &&[u8]| line.get(name.len()) == Some(&b':') && line[..name.len()].eq_ignore_ascii_case(name.as_bytes());
    memchr::memchr_iter(b'\n', head)
        .map(|at| &head[at + 1..])
        .find(is_it)
        .map(|line| &line[name.len() + 2..memchr::memchr(b'\r', line).unwrap()])
}

/// The number at the start of `text`.
pub fn number(text: &[u8]) -> u64 {
    text.iter().take_while(|byte| byte.is_ascii_digit()).fold(0, |number, digit| number * 10 + u64::from(digit - b'0'))
}

impl<T: AsyncRead + Unpin> Reader<T> {
    pub fn new(io: T) -> Self {
        Self { io, buffer: Vec::new(), used: 0 }
    }

    async fn fill(&mut self) -> Option<()> {
        self.buffer.reserve(self.buffer.len().max(4096));
        self.io.read_buf(&mut self.buffer).await.ok().filter(|read| *read > 0).map(drop)
    }

    async fn through(&mut self, end: &[u8]) -> Option<Range<usize>> {
        loop {
            if let Some(at) = find(&self.buffer[self.used..], end) {
                return self.take(at + end.len()).await;
            }
            self.fill().await?;
        }
    }

    async fn take(&mut self, length: usize) -> Option<Range<usize>> {
        while self.buffer.len() < self.used + length {
            self.fill().await?;
        }
        self.used += length;
        Some(self.used - length..self.used)
    }

    /// Where the next message's head is in the buffer, and its body if that has a length.
    pub async fn message(&mut self) -> Option<(Range<usize>, Range<usize>)> {
        self.buffer.drain(..std::mem::take(&mut self.used));
        let head = self.through(b"\r\n\r\n").await?;
        let length = header(&self.buffer[head.clone()], "content-length").map_or(0, number);
        Some((head, self.take(length as usize).await?))
    }

    /// The next chunk of a chunked body, or `None` at its end.
    pub async fn chunk(&mut self) -> Option<&[u8]> {
        self.buffer.drain(..std::mem::take(&mut self.used));
        let line = self.through(b"\r\n").await?;
        let length = usize::from_str_radix(str::from_utf8(&self.buffer[line]).unwrap().trim(), 16).unwrap();
        let chunk = self.take(length + 2).await?;
        Some(&self.buffer[chunk.start..chunk.end - 2]).filter(|chunk| !chunk.is_empty())
    }
}

pub struct Connection {
    pub reader: Reader<TcpStream>,
    request: Vec<u8>,
}

impl Connection {
    pub async fn open(address: &str) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self { reader: Reader::new(socket), request: Vec::new() }
    }

    /// `head` is the request line and headers, each ending its line.
    pub async fn send(&mut self, head: &str, body: &[u8]) {
        self.request.clear();
        for part in [
            head.as_bytes(),
            b"host: localhost\r\ncontent-length: ",
            body.len().to_string().as_bytes(),
            b"\r\n\r\n",
            body,
        ] {
            self.request.extend_from_slice(part);
        }
        self.reader.io.write_all(&self.request).await.unwrap();
    }

    /// Returns the status and the body, or `None` if the connection broke.
    pub async fn try_call(&mut self, head: &str, body: &[u8]) -> Option<(u64, Vec<u8>)> {
        self.send(head, body).await;
        let (head, body) = self.reader.message().await?;
        let (head, mut body) = (&self.reader.buffer[head], self.reader.buffer[body].to_vec());
        let status = number(&head[9..]);
        if header(head, "transfer-encoding").is_some() {
            while let Some(chunk) = self.reader.chunk().await {
                body.extend_from_slice(chunk);
            }
        }
        Some((status, body))
    }

    /// Requires success.
    pub async fn call(&mut self, head: &str, body: &[u8]) -> Vec<u8> {
        let (status, body) = self.try_call(head, body).await.expect("the connection broke");
        assert!(
            status < 300 && !body.starts_with(br#"{"jsonrpc":"2.0","id":1,"error""#),
            "{status}: {}",
            String::from_utf8_lossy(&body)
        );
        body
    }

    pub async fn json(&mut self, (head, body): &(String, String)) -> Value {
        let answer: Value = serde_json::from_slice(&self.call(head, body.as_bytes()).await).unwrap_or_default();
        assert!(answer.get("error").is_none(), "{answer}");
        answer
    }
}
