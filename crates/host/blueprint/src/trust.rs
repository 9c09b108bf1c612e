//! Makes the tools in a sandbox trust further certificate authorities, as well as the usual ones.

use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam_image::Image;
use cofferdam_jail::{Entry, Kind};
use cofferdam_policy::PolicyPath;
use cofferdam_state::quoted;
use cofferdam_wire::{Result, Step};
use rustix::fs::OFlags;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::account::open_in;

const BUNDLE: &str = "/etc/cofferdam/ca-bundle.pem";
const JAVA_STORE: &str = "/etc/cofferdam/ca-bundle.jks";
const BUNDLE_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "npm_config_cafile",
];
const IMAGE_BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
const MAX_FILE_BYTES: u64 = 1 << 20;

/// In DER.
type Certificates = Vec<Vec<u8>>;

/// Keys and whatever else a file holds are left out.
fn read_pem(file: std::fs::File) -> std::io::Result<Certificates> {
    let mut text = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut text)?;
    let text = cofferdam_policy::decode(&text);
    let found: Certificates = CertificateDer::pem_slice_iter(text.as_bytes())
        .map_while(|found| Some(found.ok()?.to_vec()))
        .collect();
    if found.is_empty() { Err(std::io::Error::other("it holds no PEM certificate")) } else { Ok(found) }
}

pub(super) fn read_authorities(paths: &[PolicyPath]) -> Result<Certificates> {
    let read = |path: &PolicyPath| {
        let found = std::fs::File::open(&path.0)
            .and_then(read_pem)
            .step(format_args!("read the authority {}", quoted(&path.0)));
        found.map_err(|failure| failure.remedy("give a file with `-----BEGIN CERTIFICATE-----` in it"))
    };
    Ok(paths.iter().map(read).collect::<Result<Vec<_>>>()?.concat())
}

/// This reads hundreds of files.
pub(super) fn system_authorities() -> Certificates {
    rustls_native_certs::load_native_certs().certs.iter().map(|certificate| certificate.to_vec()).collect()
}

/// The files, and the variables that point tools at them.
pub(super) fn install(
    added: &[Vec<u8>],
    image: Option<&Image>,
    system: impl FnOnce() -> Certificates,
) -> (Vec<Entry>, Vec<(&'static str, String)>) {
    let of_image = |path: &&str| {
        let file = open_in(image?, path.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK)?;
        read_pem(file).ok()
    };
    let all = [added.to_vec(), IMAGE_BUNDLES.iter().find_map(of_image).unwrap_or_else(system)].concat();
    let files = vec![
        Entry::new(BUNDLE, Kind::File(as_pem(&all))),
        Entry::new(JAVA_STORE, Kind::File(as_java_store(&all))),
    ];
    let java = ("JAVA_TOOL_OPTIONS", format!("-Djavax.net.ssl.trustStore={JAVA_STORE}"));
    (files, BUNDLE_VARIABLES.map(|name| (name, BUNDLE.into())).into_iter().chain([java]).collect())
}

fn as_pem(certificates: &[Vec<u8>]) -> Vec<u8> {
    let block = |der: &Vec<u8>| {
        let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n").into_bytes()
    };
    certificates.iter().flat_map(block).collect()
}

/// Version 2 of the JKS format. Java checks its closing digest only when it is given a password.
fn as_java_store(certificates: &[Vec<u8>]) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: usize = 2;
    let number = |value: usize, bytes: usize| (value as u64).to_be_bytes()[8 - bytes..].to_vec();
    let text = |text: &str| [number(text.len(), 2), text.into()].concat();
    let mut store = [number(0xfeed_feed, 4), number(2, 4), number(certificates.len(), 4)].concat();
    for (index, der) in certificates.iter().enumerate() {
        let (alias, date) = (text(&format!("authority-{index}")), number(0, 8));
        store.extend(
            [number(TRUSTED_CERTIFICATE, 4), alias, date, text("X.509"), number(der.len(), 4), der.clone()]
                .concat(),
        );
    }
    store.extend([0; 20]);
    store
}
