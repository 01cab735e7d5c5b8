//! The HTTPS callback. It checks every signature and keeps account of every delivery.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_local};

use crate::signing::{certificate, signature};
use crate::wire::{Reader, find, header, number};

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

pub fn now_us() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_micros() as u64
}

#[derive(Default)]
pub struct Tally {
    pub fan_out: Cell<u64>,
    /// Where several subscriptions match one event: which of them each id is.
    pub copies: RefCell<rustc_hash::FxHashMap<Vec<u8>, u64>>,
    seen: RefCell<Vec<u64>>,
    answered_once: RefCell<rustc_hash::FxHashSet<Vec<u8>>>,
    pub delivered: Cell<u64>,
    pub repeats: Cell<u64>,
    pub latencies_us: RefCell<Option<Vec<u64>>>,
    pub delay: Cell<Duration>,
    /// Answers every delivery with 500.
    pub is_down: Cell<bool>,
    pub progress: Notify,
}

pub struct Receiver {
    pub origin: String,
    pub certificate: String,
    pub tally: Rc<Tally>,
    task: JoinHandle<()>,
}

/// On loopback, with room for thousands that connect at once.
pub fn listen() -> tokio::net::TcpListener {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    socket.listen(8192).unwrap()
}

impl Receiver {
    pub fn start() -> Self {
        let (certificate, tally) = (certificate(), Rc::<Tally>::default());
        let (listener, acceptor) = (listen(), tokio_rustls::TlsAcceptor::from(certificate.server));
        let (origin, shared) = (format!("https://{}", listener.local_addr().unwrap()), tally.clone());
        let task = spawn_local(async move {
            while let Ok((socket, _)) = listener.accept().await {
                spawn_local(serve(acceptor.clone(), socket, shared.clone()));
            }
        });
        Self { origin, certificate: certificate.pem, tally, task }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(acceptor: tokio_rustls::TlsAcceptor, socket: TcpStream, tally: Rc<Tally>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let mut reader = Reader::new(acceptor.accept(socket).await.ok()?);
    loop {
        let (head, body) = reader.message().await?;
        let (head, body) = (&reader.buffer[head], &reader.buffer[body]);
        let value = |name| header(head, name).unwrap_or_default();
        if value("webhook-signature") != signature(1, value("webhook-id"), value("webhook-timestamp"), body).as_bytes()
        {
            eprintln!("a delivery had a bad signature");
            std::process::exit(1);
        }
        let echo;
        let answer = if body.starts_with(br#"{"type":"#) {
            echo = [format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat();
            &echo[..]
        } else if head.starts_with(b"POST /hang-later")
            && tally.answered_once.borrow_mut().insert(value("x-mcp-subscription-id").into())
        {
            OK
        } else if head.starts_with(b"POST /hang") {
            continue;
        } else if tally.is_down.get() || head.starts_with(b"POST /fail") {
            &b"HTTP/1.1 500 Down\r\ncontent-length: 0\r\n\r\n"[..]
        } else if head.starts_with(b"POST /mail") {
            tally.count(0, &[br#""seq":"#, &body[find(body, b"seq=").unwrap() + 4..]].concat());
            OK
        } else if head.starts_with(b"POST /digest") {
            memchr::memmem::find_iter(body, br#""seq":"#).for_each(|at| tally.count(0, &body[at..]));
            OK
        } else {
            tally.count(tally.copies.borrow().get(value("x-mcp-subscription-id")).map_or(0, |copy| *copy), body);
            if !tally.delay.get().is_zero() {
                tokio::time::sleep(tally.delay.get()).await;
            }
            OK
        };
        reader.io.write_all(answer).await.ok()?;
        reader.io.flush().await.ok()?;
    }
}

impl Tally {
    fn count(&self, copy: u64, body: &[u8]) {
        let field = |name: &[u8]| {
            let value = &body[find(body, name).expect("a field of the payload") + name.len()..];
            number(value.strip_prefix(b"\"").unwrap_or(value))
        };
        let (bit, mut seen) = ((field(br#""seq":"#) * self.fan_out.get() + copy) as usize, self.seen.borrow_mut());
        if seen.len() <= bit / 64 {
            seen.resize(bit / 32 + 1, 0);
        }
        let counter = if seen[bit / 64] >> (bit % 64) & 1 == 0 { &self.delivered } else { &self.repeats };
        seen[bit / 64] |= 1 << (bit % 64);
        counter.set(counter.get() + 1);
        if let Some(latencies) = &mut *self.latencies_us.borrow_mut() {
            latencies.push(now_us() - field(br#""sent":"#));
        }
        if self.delivered.get().is_multiple_of(64) {
            self.progress.notify_waiters();
        }
    }

    /// Waits for `count` distinct deliveries in all, and fails if they stop coming first.
    pub async fn wait_for(&self, count: u64) {
        let mut last = (self.delivered.get(), Instant::now());
        while self.delivered.get() < count {
            if self.delivered.get() > last.0 {
                last = (self.delivered.get(), Instant::now());
            }
            assert!(last.1.elapsed() < Duration::from_secs(90), "only {} of {count} deliveries arrived", last.0);
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}
