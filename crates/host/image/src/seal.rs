//! Checks and names a finished tree, once its jail is gone. An unpacker that was taken over thus cannot put its
//! files under another image's digest, or leave a kind of file that the store does not hold.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::CWD;
use sha2::{Digest as _, Sha256};

use crate::digest::{Digest, Measured};
use crate::manifest::Unpacked;
use crate::walk::{Found, open_directory, walk};
use crate::{Limits, invalid};

/// The digest of the tree, its configuration and its owners, and the size of its files. Each owner must be that of a file
/// which is reached through no link.
pub(crate) fn seal(
    root: &Path,
    Unpacked { config, owners }: &Unpacked,
    limits: Limits,
) -> io::Result<(Digest, u64)> {
    let mut hasher = Sha256::new();
    let mut add = |field: &[u8]| {
        hasher.update((field.len() as u64).to_le_bytes());
        hasher.update(field);
    };
    add(&serde_json::to_vec(config)?);
    add(&postcard::to_stdvec(owners).map_err(io::Error::other)?);
    let (mut bytes, mut owners) = (0, owners.iter().peekable());
    walk(open_directory(CWD, root)?.as_fd(), |path, stat, found| {
        if stat.st_mode & 0o6000 != 0 {
            return Err(invalid("it is setuid or setgid"));
        }
        owners
            .next_if(|owner| owner.path.as_encoded_bytes() == path && (owner.mode ^ stat.st_mode) >> 12 == 0);
        add(path);
        add(format!("{:o} {} {}", stat.st_mode, stat.st_mtime, stat.st_mtime_nsec).as_bytes());
        match found {
            Found::Directory => add(b""),
            Found::Symlink(target) => add(&[b"symlink ", target].concat()),
            Found::HardLink(target) => add(&[b"link ", target].concat()),
            Found::File(file) => {
                let mut content = Measured::new(file, limits.bytes - bytes);
                io::copy(&mut content, &mut io::sink())?;
                bytes += content.bytes;
                add(content.digest().hex().as_bytes());
            }
            Found::Special => return Err(invalid("it is a device, FIFO or socket")),
        }
        Ok(())
    })?;
    if owners.next().is_some() {
        return Err(invalid("the unpacker gave an owner to a file that it does not have"));
    }
    Ok((hasher.into(), bytes))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn what_an_unpacker_must_not_leave_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let (file, sealed) =
            (root.path().join("file"), || seal(root.path(), &Unpacked::default(), Limits::DEFAULT));
        fs::write(&file, "four").unwrap();
        assert_eq!(sealed().unwrap().1, 4);
        let owners = vec![cofferdam_wire::Owner { path: "./file/other".into(), ..Default::default() }];
        let forged = seal(root.path(), &Unpacked { owners, ..Unpacked::default() }, Limits::DEFAULT);
        assert!(forged.unwrap_err().to_string().contains("does not have"));
        fs::set_permissions(&file, Permissions::from_mode(0o4644)).unwrap();
        assert!(sealed().unwrap_err().to_string().contains("setuid"));
        fs::remove_file(&file).unwrap();
        rustix::fs::mkfifoat(CWD, &file, rustix::fs::Mode::RUSR).unwrap();
        assert!(sealed().unwrap_err().to_string().contains("FIFO"));
    }
}
