//! Pulling from Debian's registry, and from a front to it that behaves as real ones do.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::images::{add, command, count, image, make, python, refused, within};
use crate::support::{Case, Finish, Mock, Pty, eventually, unused_address};

crate::cases![
    pull_chooses_the_platform[Container],
    pull_takes_an_empty_docker_config_as_none[Container],
    pull_verifies_every_digest[Container],
    pull_logs_in_with_a_password[Container],
    pull_logs_in_with_a_token_that_redirects_do_not_get[Container],
    pull_verifies_the_certificate[Container],
    a_terminal_shows_progress[Container],
    layers_are_fetched_side_by_side[Container],
    a_layer_that_another_image_has_is_not_fetched[Container],
    a_broken_download_goes_on_from_there[Container],
    a_busy_registry_is_given_the_time_that_it_asks_for[Container],
    a_credential_helper_gives_an_identity_token[Container],
    a_challenge_after_a_redirect_gets_only_that_hosts_login[Container],
    https_proxy_outranks_all_proxy[Container],
];

/// A process that listens on loopback until this is dropped.
pub struct Server(Child);

impl Server {
    fn start(command: &mut Command, address: Ipv4Addr, port: u16) -> Self {
        let server = Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("the server to listen", || TcpStream::connect((address, port)).ok());
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Debian's registry, on port 5000. `settings` follows the address in the `http` section.
pub fn serve(case: &Case, address: Ipv4Addr, settings: &str) -> Server {
    let storage = format!("storage:\n  filesystem:\n    rootdirectory: {}/data", case.workspace.display());
    case.write(
        "registry.yml",
        &format!("version: 0.1\n{storage}\nhttp:\n  addr: {address}:5000\n{settings}"),
    );
    Server::start(case.command(&[], "docker-registry").args(["serve", "registry.yml"]), address, 5000)
}

/// A registry that holds `app`, for two platforms.
fn registry(case: &Case, settings: &str) -> (Server, Ipv4Addr) {
    let address = unused_address();
    let server = serve(case, address, settings);
    make(case, &format!("push('http://{address}:5000', two_platforms())"));
    (server, address)
}

fn log_in(case: &Case, directory: &str, registry: &str, login: Value) {
    case.write(&format!("{directory}/config.json"), &json!({ "auths": { registry: login } }).to_string());
}

fn pull_takes_an_empty_docker_config_as_none(case: &Case) {
    let (_server, address) = registry(case, "");
    for text in ["", "\r\n", "\u{feff}{}"] {
        case.write("../home/.docker/config.json", text);
        add(case, &format!("pull {address}:5000/app"));
    }
}

fn pull_chooses_the_platform(case: &Case) {
    let (_server, address) = registry(case, "");
    let app = format!("{address}:5000/app");
    let pulled = add(case, &format!("pull {app}"));
    within(case, &format!("{app}:latest"), "ls; cat which").prints("opaque\nwhich\nhost");
    let pinned = add(case, &format!("pull {app}@{} --name pinned", pulled["manifest"].as_str().unwrap()));
    assert_eq!(pinned["digest"], pulled["digest"]);
    add(case, &format!("pull {app} --platform linux/s390x"));
    within(case, &app, "cat which").prints("other");
    refused(case, &format!("pull {app} --platform linux/mips"), "linux/s390x");
    refused(case, &format!("pull {app}:missing"), "404");
}

fn pull_verifies_every_digest(case: &Case) {
    let (_server, address) = registry(case, "");
    let pull = format!("pull {address}:5000/app");
    let digests = make(
        case,
        "manifest = image(sample())['digest']; parts = json.loads(BLOBS[manifest][1])
print(two_platforms()['digest'], manifest, parts['config']['digest'], parts['layers'][1]['digest'])",
    );
    for digest in digests.split_whitespace() {
        let path = format!("data/docker/registry/v2/blobs/sha256/{}/{}/data", &digest[7..9], &digest[7..]);
        let path = case.workspace.join(path);
        let good = fs::read(&path).unwrap();
        // Neither change alters the meaning: white space in JSON, and the time in a gzip header.
        let index = if good[0] == b'{' { good.iter().position(|byte| *byte == b' ').unwrap() } else { 4 };
        fs::write(&path, [&good[..index], b"\n", &good[index + 1..]].concat()).unwrap();
        refused(case, &format!("{pull}@{}", &digests[..71]), &format!("not {digest}"));
        fs::write(&path, good).unwrap();
    }
    add(case, &pull);
}

fn pull_logs_in_with_a_password(case: &Case) {
    case.write("passwords", "user:$2b$04$KSEAp4Qz4DsLRxwO5XdBFOyOELIg4ju87qhAWyAQxgJvQdCvIepcS\n");
    let (_server, address) = registry(case, "auth:\n  htpasswd:\n    realm: test\n    path: passwords\n");
    let (host, pull) = (format!("{address}:5000"), format!("pull {address}:5000/app"));
    log_in(case, "../home/.docker", &format!("{address}:5001"), json!({ "auth": "dXNlcjpzZWNyZXQ=" }));
    refused(case, &pull, "put a login under `auths`");
    log_in(case, "../home/.docker", &host, json!({ "username": "user", "password": "wrong" }));
    refused(case, &pull, "401");
    log_in(case, "elsewhere", &format!("https://{host}/v1/"), json!({ "auth": "dXNlcjpzZWNyZXQ=" }));
    command(case, &pull).env("DOCKER_CONFIG", "elsewhere").finish().succeeds();
}

fn pull_logs_in_with_a_token_that_redirects_do_not_get(case: &Case) {
    let (_server, address) = registry(case, "");
    let _front = Server::start(
        &mut python(case, &format!("token_front('{address}', 'http://{address}:5000')")),
        address,
        5001,
    );
    let pull = format!("pull {address}:5001/app");
    refused(case, &pull, "401");
    log_in(
        case,
        "../home/.docker",
        &format!("{address}:5001"),
        json!({ "username": "user", "password": "secret" }),
    );
    add(case, &pull);
}

fn pull_verifies_the_certificate(case: &Case) {
    let (plain, address) = registry(case, "");
    drop(plain);
    case.host(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
         -subj /CN=test -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
    ))
    .succeeds();
    let _server = serve(case, address, "  tls:\n    certificate: certificate\n    key: key\n");
    let pull = format!("pull {address}:5000/app");
    refused(case, &pull, "certificate");
    command(case, &pull).env("SSL_CERT_FILE", "certificate").finish().succeeds();
}

fn a_terminal_shows_progress(case: &Case) {
    let (_server, address) = registry(case, "");
    let (pty, pull) = (Pty::open(), format!("pull {address}:5000/app"));
    let mut with_terminal = case.command(&["env", "TERM=xterm"], &case.binary);
    let child = pty.spawn(with_terminal.arg("image").args(pull.split(' ')));
    pty.expect("layer 1 of 2 [");
    child.finish().succeeds();
    assert_eq!(image(case, &format!("{pull} --platform linux/s390x")).succeeds().err, "");
}

/// A registry behind `unruly_front`, and the name of its image there.
fn unruly(case: &Case, manner: &str) -> ([Server; 2], Ipv4Addr, String) {
    let (server, address) = registry(case, "");
    let front = format!("unruly_front('{address}', 'http://{address}:5000', '{manner}')");
    (
        [server, Server::start(&mut python(case, &front), address, 5001)],
        address,
        format!("{address}:5001/app"),
    )
}

/// Each request for a layer: its digest, its offset and its time.
fn asked(case: &Case) -> Vec<(String, u64, f64)> {
    let parse = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        (words[0].into(), words[1].parse().unwrap(), words[2].parse().unwrap())
    };
    let mut all: Vec<(String, u64, f64)> = case.read("asked").lines().map(parse).collect();
    all.sort_by(|one, other| one.0.cmp(&other.0));
    all
}

