//! A guest's account of how its copy differs from the one that it started with.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use crate::changes::{Operation, incomplete, is_plain, read_change};
use rustix::fs::FileType;

use super::{Collector, MAX_DEPTH, is_too_deep};
use crate::contents::Location;
use crate::difference::Difference;
use crate::paths::within;
use crate::text::cannot;
use crate::version::{Content, Version};

pub fn differences(
    collector: &mut Collector,
    stream: impl Read,
    is_stored: bool,
) -> io::Result<Vec<Difference>> {
    // What is left of the limit tells the position.
    let mut stream = BufReader::new(stream).take(u64::MAX);
    let mut too_deep = BTreeSet::new();
    while let Some((whole, operation)) = read_change(&mut stream)? {
        if !is_plain(&whole) {
            return Err(cannot("collect", &whole)(incomplete()));
        }
        let path = whole.strip_prefix(&collector.host.top).map(|path| path.iter().collect::<PathBuf>());
        let path = path.ok().filter(|path| !path.as_os_str().is_empty());
        let offset = u64::MAX - stream.limit();
        let version = read_version(collector, &mut stream, path.as_deref(), operation)
            .map_err(cannot("collect", &whole))?;
        let stored = version.content().filter(|_| is_stored);
        collector
            .contents
            .locations
            .extend(stored.map(|content| (content.digest.clone(), Location::Packed(0, offset))));
        match path {
            Some(path) if !is_too_deep(&path) => collector.insert(&path, version)?,
            beyond => {
                collector.count(&whole)?;
                too_deep.extend(beyond.and_then(|path| deepest_allowed(&path)));
            }
        }
    }
    collector.versions.extend(too_deep.into_iter().map(|path| (path, Version::Unreadable)));
    add_undone(collector)?;
    add_parents(collector)?;
    collector.compare()
}

fn deepest_allowed(path: &Path) -> Option<PathBuf> {
    let start: PathBuf = path.iter().take(MAX_DEPTH).collect();
    start.ancestors().find(|above| !is_too_deep(above) && above.parent().is_some()).map(PathBuf::from)
}

fn read_version(
    collector: &mut Collector,
    stream: &mut impl Read,
    path: Option<&Path>,
    operation: Operation,
) -> io::Result<Version> {
    Ok(match operation {
        Operation::Remove => Version::Absent,
        Operation::Special => Version::Special,
        Operation::TooLarge => Version::TooLarge,
        Operation::Directory { mode } => Version::directory(mode),
        Operation::Symlink(target) if target.is_empty() || target.as_encoded_bytes().contains(&0) => {
            return Err(incomplete());
        }
        Operation::Symlink(target) => Version::Symlink(target),
        Operation::File { mode, size, .. } => {
            let content = read_content(collector, stream.take(size), path)?;
            (content.size == size).then(|| Version::file(mode, content)).ok_or_else(incomplete)?
        }
    })
}

fn read_content(
    collector: &mut Collector,
    from: io::Take<impl Read>,
    path: Option<&Path>,
) -> io::Result<Content> {
    let (size, limit) = (from.limit(), collector.max_bytes);
    collector.bytes = collector.bytes.saturating_add(size);
    // An honest guest leaves out what would pass the limit.
    if collector.bytes > limit {
        return Err(io::Error::other(format!("with it, the changes pass the limit of {limit} bytes")));
    }
    if !path.is_some_and(|path| collector.keeps(path)) {
        return Content::of(from);
    }
    match collector.contents.reserve(size) {
        Some(reserved) => collector.contents.add(from, reserved),
        None => collector.contents.spool(from, size),
    }
}

/// The guest says nothing of a path that is as it was at the start, though an apply may have changed the host's.
fn add_undone(collector: &mut Collector) -> io::Result<()> {
    let is_undone = |(path, original): &(&PathBuf, &Version)| match original {
        Version::Absent => within(&collector.versions, path).next().is_none(),
        Version::Directory { .. } => !collector.versions.contains_key(*path),
        _ => false,
    };
    let undone: Vec<_> = collector.ledger.originals().filter(is_undone).collect();
    undone.into_iter().try_for_each(|(path, original)| collector.insert(path, original.clone()))
}

/// Nor does it name the directories above a change, which the host may have lost.
fn add_parents(collector: &mut Collector) -> io::Result<()> {
    let filled = collector.versions.iter().filter(|(_, version)| !version.is_absent());
    let mut pending: Vec<PathBuf> = filled.map(|(path, _)| path.clone()).collect();
    let mut seen = HashSet::new();
    while let Some(mut path) = pending.pop() {
        if !path.pop() || collector.versions.contains_key(&path) || !seen.insert(path.clone()) {
            continue;
        }
        if collector.host.stat(&path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir()) {
            continue;
        }
        collector.insert(&path, Version::directory(0o755))?;
        pending.push(path);
    }
    Ok(())
}
