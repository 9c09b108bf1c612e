//! Certificates, for those who listen and for a gateway's calls to nodes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_https::provider;
use cofferdam_runtime::{Result, Step};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    pub certificates: PathBuf,
    pub key: PathBuf,
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let step = format!("read {}", path.display());
    let all: Vec<_> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect).step(&step)?;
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
        PrivateKeyDer::from_pem_file(&self.key).step(format_args!("read {}", self.key.display()))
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
