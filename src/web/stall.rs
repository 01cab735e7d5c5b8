//! Closes streams and large answers whose clients have stopped reading.
//!
//! The server asks a body for more only when it has room to write, so such a stream cannot end by itself.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::future::pending;
use std::os::fd::RawFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::http::Version;
use actix_web::web::Bytes;
use actix_web::{HttpRequest, HttpResponse};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use nix::sys::socket::{Shutdown, shutdown};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::answers::{LARGE_BYTES, Room};

/// A long message goes out in pieces, so that a slow reader can be told from one that has stopped.
const PIECE_BYTES: usize = 64 * 1024;
/// The time that a client has to take its last message.
const GRACE: Duration = Duration::from_secs(1);

/// A connection's socket, among that connection's data.
pub struct Socket(pub RawFd);

/// Among a response's extensions: once this is ready, the stream is closed whether or not its client reads.
pub struct CutOff(pub LocalBoxFuture<'static, ()>);

struct Shared {
    /// `None` once it is closed.
    body: RefCell<Option<BoxBody>>,
    /// When the server last took a piece, unless it has asked for another since.
    waits_since: Cell<Option<Instant>>,
}

struct Watched {
    shared: Rc<Shared>,
    size: BodySize,
    rest: Bytes,
    _room: Option<Room>,
    /// The connection outlives this body, so the watchdog never sees its socket closed.
    _watchdog: AbortOnDropHandle<()>,
}

/// A small response is left as it is.
pub fn watch(request: &HttpRequest, mut response: HttpResponse, patience: Duration) -> HttpResponse {
    let size = response.body().size();
    if size.is_eof() || matches!(size, BodySize::Sized(bytes) if bytes < LARGE_BYTES as u64) {
        return response;
    }
    let room = response.extensions_mut().remove::<Room>();
    let cut_off =
        response.extensions_mut().remove::<CutOff>().map_or_else(|| pending().boxed_local(), |cut_off| cut_off.0);
    // In HTTP/2 other streams share the socket.
    let socket = request.conn_data::<Socket>().filter(|_| request.version() < Version::HTTP_2).map(|socket| socket.0);
    response.map_body(|_, body| {
        let shared = Rc::new(Shared { body: RefCell::new(Some(body)), waits_since: Cell::new(Some(Instant::now())) });
        let watched = shared.clone();
        let watchdog = actix_web::rt::spawn(async move {
            tokio::select! {
                () = watched.stalled(patience) => {}
                () = cut_off.then(|()| sleep(GRACE)) => {}
            }
            watched.body.take();
            socket.map(|socket| shutdown(socket, Shutdown::Both));
        });
        BoxBody::new(Watched {
            shared,
            size,
            rest: Bytes::new(),
            _room: room,
            _watchdog: AbortOnDropHandle::new(watchdog),
        })
    })
}

impl Shared {
    async fn stalled(&self, patience: Duration) {
        while self.waits_since.get().is_none_or(|since| since.elapsed() < patience) {
            sleep_until(self.waits_since.get().unwrap_or_else(Instant::now) + patience).await;
        }
    }
}

impl MessageBody for Watched {
    type Error = Box<dyn Error>;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let Self { shared, rest, .. } = self.get_mut();
        let mut body = shared.body.borrow_mut();
        let Some(body) = body.as_mut() else { return Poll::Ready(Some(Err("the client has stopped reading".into()))) };
        shared.waits_since.set(None);
        if rest.is_empty() {
            match ready!(Pin::new(body).poll_next(task)) {
                Some(Ok(bytes)) => *rest = bytes,
                end => return Poll::Ready(end),
            }
        }
        shared.waits_since.set(Some(Instant::now()));
        Poll::Ready(Some(Ok(rest.split_to(rest.len().min(PIECE_BYTES)))))
    }
}
