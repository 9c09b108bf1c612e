//! Real servers on loopback, which last until their input closes.

use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Case, Finish, unused_address};

pub struct Servers(Option<Child>);

impl Servers {
    /// Waits for the first line.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let count = BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        assert!(count > 0, "{:#?}", child.finish());
        Self(Some(child))
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        let _ = self.0.take().map(Finish::finish);
    }
}

pub struct Site {
    pub address: Ipv4Addr,
    /// These pin its names.
    pub pins: String,
    /// The same, and trust in the site's authority.
    pub flags: String,
    pub directory: PathBuf,
    _servers: Servers,
}

impl Site {
    /// `programs/site.js`, as `a.test`, `b.test` and, with a certificate that does not name it, `c.test`.
    pub fn start(case: &Case) -> Self {
        Self::serve(case, include_str!("../programs/site.js"), &["a.test", "b.test", "c.test"])
    }

    /// `programs/services.js`, as `a.test`, `b.test` and those names.
    pub fn services(case: &Case, names: &[&str]) -> Self {
        Self::serve(case, include_str!("../programs/services.js"), &[&["a.test", "b.test"], names].concat())
    }

    fn serve(case: &Case, script: &str, names: &[&str]) -> Self {
        let (address, directory) = (unused_address(), case.top.join("site"));
        std::fs::create_dir(&directory).unwrap();
        let mut node = Command::new("node");
        let servers = Servers::start(
            node.args(["-e", script, &address.to_string()]).args(names).current_dir(&directory),
        );
        let pins =
            names.iter().map(|name| format!("--resolve {name}={address}")).collect::<Vec<_>>().join(" ");
        let flags = format!("{pins} --upstream-ca {}/ca.pem", directory.display());
        Self { address, pins, flags, directory, _servers: servers }
    }

    /// Each request so far: its `version`, `method`, `url` and `headers`.
    pub fn seen(&self) -> Vec<Value> {
        let lines = std::fs::read_to_string(self.directory.join("requests")).unwrap_or_default();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
