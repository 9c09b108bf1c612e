//! The HTTPS client that Cofferdam itself uses, for registries, advisory feeds and webhooks.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use ureq;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyBuilder};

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
        .proxy(proxy(|name| std::env::var(name).ok()).filter(|_| !is_local))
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

/// The caller's proxy for HTTPS. As in curl, the variable for that protocol outranks the one for all.
fn proxy(variable: impl Fn(&str) -> Option<String>) -> Option<Proxy> {
    let first =
        |names: &[&str]| names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()));
    let names = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "http_proxy", "HTTP_PROXY"];
    let named = Proxy::new(&first(&names)?).ok()?;
    let mut proxy = Proxy::builder(named.protocol()).host(named.host()).port(named.port());
    if let Some(user) = named.username() {
        proxy = proxy.username(user).password(named.password().unwrap_or_default());
    }
    let exceptions = first(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    let proxy = exceptions.split(',').map(str::trim).fold(proxy, ProxyBuilder::no_proxy);
    proxy.resolve_target(named.resolve_target()).build().ok()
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

#[cfg(test)]
mod tests {
    use ureq::ProxyProtocol;

    #[test]
    fn the_proxy_for_https_outranks_the_one_for_all() {
        let proxy = |set: &[(&str, &str)]| {
            super::proxy(|name| {
                set.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
            })
            .unwrap()
        };
        let all = ("ALL_PROXY", "socks5://socks.test:1080");
        let both =
            proxy(&[all, ("HTTPS_PROXY", "http://me:secret@web.test:3128"), ("no_proxy", "a.test, b.test")]);
        assert_eq!((both.host(), both.port(), both.password()), ("web.test", 3128, Some("secret")));
        assert_eq!(
            ["https://b.test", "https://c.test"].map(|url| both.is_no_proxy(&url.parse().unwrap())),
            [true, false]
        );
        assert_eq!(proxy(&[all, ("https_proxy", "")]).protocol(), ProxyProtocol::Socks5);
    }
}
