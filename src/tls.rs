//! Certificates and keys from PEM files.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rookery_actors::callback::tls_config;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.with_context(|| format!("cannot read certificates from {}", file.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(certificates)
}

pub fn listener(cert: &Path, key: &Path) -> Result<rustls::ServerConfig> {
    let private = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a private key from {}", key.display()))?;
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(cert)?, private);
    config.with_context(|| format!("{} is not the key of {}", key.display(), cert.display()))
}

/// Trusts the system's roots and the certificates in `files`.
pub fn client<'a>(files: impl IntoIterator<Item = &'a Path>) -> Result<rustls::ClientConfig> {
    let roots = files.into_iter().map(certificates).collect::<Result<Vec<_>>>()?;
    tls_config(roots.concat()).context("a certificate to trust is not usable")
}
