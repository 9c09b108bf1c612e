//! The archives of a build's COPY steps. The host keeps them unread, and the sandbox unpacks them.

use std::fs;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use cofferdam_api::reply;
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_wire::{Result, Step, random_hex};
use serde_json::json;

use super::{Job, Status};
use crate::archive::{Archive, Upload, directory};
use crate::keys::is_same;
use crate::quota::Account;
use crate::state::Server;

/// How long an upload may send nothing.
const PATIENCE: std::time::Duration = std::time::Duration::from_mins(10);
/// For one build.
const MAX_ARCHIVES: usize = 200;

impl Upload {
    pub fn path(&self) -> Option<&Path> {
        self.archive.as_ref().map(|archive| archive.path.as_path())
    }
}

pub(super) fn clear() -> Result<()> {
    fs::remove_dir_all(directory()?).step("remove old uploads")
}

impl Server {
    pub fn offer_upload(&self, account: &Account, origin: &str, id: &str, hash: &str) -> Answer {
        let token = random_hex(16)?;
        self.with_job(Some(&account.tenant), id, |job| {
            if job.status != Status::Waiting || job.uploads.len() >= MAX_ARCHIVES || hash.len() > 200 {
                return Err(Refusal::bad(format!(
                    "a build takes up to {MAX_ARCHIVES} archives, before it starts"
                )));
            }
            let upload = job.uploads.entry(hash.into()).or_default();
            if upload.archive.is_some() {
                return Ok(reply::json(201, &json!({ "present": true })));
            }
            let url = format!("{origin}/cofferdam/v1/uploads/{id}/{token}");
            (upload.token, upload.key) = (Some(token), account.key.clone());
            Ok(reply::json(201, &json!({ "present": false, "url": url })))
        })
    }
}

/// Returns the archive's hash, and the key's.
fn admit(job: &mut Job, token: &str, bytes: u64) -> Answer<(String, String, Archive)> {
    let is_it = |(_, upload): &(_, &mut Upload)| upload.token.as_ref().is_some_and(|own| is_same(token, own));
    let (hash, upload) = job.uploads.iter_mut().find(is_it).ok_or_else(|| Refusal::missing("build"))?;
    let archive = Archive::reserve(&job.tenant, bytes)?;
    upload.token = None;
    Ok((hash.clone(), upload.key.clone(), archive))
}

impl Server {
    pub fn receive_upload(&self, id: &str, token: &str, bytes: u64, source: UnixStream) -> Answer {
        let step = "keep the upload";
        let (hash, key, archive) = self.with_job(None, id, |job| admit(job, token, bytes))?;
        let mut file = File::create_new(&archive.path).step(step)?;
        source.set_read_timeout(Some(PATIENCE)).step(step)?;
        let mut left = bytes;
        loop {
            if !self.has_key(&archive.tenant, &key) {
                return Err(Refusal::missing("build"));
            } else if left == 0 {
                break;
            }
            match std::io::copy(&mut std::io::Read::take(&source, left.min(1 << 20)), &mut file).step(step)? {
                0 => return Err(Refusal::bad("the upload broke off")),
                count => left -= count,
            }
        }
        self.with_job(None, id, |job| {
            job.uploads.get_mut(&hash).ok_or_else(|| Refusal::missing("build"))?.archive =
                Some(Arc::new(archive));
            Ok(reply::json(200, &json!({})))
        })
    }
}
