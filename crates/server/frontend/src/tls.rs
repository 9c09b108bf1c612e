//! Certificates, for those who listen and for a gateway's calls to nodes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_api::protocol::{Certificates, Pem};
use cofferdam_https::provider;
use cofferdam_wire::{Result, Step};
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    pub certificates: PathBuf,
    pub key: PathBuf,
}

pub fn read(path: &Path) -> Result<Pem> {
    let name = path.display().to_string();
    let bytes = std::fs::read(path).step(format_args!("read {name}"))?;
    Ok(Pem { text: cofferdam_policy::decode(&bytes).into(), name })
}

pub fn chain(Pem { name, text }: &Pem) -> Result<Vec<CertificateDer<'static>>> {
    let step = format_args!("read {name}");
    let all = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<std::result::Result<Vec<_>, _>>()
        .step(step)?;
    Some(all).filter(|all| !all.is_empty()).ok_or("it has no certificate in PEM").step(step)
}

fn key(Pem { name, text }: &Pem) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(text.as_bytes()).step(format_args!("read a private key in PEM from {name}"))
}

pub fn authority(pem: &Pem) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for root in chain(pem)? {
        roots.add(root).step(format_args!("trust {}", pem.name))?;
    }
    Ok(roots)
}

fn step(own: &Certificates) -> String {
    format!("use {} with its key {}", own.chain.name, own.key.name)
}

/// A client may show no certificate, or one from the gateways' authority.
pub fn acceptor(own: &Certificates) -> Result<TlsAcceptor> {
    let verifier = match own.gateways.as_ref().map(authority).transpose()? {
        Some(roots) => WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .allow_unauthenticated()
            .build()
            .step(step(own))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .step(step(own))?;
    let config =
        builder.with_client_cert_verifier(verifier).with_single_cert(chain(&own.chain)?, key(&own.key)?);
    Ok(Arc::new(config.step(step(own))?).into())
}

impl Tls {
    /// Reads the files, and parses nothing.
    pub fn read(&self, gateways: Option<&Path>) -> Result<Certificates> {
        Ok(Certificates {
            chain: read(&self.certificates)?,
            key: read(&self.key)?,
            gateways: gateways.map(read).transpose()?,
        })
    }

    pub fn client(&self, servers: Arc<dyn ServerCertVerifier>) -> Result<ClientConfig> {
        let own = self.read(None)?;
        ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .step(step(&own))?
            .dangerous()
            .with_custom_certificate_verifier(servers)
            .with_client_auth_cert(chain(&own.chain)?, key(&own.key)?)
            .step(step(&own))
    }
}
