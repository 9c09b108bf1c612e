//! Both ends of TLS, for the hosts whose requests must be read.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(crate) use cofferdam_https::provider;
use cofferdam_policy::Host;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

pub(crate) const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";
const DAY: Duration = Duration::from_hours(24);

/// One sandbox's certificate authority. The supervisor keeps it, so every proxy of that sandbox has the same.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    name: String,
    key: Vec<u8>,
    /// In DER. Only this enters the sandbox.
    pub certificate: Vec<u8>,
}

/// It starts a day early, for a guest whose clock is behind.
fn parameters(name: &str, names: Vec<String>, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let (mut parameters, now) = (CertificateParams::new(names)?, SystemTime::now());
    (parameters.not_before, parameters.not_after) = ((now - DAY).into(), (now + days * DAY).into());
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    Ok(parameters)
}

fn authority_parameters(name: &str) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = parameters(name, Vec::new(), 3650)?;
    (parameters.is_ca, parameters.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    Ok(parameters)
}

impl Authority {
    pub fn generate(sandbox: &str) -> io::Result<Self> {
        let (name, key) =
            (format!("Cofferdam sandbox {sandbox}"), KeyPair::generate().map_err(io::Error::other)?);
        let certificate = authority_parameters(&name)
            .and_then(|parameters| parameters.self_signed(&key))
            .map_err(io::Error::other)?;
        Ok(Self { name, key: key.serialize_der(), certificate: certificate.der().to_vec() })
    }
}

pub(crate) struct Tls {
    issuer: Issuer<'static, KeyPair>,
    /// Without HTTP/2, and with it.
    connectors: [TlsConnector; 2],
}

/// Whether a client has ended the handshake with an alert. One that merely hangs up may just have had enough.
pub(crate) fn is_rejection(error: &io::Error) -> bool {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::AlertReceived(alert)) => {
            !matches!(alert, rustls::AlertDescription::CloseNotify | rustls::AlertDescription::UserCanceled)
        }
        // OpenSSL sends that alert in the clear, where it should be encrypted.
        other => other.is_some(),
    }
}

fn name_of(host: &Host) -> String {
    host.to_string().trim_matches(['[', ']']).into()
}

impl Tls {
    pub fn new(authority: &Authority, roots: Vec<Vec<u8>>) -> io::Result<Self> {
        let key = KeyPair::try_from(authority.key.as_slice()).map_err(io::Error::other)?;
        let issuer = Issuer::new(authority_parameters(&authority.name).map_err(io::Error::other)?, key);
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.into_iter().map(Into::into));
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let client = builder.map_err(io::Error::other)?.with_root_certificates(store).with_no_client_auth();
        let connectors = [vec![HTTP1.into()], vec![HTTP2.into(), HTTP1.into()]].map(|protocols| {
            let mut client = client.clone();
            client.alpn_protocols = protocols;
            Arc::new(client).into()
        });
        Ok(Self { issuer, connectors })
    }

    fn server(&self, host: &Host) -> Result<ServerConfig, Box<dyn std::error::Error + Send + Sync>> {
        let (key, mut parameters) =
            (KeyPair::generate()?, parameters("Cofferdam's proxy", vec![name_of(host)], 30)?);
        parameters.use_authority_key_identifier_extension = true;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.der().clone()];
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut server = builder
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        (server.alpn_protocols, server.send_tls13_tickets) = (vec![HTTP2.into(), HTTP1.into()], 0);
        Ok(server)
    }

    /// Answers a client as `host`.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        client: S,
    ) -> io::Result<server::TlsStream<S>> {
        TlsAcceptor::from(Arc::new(self.server(host).map_err(io::Error::other)?)).accept(client).await
    }

    /// Fails unless the server proves that it is `host`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        server: S,
        offers_http2: bool,
    ) -> io::Result<client::TlsStream<S>> {
        let name = ServerName::try_from(name_of(host)).map_err(io::Error::other)?;
        self.connectors[usize::from(offers_http2)].connect(name, server).await.map_err(|cause| {
            match cause.to_string() {
                text if text.contains("UnknownIssuer") => io::Error::other(format!(
                    "{text}; if you trust its authority, pass that with --upstream-ca"
                )),
                _ => cause,
            }
        })
    }
}
