//! How much a sandbox has written to the host's directories, where there is no quota to ask.

use std::io;
use std::path::{Path, PathBuf};

use crate::tree::{Time, Tree, a_moment_ago, changed_at};

/// Watches one directory or file. It walks the tree only after its filesystem has lost enough free space to matter.
pub struct DiskWatch {
    top: PathBuf,
    /// A single file has none.
    tree: Option<Tree>,
    since: Time,
    free_at_start: u64,
    free_at_walk: u64,
    written: u64,
    is_uncounted: bool,
    left_out: Option<&'static str>,
    slack: u64,
}

impl DiskWatch {
    pub fn start(top: &Path) -> io::Result<Self> {
        let free = free_bytes(top)?;
        Ok(Self {
            top: top.into(),
            tree: top.is_dir().then(|| Tree::open(top)).transpose()?,
            since: a_moment_ago(),
            free_at_start: free,
            free_at_walk: free,
            written: 0,
            is_uncounted: false,
            left_out: None,
            slack: 0,
        })
    }

    /// What lies in this directory at the top does not count.
    #[must_use]
    pub fn leaving_out(self, name: &'static str) -> Self {
        Self { left_out: Some(name), ..self }
    }

    /// The limit is taken to be this much higher.
    #[must_use]
    pub fn allowing(self, slack: u64) -> Self {
        Self { slack: self.slack.saturating_add(slack), ..self }
    }

    /// If more than `limit` is there already, that may stay, with a little room to run a command that removes it.
    #[must_use]
    pub fn sparing(self, limit: u64) -> Self {
        let excess = self.written.checked_sub(limit).map_or(0, |excess| excess + (1 << 20));
        self.allowing(excess)
    }

    /// Takes all that the directory holds to have been written since the start.
    #[must_use]
    pub fn counting_all(self) -> Self {
        let mut watch = Self { since: (0, 0), ..self };
        watch.written = watch.walk();
        watch.free_at_start += watch.written;
        watch
    }

    /// As [`Self::counting_all`], but the walk waits for the first check, and so does not delay a start.
    #[must_use]
    pub fn counting_all_later(self) -> Self {
        Self { since: (0, 0), is_uncounted: true, ..self }
    }

    /// How much more could be written before [`Self::exceeds`] has to look again.
    pub fn headroom(&self, limit: u64) -> u64 {
        let limit = limit.saturating_add(self.slack);
        let free = free_bytes(&self.top).unwrap_or(0);
        let at_most_written = self.written.saturating_add(self.free_at_walk.saturating_sub(free));
        limit.saturating_sub(self.free_at_start.saturating_sub(free).min(at_most_written))
    }

    /// Whether the files written since the start, and the space that the filesystem has lost, both pass `limit`.
    /// `deleted` measures the files that are still open and have no name.
    pub fn exceeds(&mut self, limit: u64, deleted: impl FnOnce() -> u64) -> bool {
        let limit = limit.saturating_add(self.slack);
        let Ok(free) = free_bytes(&self.top) else { return false };
        if std::mem::take(&mut self.is_uncounted) {
            self.written = self.walk();
            (self.free_at_start, self.free_at_walk) = (free + self.written, free);
        }
        // Space that others free must not become the sandbox's to fill.
        self.free_at_start = self.free_at_start.max(free);
        self.free_at_walk = self.free_at_walk.max(free);
        if self.free_at_start - free <= limit || self.written + (self.free_at_walk - free) <= limit {
            return false;
        }
        let written = self.walk().saturating_add(deleted());
        (self.written, self.free_at_walk) = (written.min(limit + 1), free);
        written > limit
    }

    fn walk(&self) -> u64 {
        let mut written = 0u64;
        let mut count = |above: &Path, stat: &rustix::fs::Stat| {
            if changed_at(stat) >= self.since && !self.left_out.is_some_and(|name| above.starts_with(name)) {
                written = written.saturating_add(stat.st_blocks.unsigned_abs().saturating_mul(512));
            }
        };
        match &self.tree {
            Some(tree) => _ = tree.walk(Path::new(""), |above, _, stat| count(above, stat)),
            None => rustix::fs::lstat(&self.top).iter().for_each(|stat| count(&self.top, stat)),
        }
        written
    }
}

fn free_bytes(path: &Path) -> io::Result<u64> {
    let space = rustix::fs::statvfs(path)?;
    Ok(space.f_bfree.saturating_mul(space.f_frsize))
}
