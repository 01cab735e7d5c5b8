//! Opens connections for awc: resolves, applies the address guard to the very address used, and starts TLS.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_tls::connect::{ConnectError, ConnectInfo, Connection};
use awc::error::SendRequestError;
use awc::http::{Method, Uri, header};
use futures_util::future::select_ok;
use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use url::{Host, Url};

use super::AddressGuard;
use super::interim::FinalAnswers;
use crate::model::failure::{CallbackError, Failure};
use crate::model::url::CallbackUrl;

/// The head start that each address gets over the next (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
/// Bounds connecting even for a caller that would wait for an answer for ever.
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// Callers set their own deadline, which also covers the body. awc's must only be longer.
const NO_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub type Stream = Either<TcpStream, Box<tokio_rustls::client::TlsStream<TcpStream>>>;

#[derive(Clone)]
pub struct Dialer {
    guard: Arc<AddressGuard>,
    tls: TlsConnector,
}

/// TLS settings that trust the system's roots and `extra_roots`.
pub fn tls_config(extra_roots: Vec<CertificateDer<'static>>) -> Result<rustls::ClientConfig, rustls::Error> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    extra_roots.into_iter().try_for_each(|root| roots.add(root))?;
    let builder = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}

impl Dialer {
    pub fn new(guard: AddressGuard, mut tls: rustls::ClientConfig) -> Self {
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        Self { guard: guard.into(), tls: Arc::new(tls).into() }
    }

    /// This dialer without the guard, for addresses that the operator chose.
    pub fn unguarded(&self) -> Self {
        Self { guard: AddressGuard::open().into(), tls: self.tls.clone() }
    }

    pub fn allows_http(&self) -> bool {
        self.guard.allow_http
    }

    /// A client for the origin of `url`. It follows no redirect, reads no proxy setting and decompresses nothing.
    pub fn client(&self, url: &CallbackUrl) -> HttpClient {
        self.client_keeping(url, NO_TIMEOUT)
    }

    /// The same, but it does not use a connection that has been idle for longer than `keep_alive`.
    pub fn client_keeping(&self, url: &CallbackUrl, keep_alive: Duration) -> HttpClient {
        let dials = Rc::new(Cell::new(0));
        let (dialer, origin, counter) = (self.clone(), Rc::<str>::from(url.origin()), dials.clone());
        let connect = actix_service::fn_service(move |info: ConnectInfo<Uri>| {
            let (dialer, origin) = (dialer.clone(), origin.clone());
            counter.set(counter.get() + 1);
            Box::pin(async move {
                let stream = tokio::time::timeout(DIAL_TIMEOUT, dialer.dial(&origin))
                    .await
                    .unwrap_or(Err(Failure::Timeout.into()));
                let stream = stream.map_err(|error| ConnectError::Io(io::Error::other(error)))?;
                Ok(Connection::new(info.request().clone(), FinalAnswers::new(stream)))
            })
        });
        let connector = awc::Connector::new()
            .connector(connect)
            .limit(1 << 20)
            .timeout(NO_TIMEOUT)
            .conn_keep_alive(keep_alive)
            .conn_lifetime(Duration::from_secs(600));
        let client = awc::Client::builder()
            .connector(connector)
            .disable_redirects()
            .disable_timeout()
            .no_default_headers()
            .finish();
        let host = url.origin().rsplit('/').next().and_then(|host| header::HeaderValue::from_str(host).ok());
        HttpClient { client, host: host.unwrap_or(header::HeaderValue::from_static("")), dials }
    }

    /// A connection to `host:port` for a protocol other than HTTP.
    pub async fn stream(&self, address: &str, is_tls: bool) -> Result<Stream, CallbackError> {
        let mut tls = rustls::ClientConfig::clone(self.tls.config());
        tls.alpn_protocols.clear();
        let scheme = if is_tls { "https" } else { "http" };
        Self { guard: self.guard.clone(), tls: Arc::new(tls).into() }.dial(&format!("{scheme}://{address}")).await
    }

