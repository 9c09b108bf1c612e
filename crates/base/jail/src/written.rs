//! All that a jail has written, as an archive: its scratch directories, and its layers over an image and a share.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use cofferdam_archive::{Fidelity, Packer, Unpacker};
use cofferdam_sys::process::{Forked, run_in_child};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::identity::Identity;
use crate::plan::{JailPlan, Kind};

// These names, and those of `scratch_name`, are stored in snapshots.
pub(crate) const IMAGE_LAYER: &str = "image-changes";
/// Each with the name of its upper directory.
const SHARE_LAYERS: [(&str, &str); 2] =
    [("workspace-changes", "upper"), ("repository-changes", "repository")];

pub(crate) fn scratch_name(path: &Path) -> OsString {
    let escape = |byte: &u8| match byte {
        b'/' => b"+".to_vec(),
        b'+' | b'%' => format!("%{byte:x}").into_bytes(),
        _ => vec![*byte],
    };
    OsString::from_vec(path.as_os_str().as_encoded_bytes().iter().flat_map(escape).collect())
}

pub(crate) struct Written<'a> {
    pub plan: &'a JailPlan,
    pub identity: &'a Identity,
    pub namespace: File,
    pub scratch: Option<&'a OwnedFd>,
    pub layer: Option<&'a OwnedFd>,
}

impl Written<'_> {
    /// Packs in a child that is the jail's own user, with rights over the jail's files and no others.
    /// Only the scratch directories at or beneath `top` count. Any failure shows in the archive.
    pub fn pack(&self, top: &Path, out: &File) -> io::Result<Forked> {
        let spill = self.plan.spill.as_ref().map(File::open).transpose()?.map(OwnedFd::from);
        let kept: Vec<_> = self
            .scratch
            .into_iter()
            .chain(&spill)
            .chain(self.layer)
            .map(AsRawFd::as_raw_fd)
            .chain([out.as_raw_fd(), self.namespace.as_raw_fd()])
            .collect();
        let pack = || {
            i32::from(
                Packer::write(out, Fidelity::Exact, |packer| self.fill(top, spill.as_ref(), packer)).is_err(),
            )
        };
        run_in_child(UnshareFlags::empty(), None, &kept, pack)
    }

    /// Removes what the jail's other users have in its spill, which its caller could not.
    pub fn clear_spill(&self) {
        let Some(spill) = self.plan.spill.as_ref().filter(|_| self.identity.has_subordinate_ids()) else {
            return;
        };
        let clear = || {
            let entered = rustix::thread::move_into_link_name_space(
                self.namespace.as_fd(),
                Some(LinkNameSpaceType::User),
            );
            i32::from(entered.is_err() || std::fs::remove_dir_all(spill).is_err())
        };
        if let Ok(child) = run_in_child(UnshareFlags::empty(), None, &[self.namespace.as_raw_fd()], clear) {
            let _ = rustix::process::waitpid(Some(child.pid), rustix::process::WaitOptions::empty());
        }
    }

    fn fill(
        &self,
        top: &Path,
        spill: Option<&OwnedFd>,
        packer: &mut Packer<impl io::Write>,
    ) -> io::Result<()> {
        rustix::thread::move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::User))?;
        self.identity.assume().map_err(io::Error::other)?;
        let scratch = self.scratch.ok_or(io::ErrorKind::NotFound)?;
        for entry in self.plan.entries.iter().filter(|entry| entry.path.starts_with(top)) {
            match (&entry.kind, self.layer) {
                (Kind::Scratch { .. }, _) => {
                    let name = scratch_name(&entry.path);
                    packer.add(scratch, &name, &name)?;
                }
                (Kind::Image(_), _) => {
                    packer.add(spill.unwrap_or(scratch), IMAGE_LAYER.as_ref(), IMAGE_LAYER.as_ref())?
                }
                (Kind::Layered(layered), Some(layer)) => {
                    let (label, upper) = SHARE_LAYERS
                        .iter()
                        .find(|(_, upper)| *upper == layered.upper)
                        .ok_or(io::ErrorKind::NotFound)?;
                    packer.add(layer, upper.as_ref(), label.as_ref())?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

pub(crate) fn unpack(
    archive: OwnedFd,
    scratch: &OwnedFd,
    spill: Option<&OwnedFd>,
    layer: Option<&OwnedFd>,
) -> io::Result<()> {
    let place = |label: &OsStr| match layer.zip(SHARE_LAYERS.iter().find(|(known, _)| label == *known)) {
        Some((layer, (_, upper))) => Ok((layer.try_clone()?, upper.into())),
        _ if label == IMAGE_LAYER => Ok((spill.unwrap_or(scratch).try_clone()?, label.into())),
        _ if label.as_encoded_bytes().starts_with(b"+") => Ok((scratch.try_clone()?, label.into())),
        _ => Err(io::Error::other("it holds files for which this sandbox has no place")),
    };
    Unpacker::new(File::from(archive), Fidelity::Exact, u64::MAX).run(place).map(drop)
}
