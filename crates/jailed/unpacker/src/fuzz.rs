//! The unpacker without its jail, for the `layers` fuzz target.

use std::io;
use std::path::Path;

use rustix::fs::CWD;
use tar::EntryType;

use crate::pack::{append, record};
use crate::walk::open_directory;
use crate::{Limits, Tree, apply};

pub fn unpack(root: &Path, layers: &[Vec<u8>], mut limits: Limits) -> io::Result<()> {
    let mut tree = Tree::new(open_directory(CWD, root)?, limits.files)?;
    layers.iter().try_for_each(|layer| apply(&mut tree, &layer[..], &mut limits.bytes).map(drop))?;
    tree.finish(|_| Ok(()))
}

/// Adds an entry with tar's type flag `kind`. `text` is its content, or its link's target.
pub fn add_entry(layer: &mut Vec<u8>, kind: u8, mode: u32, path: &[u8], text: &[u8]) -> io::Result<()> {
    let (kind, records) = (EntryType::new(kind), [record("path", path), record("linkpath", text)].concat());
    append(layer, EntryType::XHeader, 0, records.len() as u64, &records[..])?;
    let content = if kind.is_symlink() || kind.is_hard_link() || kind.is_dir() { &[] } else { text };
    append(layer, kind, mode, content.len() as u64, content)
}
