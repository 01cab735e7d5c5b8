//! The URL of `storage.postgres`.

use std::path::Path;

use anyhow::{Result, bail};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

/// Where the database is, and how its certificate is checked.
pub struct DatabaseUrl {
    pub config: Config,
    pub tls: rustls::ClientConfig,
}

impl DatabaseUrl {
    /// No error repeats the URL, which may hold a password.
    pub fn parse(url: &str) -> Result<Self> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if !base.starts_with("postgres://") && !base.starts_with("postgresql://") {
            bail!("give a URL such as \"postgres://user:password@host/database\"");
        }
        let (mut others, mut mode, mut roots) = (Vec::new(), None, None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", "system")) => {}
                Some(("sslrootcert", file)) => roots = Some(percent_encoding::percent_decode_str(file).decode_utf8()?),
                _ => others.push(pair),
            }
        }
        let mut config: Config = format!("{base}?{}", others.join("&")).trim_end_matches('?').parse()?;
        let is_local = |host: &Host| match host {
            Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()),
            Host::Unix(_) => true,
        };
        let mode = match mode {
            Some("disable") => SslMode::Disable,
            None if roots.is_none() && config.get_hosts().iter().all(is_local) => SslMode::Disable,
            None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(other) => bail!("sslmode is {other:?}; give \"verify-full\" or \"disable\""),
        };
        config.ssl_mode(mode);
        let mut tls = crate::tls::client(roots.as_deref().map(Path::new))?;
        tls.alpn_protocols = vec![b"postgresql".into()];
        Ok(Self { config, tls })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_required_beyond_this_machine_unless_the_url_says_otherwise() {
        for (url, expected) in [
            ("postgres://u:p@db.example.com/d", SslMode::Require),
            ("postgres://u@localhost,db.example.com/d?target_session_attrs=read-write", SslMode::Require),
            ("postgres://u@db.example.com/d?sslmode=disable", SslMode::Disable),
            ("postgresql://u@127.0.0.1:5433/d", SslMode::Disable),
            ("postgresql://u@127.0.0.1/d?sslmode=verify-full&sslrootcert=system", SslMode::Require),
        ] {
            assert_eq!(DatabaseUrl::parse(url).unwrap().config.get_ssl_mode(), expected, "{url}");
        }
        for url in ["mysql://u:hunter2@h/d", "postgres://u:hunter2@h/d?sslmode=prefer", "postgres://u:hunter2@h:x/d"] {
            assert!(!format!("{:#}", DatabaseUrl::parse(url).err().unwrap()).contains("hunter2"));
        }
    }
}
