//! Changes as a person reads them.

mod binary;
mod hunks;
mod patch;
mod stat;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_workspace::names::{has_repository_shape, is_dot_git};
use cofferdam_workspace::tree::Tree;
use hunks::Comparer;
use serde::{Deserialize, Serialize};

use crate::contents::Contents;
use crate::difference::Difference;
use crate::ignore::Rules;
use crate::judge::guarded_in_git;
use crate::paths::Selection;
use crate::text::cannot;
use crate::version::{Version, open_file};
use crate::{Hold, encoding};

/// A larger file is taken as binary, and never held in memory.
const MAX_TEXT_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// What `git apply` takes.
    #[default]
    Patch,
    /// A patch that is safe to look at on a terminal, and only for that.
    Escaped,
    /// A line for each change, and their sum. It is safe for a terminal.
    Stat,
    /// Nothing is written.
    List,
}

impl Form {
    pub fn is_patch(self) -> bool {
        matches!(self, Self::Patch | Self::Escaped)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// Relative to the top. None means all.
    #[serde(with = "encoding::list")]
    pub paths: Vec<PathBuf>,
    pub form: Form,
    /// Whether changes that git ignores are shown, and not summed up.
    pub shows_ignored: bool,
}

/// Which side of a diff the host's files are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Host {
    Old,
    New,
}

/// The changes in one directory that git ignores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ignored {
    pub added: usize,
    pub modified: usize,
    pub deleted: usize,
}

impl std::fmt::Display for Ignored {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let counts = [(self.added, "added"), (self.modified, "modified"), (self.deleted, "deleted")];
        let parts =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, how)| format!("{count} {how}"));
        out.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Added,
    Modified,
    Deleted,
    Renamed {
        #[serde(with = "encoding::one")]
        from: PathBuf,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the top.
    #[serde(with = "encoding::one")]
    pub path: PathBuf,
    pub kind: Kind,
    /// What a plain `apply` would hold it back for. A tree that is held, and not named, is one change.
    pub held: Option<Hold>,
    /// A patch has no place for what is in `.git`, for directories, or for most permission bits.
    pub in_patch: bool,
    /// Lines, counted only for what is shown.
    pub insertions: usize,
    pub deletions: usize,
    pub is_binary: bool,
    /// False for what is only listed as held.
    is_shown: bool,
    /// Named, protected and within `.git`: shown in the patch, but as a comment.
    pub is_remark: bool,
    /// Git ignores it, so it is only counted.
    pub is_ignored: bool,
    #[serde(skip)]
    old: Version,
    #[serde(skip)]
    new: Version,
}

impl Change {
    fn new(path: &Path, old: Version, new: Version, held: Option<Hold>) -> Self {
        let kind = match (old.is_leaf(), new.is_leaf()) {
            _ if old.is_absent() => Kind::Added,
            _ if new.is_absent() => Kind::Deleted,
            (false, true) if old.is_directory() => Kind::Added,
            (true, false) if new.is_directory() => Kind::Deleted,
            _ => Kind::Modified,
        };
        let (in_patch, is_binary, is_shown, is_remark, is_ignored) = Default::default();
        Self {
            path: path.into(),
            kind,
            held,
            in_patch,
            insertions: 0,
            deletions: 0,
            is_binary,
            is_shown,
            is_remark,
            is_ignored,
            old,
            new,
        }
    }

    fn shown(difference: &Difference, is_in_git: bool) -> Self {
        let Difference { path, old, new, waived, .. } = difference;
        let held = waived.clone().or(new.is_set_id().then_some(Hold::SetId));
        let mut change = Self::new(path, old.version.clone(), new.applied(), held);
        let shows = patch::can_show(&change.old, &change.new);
        let is_guarded =
            || path.ancestors().any(|above| path.strip_prefix(above).ok().and_then(guarded_in_git).is_some());
        change.is_shown = true;
        // Or `git apply` would overwrite the host's edit.
        let is_conflict = *waived == Some(Hold::Conflict);
        change.in_patch = shows && !is_in_git && !is_conflict;
        let takes_commands = || path.file_name().is_some_and(is_dot_git) || new.is_symlink() || is_guarded();
        change.is_remark = shows && if is_in_git { takes_commands() } else { is_conflict };
        change
    }

