//! The certificates that the front end shows. A node that is given none makes its own, which no other node has.

use std::io::Write;
use std::path::Path;

use cofferdam_api::lock;
use cofferdam_api::protocol::{Certificates, Pem};
use cofferdam_frontend::tls;
use cofferdam_state::state_directory;
use cofferdam_wire::{Result, Step};

use crate::state::Server;

/// The certificate and its key, in PEM. They are kept so that gateways need not wait for a report after a restart.
const FILE: &str = "node.pem";

fn make(path: &Path) -> Result<()> {
    let step = "make the node's certificate";
    let made = rcgen::generate_simple_self_signed([cofferdam_fleet::NODE_NAME.to_owned()]).step(step)?;
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        draft.write_all((made.cert.pem() + &made.signing_key.serialize_pem()).as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path).map_err(|error| error.error)
    };
    write().step(step).map(drop)
}

fn own() -> Result<Pem> {
    let path = state_directory("server")?.join(FILE);
    if !path.exists() {
        make(&path)?;
    }
    tls::read(&path)
}

impl Server {
    pub fn certificates(&self) -> Result<Option<Certificates>> {
        let gateways = self.settings.fleet.as_ref().map(|fleet| fleet.gateways.as_path());
        if let Some(given) = &self.settings.door.tls {
            return given.read(gateways).map(Some);
        }
        let Some((member, gateways)) = self.member.as_ref().zip(gateways) else { return Ok(None) };
        let pem = own()?;
        let chain =
            tls::chain(&pem).map_err(|failure| failure.remedy("delete it, and the node makes another"))?;
        let certificates =
            Certificates { chain: pem.clone(), key: pem, gateways: Some(tls::read(gateways)?) };
        tls::acceptor(&certificates)?;
        *lock(&member.certificate) =
            chain.first().map(|certificate| cofferdam_fleet::fingerprint(certificate));
        Ok(Some(certificates))
    }
}