fn layers_are_fetched_side_by_side(case: &Case) {
    // It answers for neither layer until it is asked for both.
    let (_servers, _, app) = unruly(case, "together");
    add(case, &format!("pull {app}"));
    assert_eq!(asked(case).len(), 2);
}

fn a_layer_that_another_image_has_is_not_fetched(case: &Case) {
    let (_servers, _, app) = unruly(case, "plain");
    add(case, &format!("pull {app}"));
    add(case, &format!("pull {app} --platform linux/s390x --name other"));
    assert_eq!((asked(case).len(), count(case, "layers")), (3, 3));
    image(case, "rm other").succeeds();
    assert_eq!(count(case, "layers"), 2);
}

fn a_broken_download_goes_on_from_there(case: &Case) {
    let (_servers, _, app) = unruly(case, "broken");
    add(case, &format!("pull {app}"));
    within(case, &app, "cat which").prints("host");
    assert_eq!(asked(case)[..2].iter().map(|(_, offset, _)| *offset).collect::<Vec<_>>(), [0, 60]);
}

fn a_busy_registry_is_given_the_time_that_it_asks_for(case: &Case) {
    let (_servers, _, app) = unruly(case, "busy");
    image(case, &format!("pull {app}")).succeeds().says("429").says("503");
    let asked = asked(case);
    assert!(asked.len() == 6 && asked[1].2 - asked[0].2 >= 2.0, "{asked:?}");
}

fn a_credential_helper_gives_an_identity_token(case: &Case) {
    let (_servers, address, app) = unruly(case, "identity");
    let (host, pull) =
        (format!("{address}:5001"), format!("PATH={}/bin:$PATH $CD image pull {app}", case.top.display()));
    let answer = r#"{"Username": "<token>", "Secret": "refresh"}"#;
    case.write(
        "../bin/docker-credential-mock",
        &format!("#!/bin/sh\ntest $1 = get && test $(cat) = {host} && echo '{answer}'"),
    );
    case.host(&format!("chmod +x ../bin/*; {pull}")).exits(125);
    for config in [
        json!({ "credsStore": "mock" }),
        json!({ "credsStore": "absent", "credHelpers": { &host: "mock" } }),
        json!({ "auths": { &host: { "identitytoken": "refresh" } } }),
    ] {
        case.write("../home/.docker/config.json", &config.to_string());
        case.host(&pull).succeeds();
    }
}

fn a_challenge_after_a_redirect_gets_only_that_hosts_login(case: &Case) {
    let (_servers, address, app) = unruly(case, "elsewhere");
    let login = json!({ "username": "user", "password": "secret" });
    log_in(case, "../home/.docker", &format!("{address}:5001"), login.clone());
    refused(case, &format!("pull {app}"), ":5002, to which the registry points, answered 401");
    log_in(case, "../home/.docker", &format!("{address}:5002"), login);
    add(case, &format!("pull {app}"));
}

fn https_proxy_outranks_all_proxy(case: &Case) {
    let [https, all] = [(); 2].map(|()| Mock::start(unused_address(), 3128));
    let pull = format!("ALL_PROXY=socks5h://{}:3128 $CD image pull registry.test/app", all.address);
    case.host(&format!("HTTPS_PROXY=http://{}:3128 {pull}", https.address)).exits(125);
    assert!(https.seen()[0].starts_with("CONNECT") && all.seen().is_empty());
    case.host(&pull).exits(125);
    assert!(all.seen()[0].starts_with('\x05'));
}
