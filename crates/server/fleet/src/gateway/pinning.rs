//! How a gateway knows that it has reached the node that it meant.
//!
//! A node makes its own certificate, and puts the fingerprint in its Lease, which no other node can write. The gateway
//! dials a made-up name that has both the node's address and that fingerprint. So no connection is ever reused for
//! another node, whatever address a Node claims.

use std::future::{Ready, ready};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};

use cofferdam_frontend::tls;
use cofferdam_wire::{Result, Step};
use hyper_util::client::legacy::connect::dns::Name;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};

use crate::protocol::{NODE_NAME, fingerprint};

/// In the fingerprint's place, for a node whose certificate is from the nodes' authority.
const ISSUED: &str = "issued";

/// `None` if the fingerprint is not one.
pub(super) fn name_for(address: IpAddr, certificate: Option<&str>) -> Option<String> {
    let address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let is_fingerprint =
        |text: &str| (1..64).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    let label = certificate.map_or(Some(ISSUED), |text| is_fingerprint(text).then_some(text))?;
    Some(format!("{:032x}.{label}.{NODE_NAME}", address.to_bits()))
}

/// Reads the address back out of such a name.
#[derive(Clone)]
pub(super) struct Resolver;

impl tower_service::Service<Name> for Resolver {
    type Response = std::iter::Once<SocketAddr>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let bits = u128::from_str_radix(name.as_str().split('.').next().unwrap_or_default(), 16);
        let address = |bits| std::iter::once(SocketAddr::new(Ipv6Addr::from_bits(bits).to_canonical(), 0));
        ready(bits.map(address).map_err(io::Error::other))
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    authority: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(authority: Option<&Path>) -> Result<Arc<Self>> {
        let provider = cofferdam_https::provider();
        let trust = |path| {
            let roots = tls::authority(&tls::read(path)?)?;
            WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider))
                .build()
                .step("use --node-ca")
        };
        Ok(Arc::new(Self {
            authority: authority.map(trust).transpose()?,
            algorithms: provider.signature_verification_algorithms,
        }))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> std::result::Result<ServerCertVerified, rustls::Error> {
        match (name.to_str().split('.').nth(1), &self.authority, ServerName::try_from(NODE_NAME)) {
            (Some(ISSUED), Some(authority), Ok(name)) => {
                authority.verify_server_cert(certificate, intermediates, &name, ocsp, now)
            }
            (Some(pinned), ..) if pinned == fingerprint(certificate) => Ok(ServerCertVerified::assertion()),
            _ => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
