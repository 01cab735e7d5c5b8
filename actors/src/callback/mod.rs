//! Requests to addresses that clients gave: deliveries, challenges and small downloads.

mod address;
mod dial;
mod interim;
mod names;
mod pool;
mod post;
mod ramp;
mod sockets;
mod turns;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use awc::http::header::{self, HeaderMap};
use awc::http::{Method, StatusCode};
use futures_util::StreamExt;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub use self::address::{AddressGuard, is_public};
pub use self::dial::{Dialer, HttpClient, tls_config};
pub(crate) use self::post::{Head, Post};
pub(crate) use self::sockets::{Socket, Sockets, Standing};
pub(crate) use self::turns::attempt_in_turn;
use crate::model::failure::{self, Failure};
use crate::model::secret::SigningSecret;
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;
use crate::model::url::CallbackUrl;

/// How much of an answer is read. A longer one costs its connection.
const ANSWER_BYTES: usize = 8 * 1024;
/// How long a delivery waits for a body that it reads only to keep the connection.
const DRAIN_FOR: Duration = Duration::from_secs(1);
/// Challenges and downloads under way at once.
const ERRANDS: usize = 256;

pub struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// The whole body, or why it was not read to its end.
    pub body: Result<Vec<u8>, Failure>,
}

pub struct Callbacks {
    pub dialer: Dialer,
    pub(crate) sockets: Arc<Sockets>,
    errands: Semaphore,
    idle_per_thread: usize,
}

impl Callbacks {
    /// At most `sockets` deliveries are in flight, and about as many connections idle on `threads` threads.
    pub fn new(dialer: Dialer, sockets: usize, threads: usize) -> Self {
        Self {
            dialer,
            sockets: Sockets::new(sockets, threads),
            errands: Semaphore::new(ERRANDS),
            idle_per_thread: (sockets / threads).max(1),
        }
    }

    pub(crate) async fn deliver(
        &self,
        url: &CallbackUrl,
        post: &Post,
        deadline: std::time::Instant,
    ) -> Result<Answer, Failure> {
        self.exchange(url, Some(post), deadline.into(), DRAIN_FOR, ANSWER_BYTES).await
    }

    /// Asks the callback to prove that it wants deliveries.
    pub(crate) async fn challenge(
        &self,
        url: &CallbackUrl,
        id: SubscriptionId,
        secret: &SigningSecret,
        timeout: Duration,
    ) -> Result<(), Failure> {
        let (challenge, message) = (hex::encode(rand::random::<[u8; 24]>()), hex::encode(rand::random::<[u8; 12]>()));
        let body = format!(r#"{{"type":"verification","challenge":"{challenge}"}}"#);
        let head =
            Head { subscription: id, id: format!("msg_verification_{message}"), secrets: [secret], now: Moment::now() };
        let post = head.with_text(body);
        let answer = self.errand(url, Some(&post), timeout, ANSWER_BYTES).await?;
        let echo: serde_json::Value = serde_json::from_slice(&answer).map_err(|_| Failure::WrongBody)?;
        let is_same = echo["challenge"].as_str().is_some_and(|echo| echo.as_bytes().ct_eq(challenge.as_bytes()).into());
        if is_same { Ok(()) } else { Err(Failure::WrongBody) }
    }

    /// Downloads a document of at most `bytes`.
    pub async fn fetch(&self, url: &CallbackUrl, timeout: Duration, bytes: usize) -> Result<Vec<u8>, Failure> {
        self.errand(url, None, timeout, bytes).await
    }

    async fn errand(
        &self,
        url: &CallbackUrl,
        post: Option<&Post>,
        timeout: Duration,
        bytes: usize,
    ) -> Result<Vec<u8>, Failure> {
        let deadline = Instant::now() + timeout;
        let _permit = timeout_at(deadline, self.errands.acquire()).await.map_err(|_| Failure::Timeout)?;
        let answer = self.exchange(url, post, deadline, timeout, bytes).await?;
        if answer.status.is_success() { answer.body } else { Err(Failure::Status(answer.status.as_u16())) }
    }

    async fn exchange(
        &self,
        url: &CallbackUrl,
        post: Option<&Post>,
        deadline: Instant,
        drain_for: Duration,
        bytes: usize,
    ) -> Result<Answer, Failure> {
        let client = pool::take(url.origin()).unwrap_or_else(|| self.dialer.client(url));
        let mut may_repeat = true;
        let mut response = loop {
            let sent = timeout_at(deadline, send(&client, url, post)).await.map_err(|_| Failure::Timeout)?;
            match (sent, client.take_dialed()) {
                (Ok(response), _) => break response,
                // The other side had closed a kept connection. That is gone now, so the next round dials.
                (Err(_), None) if may_repeat => may_repeat = false,
                (Err(_), dialed) => return Err(dialed.and_then(Result::err).unwrap_or(Failure::Broken)),
            }
        };
        let read = async {
            let mut body = Vec::new();
            while let Some(chunk) = response.next().await {
                body.extend_from_slice(&chunk.map_err(|_| Failure::WrongBody)?);
                if body.len() > bytes {
                    return Err(Failure::WrongBody);
                }
            }
            Ok(body)
        };
        let body = {
            let mut read = std::pin::pin!(read);
            // Mostly the body has come with the head, and needs no timer.
            match futures_util::poll!(&mut read) {
                Poll::Ready(body) => body,
                Poll::Pending => {
                    timeout_at(deadline.min(Instant::now() + drain_for), read).await.unwrap_or(Err(Failure::Timeout))
                }
            }
        };
        if body.is_ok() {
            pool::give_back(url.origin(), client, self.idle_per_thread);
        }
        Ok(Answer { status: response.status(), retry_after: retry_after(response.status(), response.headers()), body })
    }
}

fn send(client: &HttpClient, url: &CallbackUrl, post: Option<&Post>) -> awc::SendClientRequest {
    match post {
        Some(post) => post.send(client.request(Method::POST, url.target())),
        None => client.request(Method::GET, url.target()).send(),
    }
}

fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let header = matches!(status.as_u16(), 429 | 503).then(|| headers.get(header::RETRY_AFTER))??;
    failure::retry_after(header.to_str().ok()?, Moment::now())
}
