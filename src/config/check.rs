//! Settings that are well formed but cannot work, alone or together.

use std::net::ToSocketAddrs;
use std::time::Duration;

use humantime::format_duration;
use rookery_actors::model::catalog::Digest;
use url::Url;

use super::Config;
use super::load::Mistakes;

/// Far enough for any use, and near enough for timers and dates.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub fn web_url(text: &str) -> Option<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.fragment().is_none())
}

/// An origin as browsers send it. That of an extension or a desktop application has a scheme of its own.
pub fn origin_of(text: &str) -> Option<String> {
    let url = Url::parse(text).ok()?;
    let is_bare =
        matches!(url.path(), "" | "/") && url.query().or(url.fragment()).is_none() && url.username().is_empty();
    (is_bare && url.has_host()).then(|| format!("{}://{}", url.scheme(), url.authority()))
}

pub fn check(config: &Config, mistakes: &mut Mistakes) {
    let Config { server, storage, leases, callbacks, limits, .. } = config;
    mistakes.require(
        server.listen.to_socket_addrs().is_ok(),
        "server.listen",
        "give an address and a port, such as \"127.0.0.1:8750\"",
    );
    let is_origin = |text: &String| web_url(text).is_some_and(|url| url.path() == "/" && url.query().is_none());
    mistakes.require(
        server.public_url.iter().all(is_origin),
        "server.public_url",
        "give a scheme and a host without a path, such as \"https://events.example.com\"",
    );
    mistakes.require(
        server.allowed_origins.iter().all(|text| origin_of(text).is_some()),
        "server.allowed_origins",
        "give origins without a path, such as \"https://app.example.com\"",
    );
    match (&server.tls_cert, &server.tls_key) {
        (Some(cert), Some(key)) => crate::tls::listener(cert, key)
            .map(drop)
            .unwrap_or_else(|error| mistakes.add("server.tls_cert", format!("{error:#}"))),
        (Some(_), None) => mistakes.add("server.tls_cert", "set server.tls_key too"),
        (None, Some(_)) => mistakes.add("server.tls_key", "set server.tls_cert too"),
        (None, None) => {}
    }
    if let Some(Err(error)) = callbacks.ca_file.as_deref().map(crate::tls::certificates) {
        mistakes.add("callbacks.ca_file", format!("{error:#}"));
    }

    if let Some(Err(error)) = storage.postgres.as_deref().map(super::DatabaseUrl::parse) {
        mistakes.add("storage.postgres", format!("{error:#}"));
    }

    let durations = [
        ("storage.retention", storage.retention),
        ("leases.min", leases.min),
        ("leases.max", leases.max),
        ("callbacks.verify_timeout", callbacks.verify_timeout),
        ("callbacks.timeout", callbacks.timeout),
        ("callbacks.pace", callbacks.pace),
        ("limits.body_timeout", limits.body_timeout),
        ("limits.idle_timeout", limits.idle_timeout),
    ];
    for (path, duration) in durations {
        mistakes.require(
            (Duration::from_millis(1)..=LONGEST).contains(&duration),
            path,
            "give a duration from \"1ms\" to ten years",
        );
    }
    let message = format!("{} is above leases.max ({})", format_duration(leases.min), format_duration(leases.max));
    mistakes.require(leases.min <= leases.max, "leases.min", &message);
    let span = callbacks.retries().span();
    let message = format!(
        "{} is shorter than callbacks.retry_delays added up ({}), so events would vanish between retries",
        format_duration(storage.retention),
        format_duration(span)
    );
    mistakes.require(storage.retention >= span, "storage.retention", &message);
    for kind in config.catalog.types() {
        let Some(Digest { longest, .. }) = &kind.definition.digest else { continue };
        let message = format!(
            "{} is not longer than the digest {} may gather, so its events would vanish first",
            format_duration(storage.retention),
            kind.name
        );
        mistakes.require(storage.retention > *longest, "storage.retention", &message);
    }
    mistakes.require(callbacks.retry_delays.len() <= 200, "callbacks.retry_delays", "give at most 200 delays");
    let message =
        "plain HTTP goes only into callbacks.allow_networks, which is empty; list a range such as \"127.0.0.0/8\"";
    mistakes.require(!callbacks.allow_http || !callbacks.allow_networks.is_empty(), "callbacks.allow_http", message);

    let counts = [
        ("limits.verifications_per_minute", limits.verifications_per_minute as usize),
        ("limits.ingest_bytes", limits.ingest_bytes),
        ("limits.ingest_events", limits.ingest_events),
        ("limits.connections", limits.connections.unwrap_or(1)),
        ("limits.callback_connections", limits.callback_connections.unwrap_or(1)),
    ];
    for (path, count) in counts {
        mistakes.require(count > 0, path, "give a number above 0");
    }
    mistakes.require(
        limits.ingest_bytes <= 1 << 30,
        "limits.ingest_bytes",
        "give at most 1073741824 (1 GiB), since a request is held in memory",
    );
}
