//! Copies files between the host and a sandbox.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_archive::{CONTENT, hear_outcome};
use cofferdam_policy::{WorkspaceMode, defaults, printable};
use cofferdam_state::quoted;
use cofferdam_state::registry::Use;
use cofferdam_tree::job;
use cofferdam_wire::job::Transfer;
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::resolve;

use super::{Handle, out_of_turn};
use crate::protocol::{ControlRequest, ControlResponse};

/// How long a sandbox may send or take nothing.
const SILENCE: Duration = Duration::from_mins(2);

fn told(error: &io::Error) -> String {
    printable(error.to_string().as_bytes(), 400)
}

impl Handle {
    pub(super) fn transfer(&self, transfer: Transfer) -> Result<UnixStream> {
        let (ControlResponse::Started(_), mut fds) =
            self.ask_on(&self.connect()?.with_patience(5 * SILENCE), &ControlRequest::Transfer(transfer))?
        else {
            return Err(out_of_turn());
        };
        let stream = UnixStream::from(fds.pop().ok_or_else(out_of_turn)?);
        stream
            .set_read_timeout(Some(SILENCE))
            .and_then(|()| stream.set_write_timeout(Some(SILENCE)))
            .step("reach the sandbox's files")?;
        Ok(stream)
    }

    /// The path without links, and with the ending that `cp` gives a meaning. A sandbox could have planted one
    /// where it writes, to a hook or a hidden file, so a link there is refused.
    fn on_host(&self, path: &Path, step: &str) -> Result<PathBuf> {
        let (policy, whole) = (&self.record.policy, std::path::absolute(path).step(step)?);
        let workspace = self
            .record
            .workspace
            .iter()
            .filter(|_| policy.workspace.mode != WorkspaceMode::None)
            .map(Path::new);
        let written: Vec<_> = workspace
            .chain(policy.files.write.iter().map(|path| path.0.as_path()))
            .flat_map(Path::canonicalize)
            .collect();
        let found = resolve(&whole).step(step)?;
        let is_planted = |link: &&PathBuf| written.iter().any(|top| link.starts_with(top));
        if let Some(link) = found.links.iter().find(is_planted) {
            return Err(Failure::new(
                step,
                format_args!("{} is a symbolic link in a directory that sandboxes write", quoted(link)),
            )
            .remedy(format!("if you mean {}, name that", quoted(&found.path))));
        }
        let (text, mut clean) = (path.as_os_str().as_encoded_bytes(), found.path.into_os_string());
        clean.push(if text.ends_with(b"/.") || text == b"." {
            "/."
        } else if text.ends_with(b"/") {
            "/"
        } else {
            ""
        });
        Ok(clean.into())
    }

    /// As `cp -r`. A relative path inside starts where the sandbox's commands do.
    pub fn copy_in(&self, from: &Path, to: &Path) -> Result<()> {
        let step = format!("copy {} in to {}", quoted(from), quoted(to));
        let source = self.on_host(from, &step)?;
        source.symlink_metadata().step(format_args!("find {} on the host", quoted(from)))?;
        let _turn = self.folder.take_turn(Use::Shared)?;
        let stream = self.transfer(Transfer::Unpack(to.into()))?;
        let label = from.file_name().filter(|_| !source.as_os_str().as_encoded_bytes().ends_with(b"/."));
        let sent = job::pack(&source, label.map(Into::into), stream.as_fd());
        // It may have sent nothing at all.
        if sent.is_err() {
            let _ = stream.shutdown(std::net::Shutdown::Write);
        }
        // If the sandbox gave up first, its reason is the one to give.
        hear_outcome(&stream)
            .and(sent)
            .map_err(|error| format!("in the sandbox: {}", told(&error)))
            .step(step)
    }

    /// As `cp -r`. Returns lines about what was left out: special files, and links that leave what is copied.
    pub fn copy_out(&self, from: &Path, to: &Path) -> Result<Vec<String>> {
        let step = format!("copy {} out to {}", quoted(from), quoted(to));
        let target = self.on_host(to, &step)?;
        let above = if target.as_os_str().as_encoded_bytes().ends_with(b"/") {
            &target
        } else {
            target.parent().unwrap_or(&target)
        };
        above.metadata().step(format_args!("find {} on the host", quoted(above)))?;
        let _turn = self.folder.take_turn(Use::Shared)?;
        let stream = self.transfer(Transfer::Pack(from.into()))?;
        let name = from.file_name().filter(|_| !from.as_os_str().as_encoded_bytes().ends_with(b"/."));
        let max_bytes = self.record.policy.limits.disk.unwrap_or(defaults::DISK).bytes();
        let skipped =
            job::unpack(stream.as_fd(), &target, name.unwrap_or(CONTENT.as_ref()).into(), max_bytes);
        let skipped = skipped.map_err(|error| told(&error)).step(step)?;
        let line = |path: &PathBuf| {
            format!(
                "left out {}: it is a special file, or a link that leads out of the copy",
                quoted(path.strip_prefix(CONTENT).unwrap_or(path))
            )
        };
        Ok(skipped.iter().map(line).collect())
    }
}