    async fn dial(&self, origin: &str) -> Result<Stream, CallbackError> {
        let url = Url::parse(origin).map_err(|cause| Failure::Unresolved.because(cause))?;
        let (is_tls, port) = (url.scheme() == "https", url.port_or_known_default().ok_or(Failure::Unresolved)?);
        let host = match url.host().ok_or(Failure::Unresolved)? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        let resolved = super::names::resolve(&host, port).await.map_err(|cause| Failure::Unresolved.because(cause))?;
        let allowed: Vec<SocketAddr> =
            resolved.into_iter().filter(|address| self.guard.allows(address.ip(), is_tls)).take(8).collect();
        if allowed.is_empty() {
            return Err(Failure::Forbidden.into());
        }
        let tries = allowed.into_iter().zip(0..).map(|(address, turn)| {
            Box::pin(async move {
                if turn > 0 {
                    tokio::time::sleep(STAGGER * turn).await;
                }
                TcpStream::connect(address).await
            })
        });
        let (tcp, _) = select_ok(tries).await.map_err(|cause| Failure::Refused.because(cause))?;
        tcp.set_nodelay(true).map_err(|cause| Failure::Refused.because(cause))?;
        if !is_tls {
            return Ok(Either::Left(tcp));
        }
        let name = ServerName::try_from(host).map_err(|cause| Failure::Tls.because(cause))?;
        Ok(Either::Right(Box::new(
            self.tls.connect(name, tcp).await.map_err(|cause| tls_failure(&cause).because(cause))?,
        )))
    }
}

fn tls_failure(error: &io::Error) -> Failure {
    use CertificateError::*;
    let Some(rustls::Error::InvalidCertificate(fault)) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
        return Failure::Tls;
    };
    match fault {
        // The latter is from a trusted certificate that has only its name in common with the issuer.
        UnknownIssuer | BadSignature => Failure::UnknownIssuer,
        NotValidForName | NotValidForNameContext { .. } => Failure::OtherName,
        Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => Failure::OutOfDate,
        // rustls has no variant for this one of its verifier's errors.
        Other(other) if other.to_string() == "CaUsedAsEndEntity" => Failure::CaCertificate,
        _ => Failure::Tls,
    }
}

/// An awc client that is bound to one origin, and so to one thread. Dropping it closes its connections.
pub struct HttpClient {
    client: awc::Client,
    host: header::HeaderValue,
    /// How many connections it has begun.
    dials: Rc<Cell<u64>>,
}

impl HttpClient {
    pub fn request(&self, method: Method, target: &str) -> awc::ClientRequest {
        // The dialer has the real origin and does the TLS, so awc is told of a plain one.
        let request = self.client.request(method, ["http://_", target].concat());
        let agent = header::HeaderValue::from_static(concat!("Rookery/", env!("CARGO_PKG_VERSION")));
        request
            .no_decompress()
            .insert_header((header::HOST, self.host.clone()))
            .insert_header((header::USER_AGENT, agent))
            // Without this, a server is free to compress.
            .insert_header((header::ACCEPT_ENCODING, header::HeaderValue::from_static("identity")))
    }

    /// Waits for the answer to what `send` sends. If that broke a kept connection, the other side had probably closed
    /// it before, but may also have acted on the request. It is then sent once more only if `may_repeat`.
    pub async fn exchange(
        &self,
        mut may_repeat: bool,
        send: impl Fn(&Self) -> awc::SendClientRequest,
    ) -> Result<awc::ClientResponse, CallbackError> {
        loop {
            let dials = self.dials.get();
            match send(self).await {
                Ok(response) => return Ok(response),
                Err(SendRequestError::Connect(awc::error::ConnectError::Io(error))) => {
                    return Err(error.downcast().unwrap_or_else(|error| Failure::Refused.because(error)));
                }
                Err(_) if may_repeat && self.dials.get() == dials => may_repeat = false,
                // awc's errors cannot leave their thread.
                Err(error) => return Err(Failure::Broken.because(error.to_string())),
            }
        }
    }
}