    fn old_path(&self) -> &Path {
        if let Kind::Renamed { from } = &self.kind { from } else { &self.path }
    }
}

/// It reads the host and the sandbox's frozen files again as it is written, and fails if either has changed.
pub struct Diff {
    /// In path order. A directory that comes or goes with its contents is left out.
    pub changes: Vec<Change>,
    /// By directory.
    pub ignored: Vec<(PathBuf, Ignored)>,
    form: Form,
    host: Tree,
    side: Host,
    /// The top is itself a git directory.
    is_repository: bool,
    contents: Contents,
}

/// Whether it is at or within a `.git`, where `git apply` refuses to write.
fn is_in_git(path: &Path) -> bool {
    path.iter().any(is_dot_git)
}

impl Diff {
    pub(crate) fn new(
        host: Tree,
        contents: Contents,
        judged: &[Difference],
        request: &Request,
        side: Host,
    ) -> io::Result<Self> {
        let is_repository = has_repository_shape(|name| host.stat(name.as_ref()).is_ok());
        let mut changes = BTreeMap::new();
        for difference in judged {
            let Difference { path, old, new, .. } = difference;
            match &difference.held {
                None if difference.is_implied => {}
                None => {
                    drop(changes.insert(path, Change::shown(difference, is_repository || is_in_git(path))))
                }
                Some((root, hold)) if root == path => {
                    changes.insert(
                        root,
                        Change::new(root, old.version.clone(), new.clone(), Some(hold.clone())),
                    );
                }
                Some((root, hold)) => drop(changes.entry(root).or_insert_with(|| {
                    Change::new(root, Version::Unreadable, Version::Unreadable, Some(hold.clone()))
                })),
            }
        }
        let mut changes: Vec<_> = changes.into_values().collect();
        let mut diff = Self {
            changes: Vec::new(),
            ignored: Vec::new(),
            form: request.form,
            host,
            side,
            is_repository,
            contents,
        };
        if !request.shows_ignored {
            let mut rules = Rules::default();
            // The sandbox has written the host's, and must not hide a change by that.
            let is_rules = |change: &&Change| {
                side == Host::New
                    && (change.path.ends_with(".gitignore") || change.path.ends_with("info/exclude"))
            };
            for change in changes.iter().filter(is_rules) {
                let earlier = if change.is_shown { diff.sides(change)[0].text()? } else { None };
                rules.earlier.insert(change.path.clone(), earlier.unwrap_or_default());
            }
            diff.ignored = sum_up(&mut changes, &diff.host, rules, &Selection::new(&request.paths)?);
        }
        let mut changes = pair_renames(changes);
        let mut comparer = Comparer::default();
        let is_counted =
            |change: &&mut Change| request.form == Form::Stat && (change.in_patch || change.is_remark);
        for change in changes.iter_mut().filter(is_counted) {
            let [old, new] = diff.sides(change);
            if old.is_same_content(&new) {
                continue;
            }
            match old.text()?.zip(new.text()?) {
                Some((old, new)) => {
                    (change.deletions, change.insertions) = comparer.compare(&old, &new).counts()
                }
                None => change.is_binary = true,
            }
        }
        diff.changes = changes;
        Ok(diff)
    }

    /// Writes it in the form that was asked for.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match self.form {
            Form::Patch | Form::Escaped => patch::write(self, out, self.form == Form::Escaped),
            Form::Stat => stat::write(self, out),
            Form::List => Ok(()),
        }
    }

    fn sides<'a>(&'a self, change: &'a Change) -> [Side<'a>; 2] {
        [
            Side {
                diff: self,
                path: change.old_path(),
                version: &change.old,
                is_host: self.side == Host::Old,
            },
            Side { diff: self, path: &change.path, version: &change.new, is_host: self.side == Host::New },
        ]
    }
}

