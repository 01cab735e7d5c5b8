//! Requests to addresses that clients gave: deliveries, challenges and small downloads.

mod address;
mod admission;
mod dial;
mod interim;
mod names;
mod pool;
mod post;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use awc::http::header::{self, HeaderMap};
use awc::http::{Method, StatusCode};
use futures_util::StreamExt;
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

pub use self::address::{AddressGuard, is_public};
pub(crate) use self::admission::{Admission, Class, Permit};
pub use self::dial::{Dialer, HttpClient, Stream, tls_config};
pub(crate) use self::post::{Head, Post};
use crate::model::failure::{self, CallbackError, Failure};
use crate::model::secret::SigningSecret;
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;
use crate::model::url::CallbackUrl;

/// How much of an answer is read. A longer one costs its connection.
const ANSWER_BYTES: usize = 8 * 1024;
/// How long a delivery waits for a body that it reads only to keep the connection.
const DRAIN_FOR: Duration = Duration::from_secs(1);
/// Challenges and downloads under way at once.
const OTHER_REQUESTS: usize = 256;
/// The large events that attempts keep in memory while they send them.
const BODY_BUDGET: usize = 24 * 1024 * 1024;

pub struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// The whole body, or why it was not read to its end.
    pub body: Result<Vec<u8>, Failure>,
}

pub struct Callbacks {
    pub dialer: Dialer,
    pub(crate) admission: Arc<Admission>,
    bodies: Arc<Semaphore>,
    other_requests: Semaphore,
    idle_per_thread: usize,
}

impl Callbacks {
    /// At most `sockets` deliveries are in flight, and about as many connections idle on `threads` threads.
    pub fn new(dialer: Dialer, sockets: usize, threads: usize) -> Self {
        Self {
            dialer,
            admission: Admission::new(sockets, threads),
            bodies: Semaphore::new(BODY_BUDGET).into(),
            other_requests: Semaphore::new(OTHER_REQUESTS),
            idle_per_thread: (sockets / threads).max(1),
        }
    }

    /// Room to keep an event of `bytes` in memory, if there is some now. A callback that may be hanging gets none.
    pub(crate) fn room(&self, class: Class, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let bodies = (class != Class::Silent).then(|| self.bodies.clone())?;
        bodies.try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }

    pub(crate) async fn deliver(
        &self,
        url: &CallbackUrl,
        post: &Post,
        deadline: std::time::Instant,
    ) -> Result<Answer, CallbackError> {
        self.exchange(url, Some(post), deadline.into(), DRAIN_FOR, ANSWER_BYTES).await
    }

    /// Asks the callback to prove that it wants deliveries.
    pub(crate) async fn challenge(
        &self,
        url: &CallbackUrl,
        id: SubscriptionId,
        secret: &SigningSecret,
        timeout: Duration,
    ) -> Result<(), CallbackError> {
        let (challenge, message) = (hex::encode(rand::random::<[u8; 24]>()), hex::encode(rand::random::<[u8; 12]>()));
        let body = format!(r#"{{"type":"verification","challenge":"{challenge}"}}"#);
        let head =
            Head { subscription: id, id: format!("msg_verification_{message}"), secrets: [secret], now: Moment::now() };
        let post = head.with_text(body);
        let answer = self.request(url, Some(&post), timeout, ANSWER_BYTES).await?;
        let echo: serde_json::Value =
            serde_json::from_slice(&answer).map_err(|cause| Failure::WrongBody.because(cause))?;
        let is_same = echo["challenge"].as_str().is_some_and(|echo| echo.as_bytes().ct_eq(challenge.as_bytes()).into());
        if is_same { Ok(()) } else { Err(Failure::WrongBody.into()) }
    }

    /// Downloads a document of at most `bytes`.
    pub async fn fetch(&self, url: &CallbackUrl, timeout: Duration, bytes: usize) -> Result<Vec<u8>, CallbackError> {
        self.request(url, None, timeout, bytes).await
    }

    async fn request(
        &self,
        url: &CallbackUrl,
        post: Option<&Post>,
        timeout: Duration,
        bytes: usize,
    ) -> Result<Vec<u8>, CallbackError> {
        let deadline = Instant::now() + timeout;
        let _permit = timeout_at(deadline, self.other_requests.acquire()).await.map_err(|_| Failure::Timeout)?;
        let answer = self.exchange(url, post, deadline, timeout, bytes).await?;
        if answer.status.is_success() { Ok(answer.body?) } else { Err(Failure::Status(answer.status.as_u16()).into()) }
    }

    /// An idle connection, or else a client that is about to dial, with its permit.
    async fn connection(&self, url: &CallbackUrl, deadline: Instant) -> Result<(HttpClient, Option<Permit>), Failure> {
        if let Some(idle) = pool::take(url.origin()) {
            return Ok((idle, None));
        }
        let mut permit = self.admission.request(Class::Dial);
        timeout_at(deadline, &mut permit).await.map_err(|_| Failure::Timeout)?;
        // One may have come free during the wait.
        Ok(pool::take(url.origin()).map_or_else(|| (self.dialer.client(url), Some(permit)), |idle| (idle, None)))
    }

    async fn exchange(
        &self,
        url: &CallbackUrl,
        post: Option<&Post>,
        deadline: Instant,
        drain_for: Duration,
        bytes: usize,
    ) -> Result<Answer, CallbackError> {
        let (client, _dialing) = self.connection(url, deadline).await?;
        let sent = client.exchange(true, |client| send(client, url, post));
        let mut response = timeout_at(deadline, sent).await.map_err(|_| Failure::Timeout)??;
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
