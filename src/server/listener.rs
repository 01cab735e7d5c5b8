//! The listening socket, and the limits on its connections.

use std::any::Any;
use std::net::{TcpListener, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::dev::{Server, Service};
use actix_web::http::Method;
use actix_web::middleware::NormalizePath;
use actix_web::{HttpServer, ResponseError};
use anyhow::{Context, Result};
use futures_util::future::{Either, ready};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpUserTimeout;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::routes::Interfaces;
use crate::web::problem::Problem;
use crate::web::stall::Socket;

/// Connections over the limit that are taken only to be told so.
pub const REFUSED_CONNECTIONS: usize = 128;
/// The system drops a connection whose client takes none of an answer for this long.
const UNREAD_MS: u32 = 120_000;
const STOP_SECONDS: u64 = 5;

/// Marks a connection that came when all places were taken.
struct OverLimit;

pub fn bind(listen: &str) -> Result<TcpListener> {
    let address = listen.to_socket_addrs()?.next().context("the name has no address")?;
    let socket = if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit it.
    setsockopt(&socket, TcpUserTimeout, &UNREAD_MS)?;
    socket.bind(address)?;
    Ok(socket.listen(4096)?.into_std()?)
}

fn socket_of(connection: &dyn Any) -> Option<Socket> {
    let under_tls = || Some(connection.downcast_ref::<TlsStream<TcpStream>>()?.get_ref().0);
    connection.downcast_ref::<TcpStream>().or_else(under_tls).map(|stream| Socket(stream.as_raw_fd()))
}

pub fn serve(interfaces: Interfaces, listener: TcpListener, connections: usize) -> Result<Server> {
    let workers = std::thread::available_parallelism().map_or(1, usize::from);
    let places = Arc::new(Semaphore::new(connections.min(Semaphore::MAX_PERMITS)));
    let app = interfaces.app.clone();
    let routes = move || {
        actix_web::App::new()
            .wrap_fn(move |request, service| match request.conn_data::<OverLimit>() {
                None => Either::Left(service.call(request)),
                Some(_) => {
                    let mut response = Problem::unavailable(format!(
                        "The router has {connections} connections open, which is limits.connections."
                    ))
                    .error_response();
                    response.head_mut().set_connection_type(actix_web::http::ConnectionType::Close);
                    Either::Right(ready(Ok(request.into_response(response))))
                }
            })
            .wrap_fn(|mut request, service| {
                // Monitors ask with HEAD. The connection remembers that, and leaves the body out.
                if request.method() == Method::HEAD {
                    request.head_mut().method = Method::GET;
                }
                service.call(request)
            })
            .wrap(NormalizePath::trim())
            .configure(|routes| interfaces.configure(routes))
    };
    let server = HttpServer::new(routes)
        .workers(workers)
        .on_connect(move |connection, data| {
            socket_of(connection).map(|socket| data.insert(socket));
            match places.clone().try_acquire_owned() {
                Ok(place) => drop(data.insert(place)),
                Err(_) => drop(data.insert(OverLimit)),
            }
        })
        .max_connections((connections + REFUSED_CONNECTIONS).div_ceil(workers))
        .keep_alive(app.config.limits.idle_timeout)
        .client_request_timeout(app.config.limits.body_timeout)
        .tcp_nodelay(true)
        // Otherwise a stream would not notice that its client has closed the connection.
        .h1_allow_half_closed(false)
        .auto_h2c(false)
        .h2_max_concurrent_streams(256)
        .shutdown_timeout(STOP_SECONDS)
        .disable_signals();
    let settings = &app.config.server;
    Ok(match settings.tls_cert.as_ref().zip(settings.tls_key.as_ref()) {
        Some((cert, key)) => server.listen_rustls_0_23(listener, crate::tls::listener(cert, key)?)?,
        None => server.listen(listener)?,
    }
    .run())
}