/// Takes out of the patch what git ignores, and counts it. A named path stays, and so does a file that would be alone in its line.
fn sum_up(
    changes: &mut [Change],
    host: &Tree,
    mut rules: Rules,
    selection: &Selection,
) -> Vec<(PathBuf, Ignored)> {
    let mut groups = BTreeMap::<_, Vec<&mut Change>>::new();
    let is_plain = |change: &&mut Change| {
        change.is_shown
            && change.held.is_none()
            && !change.is_remark
            && !is_in_git(&change.path)
            && !selection.names(&change.path)
    };
    for change in changes.iter_mut().filter(is_plain) {
        if let Some(directory) = rules.ignored_in(host, &change.path)
            && (change.kind == Kind::Added || rules.is_untracked(host, &change.path))
        {
            groups.entry(directory).or_default().push(change);
        }
    }
    groups.retain(|_, group| group.len() > 1);
    let count = |(directory, group): (PathBuf, Vec<&mut Change>)| {
        let mut ignored = Ignored::default();
        for change in group {
            (change.is_ignored, change.in_patch) = (true, false);
            match change.kind {
                Kind::Added => ignored.added += 1,
                Kind::Deleted => ignored.deleted += 1,
                _ => ignored.modified += 1,
            }
        }
        (directory, ignored)
    };
    groups.into_iter().map(count).collect()
}

/// Joins the removal and the addition of the same content.
fn pair_renames(mut changes: Vec<Change>) -> Vec<Change> {
    let is_plain = |change: &Change| change.in_patch && change.held.is_none();
    let mut removed: HashMap<_, VecDeque<_>> = HashMap::new();
    for change in changes.iter().filter(|change| is_plain(change) && change.new.is_absent()) {
        if let Some(content) = change.old.content().filter(|content| content.size > 0) {
            removed.entry(content.clone()).or_default().push_back((change.path.clone(), change.old.clone()));
        }
    }
    let mut moved = HashSet::new();
    for change in changes.iter_mut().filter(|change| is_plain(change) && change.old.is_absent()) {
        if let Some((from, old)) =
            change.new.content().and_then(|content| removed.get_mut(content)?.pop_front())
        {
            moved.insert(from.clone());
            (change.kind, change.old) = (Kind::Renamed { from }, old);
        }
    }
    changes.retain(|change| !moved.contains(&change.path));
    changes
}

/// The content before or after a change. That of a link is its target.
#[derive(Clone, Copy)]
struct Side<'a> {
    diff: &'a Diff,
    path: &'a Path,
    version: &'a Version,
    is_host: bool,
}

impl Side<'_> {
    fn size(&self) -> u64 {
        match self.version {
            Version::File { content, .. } => content.size,
            Version::Symlink(target) => target.len() as u64,
            _ => 0,
        }
    }

    fn is_same_content(&self, other: &Self) -> bool {
        self.version.content().is_some() && self.version.content() == other.version.content()
    }

    fn copy(&self, out: &mut dyn Write) -> io::Result<()> {
        let copied = match self.version {
            Version::File { content, .. } if self.is_host => open_file(&self.diff.host, self.path)
                .map_err(io::Error::from)
                .and_then(|(file, _)| content.copy_checked(file, out)),
            Version::File { content, .. } => self.diff.contents.copy(self.path, content, out),
            Version::Symlink(target) => out.write_all(target.as_bytes()),
            _ => Ok(()),
        };
        copied.map_err(cannot("show", self.path))
    }

    /// Nothing if it is binary.
    fn text(&self) -> io::Result<Option<Vec<u8>>> {
        if self.size() > MAX_TEXT_BYTES {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        self.copy(&mut bytes)?;
        Ok(Some(bytes).filter(|bytes| !bytes.contains(&0)))
    }
}
