//! Hides interim answers, such as `103 Early Hints`, from awc.
//!
//! awc takes one for the final answer and reuses the connection, so that the next request would be
//! credited with this one's real answer.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// As many bytes of interim answers as one request may get.
const MOST_SKIPPED: usize = 64 * 1024;
/// Where the first digit of the status is in `HTTP/1.1 200`.
const STATUS_AT: usize = 9;

#[derive(Debug)]
pub struct FinalAnswers<T> {
    io: T,
    awaits_status: bool,
    held: Vec<u8>,
    skipped: usize,
}

impl<T> FinalAnswers<T> {
    pub fn new(io: T) -> Self {
        Self { io, awaits_status: false, held: Vec::new(), skipped: 0 }
    }

    fn skip_interim(&mut self) -> io::Result<()> {
        while self.held.get(STATUS_AT) == Some(&b'1') {
            if self.skipped + self.held.len() > MOST_SKIPPED {
                return Err(io::Error::other("too many interim answers"));
            }
            let mut headers = [httparse::EMPTY_HEADER; 96];
            match httparse::Response::new(&mut headers).parse(&self.held).map_err(io::Error::other)? {
                httparse::Status::Partial => return Ok(()),
                httparse::Status::Complete(length) => self.skipped += self.held.drain(..length).len(),
            }
        }
        self.awaits_status = self.held.len() <= STATUS_AT;
        Ok(())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for FinalAnswers<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buf.filled().len();
        while this.awaits_status {
            ready!(Pin::new(&mut this.io).poll_read(cx, buf))?;
            let read = &buf.filled()[start..];
            if read.is_empty() || (this.held.is_empty() && read.get(STATUS_AT).is_some_and(|digit| *digit != b'1')) {
                this.awaits_status = false;
                return Poll::Ready(Ok(()));
            }
            this.held.extend_from_slice(read);
            buf.set_filled(start);
            this.skip_interim()?;
        }
        if this.held.is_empty() {
            return Pin::new(&mut this.io).poll_read(cx, buf);
        }
        buf.put_slice(this.held.drain(..buf.remaining().min(this.held.len())).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for FinalAnswers<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        (self.awaits_status, self.skipped) = (true, 0);
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> actix_rt::net::ActixStream for FinalAnswers<T> {
    // awc never asks; it reads and writes, which register for wake-ups themselves.
    fn poll_read_ready(&self, _: &mut Context<'_>) -> Poll<io::Result<tokio::io::Ready>> {
        Poll::Ready(Ok(tokio::io::Ready::READABLE))
    }

    fn poll_write_ready(&self, _: &mut Context<'_>) -> Poll<io::Result<tokio::io::Ready>> {
        Poll::Ready(Ok(tokio::io::Ready::WRITABLE))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(128))]

        #[test]
        fn only_the_final_answer_is_read_however_the_bytes_arrive(interim in 0usize..3, chunk in 1usize..120) {
            let last = "HTTP/1.1 200 OK\r\ncontent-length: 12\r\n\r\nHTTP/1.1 100";
            let sent = "HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n".repeat(interim) + last;
            let (near, mut far) = tokio::io::duplex(chunk);
            let mut near = FinalAnswers::new(near);
            let mut read = String::new();
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                near.write_all(b"?").await.unwrap();
                let write = async move { far.write_all(sent.as_bytes()).await };
                tokio::try_join!(write, near.read_to_string(&mut read)).unwrap();
            });
            prop_assert_eq!(read, last);
        }
    }
}
