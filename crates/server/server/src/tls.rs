//! Certificates, for those who listen and for a gateway's calls to nodes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_https::provider;
use cofferdam_wire::{Result, Step};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    pub certificates: PathBuf,
    pub key: PathBuf,
}

fn read_text(path: &Path) -> std::io::Result<String> {
    Ok(cofferdam_policy::decode(&std::fs::read(path)?).into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let step = format!("read {}", path.display());
    let text = read_text(path).step(&step)?;
    let all = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<std::result::Result<Vec<_>, _>>()
        .step(&step)?;
    Some(all).filter(|all| !all.is_empty()).ok_or("it has no certificate in PEM").step(&step)
}

fn authority(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let added = certificates(path)?.into_iter().try_for_each(|root| roots.add(root));
    added.step(format_args!("trust {}", path.display())).map(|()| roots)
}

impl Tls {
    fn step(&self) -> String {
        format!("use {} with its key {}", self.certificates.display(), self.key.display())
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>> {
        let step = format!("read {}", self.key.display());
        PrivateKeyDer::from_pem_slice(read_text(&self.key).step(&step)?.as_bytes()).step(step)
    }

    /// A client may show no certificate, or one from the authority in `clients`.
    pub(crate) fn acceptor(&self, clients: Option<&Path>) -> Result<TlsAcceptor> {
        let verifier = match clients.map(authority).transpose()? {
            Some(roots) => WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
                .allow_unauthenticated()
                .build()
                .step(self.step())?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .step(self.step())?;
        let config = builder
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&self.certificates)?, self.key()?);
        Ok(Arc::new(config.step(self.step())?).into())
    }

    /// It trusts only the authority in `servers`.
    pub(crate) fn client(&self, servers: &Path) -> Result<ClientConfig> {
        ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .step(self.step())?
            .with_root_certificates(authority(servers)?)
            .with_client_auth_cert(certificates(&self.certificates)?, self.key()?)
            .step(self.step())
    }
}
