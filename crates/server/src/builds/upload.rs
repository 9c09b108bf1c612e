//! The archives of a build's COPY steps. The host keeps them unread, and the sandbox unpacks them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::{Result, Step, random_hex, state_directory};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde_json::json;

use super::{Job, Status};
use crate::fleet::Fleet;
use crate::reply::{self, Answer, Call, Refusal};
use crate::route::blocking;
use crate::traffic::is_same;

/// These two are for one build.
const MAX_BYTES: u64 = 2 << 30;
const MAX_ARCHIVES: usize = 200;

/// The file goes with the last of its holders.
struct Archive(PathBuf);

impl Drop for Archive {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

#[derive(Clone)]
pub(super) struct Upload {
    /// It serves once.
    token: Option<String>,
    bytes: u64,
    archive: Option<Arc<Archive>>,
}

impl Upload {
    pub fn path(&self) -> Option<&Path> {
        self.archive.as_ref().map(|archive| archive.0.as_path())
    }
}

fn directory() -> Result<PathBuf> {
    state_directory("server/uploads")
}

pub(super) fn clear() -> Result<()> {
    fs::remove_dir_all(directory()?).step("remove old uploads")
}

impl Fleet {
    pub fn offer_upload(&self, call: &Call, id: &str, hash: &str) -> Answer {
        let token = random_hex(16)?;
        self.with_job(Some(&call.tenant), id, |job| {
            if job.status != Status::Waiting || job.uploads.len() >= MAX_ARCHIVES || hash.len() > 200 {
                return Err(Refusal::bad(format!(
                    "a build takes up to {MAX_ARCHIVES} archives, before it starts"
                )));
            }
            let upload =
                job.uploads.entry(hash.into()).or_insert(Upload { token: None, bytes: 0, archive: None });
            if upload.archive.is_some() {
                return Ok(reply::json(201, &json!({ "present": true })));
            }
            let url = format!("{}/cofferdam/v1/uploads/{id}/{token}", call.origin);
            upload.token = Some(token);
            Ok(reply::json(201, &json!({ "present": false, "url": url })))
        })
    }
}

/// Returns the archive's hash. What is taken of the build's room is not given back.
fn admit(job: &mut Job, token: &str, bytes: u64) -> Answer<String> {
    let room = MAX_BYTES.saturating_sub(job.uploads.values().map(|upload| upload.bytes).sum());
    let is_it = |(_, upload): &(_, &mut Upload)| upload.token.as_ref().is_some_and(|own| is_same(token, own));
    let (hash, upload) = job.uploads.iter_mut().find(is_it).ok_or_else(|| Refusal::missing("build"))?;
    if bytes > room {
        return Err(Refusal(
            413,
            format!(
                "an upload needs a Content-Length, and a build's may have {} GiB in all",
                MAX_BYTES >> 30
            ),
        ));
    }
    (upload.token, upload.bytes) = (None, upload.bytes + bytes);
    Ok(hash.clone())
}

/// The token in the URL is the only credential that the SDKs send.
pub(crate) async fn receive(fleet: Arc<Fleet>, id: &str, token: &str, mut body: Incoming) -> Answer {
    let hash =
        fleet.with_job(None, id, |job| admit(job, token, body.size_hint().exact().unwrap_or(u64::MAX)))?;
    let (step, archive) = ("keep the upload", Archive(directory()?.join(random_hex(16)?)));
    let file = Arc::new(File::create_new(&archive.0).step(step)?);
    while let Some(frame) = body.frame().await {
        let (bytes, file) = (frame.map_err(Refusal::bad)?.into_data().unwrap_or_default(), Arc::clone(&file));
        blocking(move || Ok((&*file).write_all(&bytes).step(step)?)).await?;
    }
    fleet.with_job(None, id, |job| {
        job.uploads.get_mut(&hash).ok_or_else(|| Refusal::missing("build"))?.archive =
            Some(Arc::new(archive));
        Ok(reply::json(200, &json!({})))
    })
}
