//! An image's owners. They are kept as data beside its tree, in which every file is the caller's and none is set-id.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use cofferdam_wire::{Owner, Result, Step};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::store::{Image, OWNERS};

impl Image {
    /// The files that are not simply root's, each after its directory. An image that an earlier release stored has no such list.
    pub fn owners(&self) -> Result<Option<Vec<Owner>>> {
        let owners = match fs::read(self.root.with_file_name(OWNERS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| postcard::from_bytes(&bytes).map_err(io::Error::other)),
        };
        owners.map(Some).step("read the image's owners").map_err(|error| error.remedy("get the image again"))
    }

    /// For root: a directory with a copy of each of those files, with its real owner, to lie on the tree. It is made once.
    pub fn owned_layer(&self, owners: &[Owner]) -> Result<PathBuf> {
        let (layer, partial) = (self.derived.join("owned-v1"), self.derived.join("owned.partial"));
        let make = || {
            let turn = File::open(&self.derived)?;
            turn.lock()?;
            if !layer.exists() {
                let _ = fs::remove_dir_all(&partial);
                fill(&self.root, &partial, owners)?;
                rustix::fs::syncfs(&turn)?;
                fs::rename(&partial, &layer)?;
            }
            io::Result::Ok(())
        };
        if !layer.exists() {
            make().step("give the image's files their owners")?;
        }
        Ok(layer)
    }
}

fn fill(tree: &Path, layer: &Path, owners: &[Owner]) -> io::Result<()> {
    let (mut made, mut linked) = (Vec::new(), HashMap::new());
    for owner in [Owner { path: ".".into(), mode: 0o040_755, ..Owner::default() }].iter().chain(owners) {
        let path: &Path = owner.path.as_ref();
        if owner.is_privileged() {
            continue;
        }
        let directories = path.ancestors().skip(usize::from(!owner.kind().is_dir()));
        let missing: Vec<_> = directories.take_while(|above| !layer.join(above).exists()).collect();
        for above in missing.into_iter().rev().filter(|above| *above != Path::new("")) {
            fs::create_dir(layer.join(above).components().as_path())?;
            fs::set_permissions(layer.join(above), tree.join(above).metadata()?.permissions())?;
            made.push(above.to_owned());
        }
        let (from, to) = (tree.join(path), layer.join(path));
        match linked.insert(from.symlink_metadata()?.ino(), to.clone()) {
            _ if owner.kind().is_dir() => {}
            Some(first) => fs::hard_link(first, &to)?,
            None if owner.kind().is_symlink() => symlink(from.read_link()?, &to)?,
            None => drop(fs::copy(&from, &to)?),
        }
        lchown(&to, Some(owner.uid), Some(owner.gid))?;
        if !owner.kind().is_symlink() {
            fs::set_permissions(
                &to,
                Permissions::from_mode(owner.mode & if owner.kind().is_dir() { 0o3777 } else { 0o1777 }),
            )?;
        }
        made.push(path.to_owned());
    }
    made.into_iter().try_for_each(|path| {
        let found = tree.join(&path).symlink_metadata()?;
        let time = Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(CWD, layer.join(path), &times, AtFlags::SYMLINK_NOFOLLOW)?)
    })
}
