//! Who owns an image's files inside a sandbox.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cofferdam_image::Image;
use cofferdam_wire::{Owner, Result};

use crate::account::Account;
use crate::capabilities::Owning;

/// Of the files that are copied to memory to get their owners.
const MAX_COPIED_BYTES: u64 = 128 << 20;
/// Each takes a mount.
const MAX_WRITABLE: usize = 200;

pub enum Owners {
    /// The sandbox's user owns them all.
    Sole,
    /// The guest's disk has the image's own.
    OnDisk,
    /// They are shown with the ids that they have on the host, in the tree and in this layer over it. The programs that are
    /// listed then get their privileges.
    Mapped(PathBuf, Vec<Owner>),
    /// The user is root, and these get their owners as the sandbox starts.
    Given(Vec<Owner>),
    /// The sandbox has only one id. Its user seems to own them all, but can change only these, which the image lets it.
    Guarded(Vec<OsString>),
}

impl Owners {
    pub(crate) fn resolve(image: Option<&Image>, account: &Account, tier: Owning) -> Result<Self> {
        let table = image.filter(|_| account.is_named).map(Image::owners).transpose()?.flatten();
        let Some((image, mut table)) = image.zip(table) else { return Ok(Self::Sole) };
        let is_roots =
            || cofferdam_jail::caller_is_root() && image.root.metadata().is_ok_and(|top| top.uid() == 0);
        Ok(match tier {
            Owning::OnDisk => Self::OnDisk,
            Owning::InJail if is_roots() => {
                let layer = image.owned_layer(&table)?;
                table.retain(Owner::is_privileged);
                Self::Mapped(layer, table)
            }
            _ if account.uid != 0 => writable(&table, account).map_or(Self::Sole, Self::Guarded),
            Owning::InJail if !cofferdam_jail::has_subordinate_ids() => Self::Sole,
            Owning::InJail | Owning::InGuest => Self::Given(affordable(table, &image.root)),
        })
    }

    pub fn is_sole(&self) -> bool {
        matches!(self, Self::Sole)
    }
}

/// Less the largest files, which stay root's.
fn affordable(table: Vec<Owner>, top: &Path) -> Vec<Owner> {
    let size = |owner: &Owner| match owner.kind().is_file() {
        true => top.join(&owner.path).metadata().map_or(0, |file| file.len().next_multiple_of(4096)),
        false => 0,
    };
    let mut sized: Vec<_> = table.into_iter().map(|owner| (size(&owner), owner)).collect();
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut total = 0;
    let fits = |(bytes, _): &(u64, Owner)| {
        total += bytes;
        total <= MAX_COPIED_BYTES
    };
    sized.into_iter().take_while(fits).map(|(_, owner)| owner).collect()
}

/// The outermost paths that the user may change, or if those are too many, directories above them. `None` for all of the image.
fn writable(table: &[Owner], Account { uid, gid, groups, .. }: &Account) -> Option<Vec<OsString>> {
    let may_change = |owner: &&Owner| {
        let is_member = owner.gid == *gid || groups.contains(&owner.gid);
        !owner.kind().is_symlink()
            && (owner.uid == *uid || owner.mode & if is_member { 0o020 } else { 0o002 } != 0)
    };
    let mut paths: BTreeSet<PathBuf> =
        table.iter().filter(may_change).map(|owner| owner.path.clone().into()).collect();
    loop {
        paths = crate::installation::outermost(&paths).cloned().collect();
        let depth = paths.iter().map(|path| path.components().count()).max().unwrap_or(2);
        if depth == 1 {
            return None;
        } else if paths.len() <= MAX_WRITABLE {
            return Some(paths.into_iter().map(Into::into).collect());
        }
        paths = paths.iter().map(|path| path.components().take(depth - 1).collect()).collect();
    }
}
