//! Lists all that a jail holds, and what may be done to each thing. It opens no file.

use std::path::Path;

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Found(pub String, pub Use);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Use {
    None,
    Read,
    Write,
}

/// Reports every file, but each of `stops` as a whole, and then whichever of them lie inside the others.
pub(crate) fn walk(stops: &[String], report: &mut impl FnMut(Found)) {
    let mut pending = vec![std::path::PathBuf::from("/")];
    while let Some(path) = pending.pop() {
        let is_stop = stops.iter().any(|stop| path == Path::new(stop));
        match path.symlink_metadata() {
            Ok(found) if is_stop || found.is_symlink() => {}
            Ok(found) if found.is_dir() => {
                pending.extend(
                    std::fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()),
                );
            }
            _ => report(found(&path)),
        }
    }
    stops.iter().for_each(|stop| report(found(stop.as_ref())));
}

fn found(path: &Path) -> Found {
    let uses = [(Access::WRITE_OK, Use::Write), (Access::READ_OK, Use::Read)];
    let strongest = uses.into_iter().find(|(right, _)| access(path, *right).is_ok());
    Found(path.to_string_lossy().into(), strongest.map_or(Use::None, |(_, strongest)| strongest))
}
