//! The HTTPS client that Cofferdam itself uses, for registries, advisory feeds and webhooks.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use ureq;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// A client that trusts the system's authorities and follows no redirect. It uses the caller's proxy unless the
/// server `is_local`. `patience` is how long a server may stay silent.
pub fn agent(is_local: bool, patience: Duration) -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(RootCerts::Specific(Arc::new(roots)));
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
        .user_agent(concat!("cofferdam/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_per_read(Some(patience))
        .timeout_per_write(Some(patience))
        .build()
        .into()
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Plain HTTP is for a server on loopback, and only while it stays there.
pub fn is_permitted(url: &Uri, began_locally: bool) -> bool {
    let is_local = began_locally && url.host().is_some_and(is_loopback);
    url.scheme_str() == Some("https") || url.scheme_str() == Some("http") && is_local
}

pub fn origin(url: &Uri) -> String {
    format!(
        "{}://{}",
        url.scheme_str().unwrap_or_default(),
        url.authority().map_or("", |authority| authority.as_str())
    )
}

/// Where a redirect leads.
pub fn resolve(base: &Uri, location: &str) -> String {
    let is_absolute = location.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let prefix = match location.as_bytes() {
        _ if is_absolute => String::new(),
        [b'/', b'/', ..] => format!("{}:", base.scheme_str().unwrap_or_default()),
        [b'/', ..] => origin(base),
        _ => format!("{}{}/", origin(base), base.path().rsplit_once('/').unwrap_or_default().0),
    };
    prefix + location
}

/// The cryptography of every TLS connection.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far smaller to build than aws-lc"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
