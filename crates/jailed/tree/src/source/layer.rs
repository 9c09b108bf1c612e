//! The upper directory of an overlay, which the sandbox may still be writing.

use std::io;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::Tree;
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use super::{Collector, is_too_deep};
use crate::difference::Difference;
use crate::paths::parent;
use crate::text::cannot;
use crate::version::{Content, Found, Version};

pub fn differences(collector: &mut Collector, top: &Path) -> io::Result<Vec<Difference>> {
    let layer = top.canonicalize().and_then(|top| Tree::open(&top)).map_err(cannot("open", top))?;
    walk(collector, &layer)?;
    add_unmarked_removals(collector)?;
    let mut list = collector.compare()?;
    // Only now is it known which files are worth a copy. The copy is what counts, should one have changed.
    for difference in list.iter_mut().filter(|difference| collector.keeps(&difference.path)) {
        let Some(size) = difference.new.content().map(|content| content.size) else { continue };
        let Some(reserved) = collector.contents.reserve(size) else { continue };
        let copy = |file: std::fs::File, _| collector.contents.add(file.take(size), reserved);
        let found =
            Found::read(&layer, &difference.path, copy).map_err(cannot("collect", &difference.path))?;
        difference.new = match found.version {
            file @ Version::File { .. } => file,
            _ => Version::Unreadable,
        };
    }
    collector.contents.layer = Some(layer);
    list.retain(|difference| !difference.new.is_met_by(&difference.old.version));
    Ok(list)
}

fn walk(collector: &mut Collector, layer: &Tree) -> io::Result<()> {
    let mut pending = vec![(PathBuf::new(), false)];
    while let Some((path, in_opaque)) = pending.pop() {
        let listed = layer.list(&path).and_then(|listing| Ok((is_opaque(&listing.directory)?, listing)));
        let (is_marked, listing) = match listed {
            Err(errno) if path.as_os_str().is_empty() => return Err(cannot("read", &layer.top)(errno)),
            Ok((is_marked, listing))
                if !listing.entries.iter().any(|(name, _)| is_too_deep(&path.join(name))) =>
            {
                (is_marked, listing)
            }
            _ => {
                collector.versions.insert(path, Version::Unreadable);
                continue;
            }
        };
        // The kernel ignores the mark on the top.
        let is_opaque = in_opaque || is_marked && !path.as_os_str().is_empty();
        for child in listing.entries.iter().map(|(name, _)| path.join(name)) {
            match read(collector, layer, &child)? {
                Found { stat: Some(stat), .. } if is_whiteout(&stat) => {
                    collector.insert(&child, Version::Absent)?
                }
                // It has left the layer since the listing.
                Found { version: Version::Absent, .. } => collector.count(&child)?,
                Found { version, .. } => {
                    pending.extend(version.is_directory().then(|| (child.clone(), is_opaque)));
                    collector.insert(&child, version)?;
                }
            }
        }
        collector.opaque.extend(is_opaque.then_some(path));
    }
    Ok(())
}

fn read(collector: &mut Collector, layer: &Tree, path: &Path) -> io::Result<Found> {
    let is_limited = !collector.wanted.unlimited.is_some_and(|selection| selection.names(path));
    let mut is_too_large = false;
    // Holes make a huge file cost its sandbox nothing, and it must not hold up the others.
    let digest = |file: std::fs::File, size: u64| {
        is_too_large = is_limited && size > collector.max_bytes - collector.bytes;
        let size = if is_too_large { 0 } else { size };
        collector.bytes += if is_limited { size } else { 0 };
        Content::of(file.take(size))
    };
    let found = Found::read(layer, path, digest).map_err(cannot("collect", path))?;
    Ok(if is_too_large { Found { version: Version::TooLarge, ..found } } else { found })
}

/// A mounted overlay does not notice that an apply gave one of its own directories a twin on the host,
/// so it leaves no whiteout for what is then removed from that directory.
fn add_unmarked_removals(collector: &mut Collector) -> io::Result<()> {
    let ledger = collector.ledger;
    for (path, _) in ledger
        .originals()
        .filter(|(path, _)| ledger.created_from_this_layer(path) && ledger.created(parent(path)))
    {
        let has_parent = collector.versions.get(parent(path)).is_some_and(Version::is_directory);
        if has_parent && !collector.versions.contains_key(path) {
            collector.insert(path, Version::Absent)?;
        }
    }
    Ok(())
}

fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == 0
}

fn is_opaque(directory: &OwnedFd) -> rustix::io::Result<bool> {
    let mut value = [0];
    match rustix::fs::fgetxattr(directory, "user.overlay.opaque", &mut value) {
        Err(Errno::NODATA | Errno::NOTSUP | Errno::RANGE) => Ok(false),
        read => read.map(|_| value == *b"y"),
    }
}
