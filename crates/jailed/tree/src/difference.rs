//! One path at which the sandbox and the host differ.

use std::path::{Path, PathBuf};

use crate::Hold;
use crate::paths::parent;
use crate::version::{Found, Version};

#[derive(Clone)]
pub struct Difference {
    pub path: PathBuf,
    /// What the host has now.
    pub old: Found,
    pub new: Version,
    /// What the host had when a diff froze this.
    pub seen: Option<Version>,
    /// A directory that comes or goes with what it holds, and so is not listed or counted.
    pub is_implied: bool,
    /// Why it is held, and the path under which that is reported.
    pub held: Option<(PathBuf, Hold)>,
    /// A hold that naming the path has lifted.
    pub waived: Option<Hold>,
}

impl Difference {
    pub fn between(path: PathBuf, old: Found, new: Version) -> Option<Self> {
        let differs = !new.is_met_by(&old.version);
        differs.then_some(Self { path, old, new, seen: None, is_implied: false, held: None, waived: None })
    }

    pub fn makes_directory(&self) -> bool {
        self.new.is_directory() && !self.old.version.is_directory()
    }

    pub fn removes_directory(&self) -> bool {
        self.old.version.is_directory() && !self.new.is_directory()
    }
}

/// This and what follows take a list in path order.
pub fn mark_implied(list: &mut [Difference]) {
    for index in 1..list.len() {
        let holds_next = list[index].path.starts_with(&list[index - 1].path);
        let this = &mut list[index - 1];
        let comes = this.old.version.is_absent() && this.new.is_directory();
        this.is_implied = holds_next && (comes || this.removes_directory() && this.new.is_absent());
    }
}

pub fn position(list: &[Difference], path: &Path) -> Option<usize> {
    list.binary_search_by(|difference| difference.path.as_path().cmp(path)).ok()
}

pub fn find<'a>(list: &'a [Difference], path: &Path) -> Option<&'a Difference> {
    position(list, path).map(|index| &list[index])
}

/// Those at and beneath `top`.
pub fn at_or_beneath<'a>(list: &'a [Difference], top: &Path) -> &'a [Difference] {
    let rest = &list[list.partition_point(|difference| difference.path.as_path() < top)..];
    &rest[..rest.partition_point(|difference| difference.path.starts_with(top))]
}

/// Holds what needs a held change: the contents of a directory that is not made, and the removal of one that
/// is not emptied.
pub fn spread(list: &mut [Difference]) {
    for index in 0..list.len() {
        let above = position(list, parent(&list[index].path)).map(|above| &list[above]);
        let is_missing = |above: &&Difference| !above.old.version.is_directory();
        if let Some(held) = above.filter(is_missing).and_then(|above| above.held.clone()) {
            list[index].held = Some(held);
        }
    }
    for index in (0..list.len()).rev() {
        let Some((root, hold)) = list[index].held.clone() else { continue };
        let Some(above) = position(list, parent(&list[index].path)) else { continue };
        let above = &mut list[above];
        if above.removes_directory() && above.held.is_none() {
            let root = if above.is_implied { root } else { above.path.clone() };
            above.held = Some((root, hold));
        }
    }
}
