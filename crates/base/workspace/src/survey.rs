//! Finds the protected paths in a tree before a sandbox starts, and again after it has ended.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use crate::names::{
    IN_GIT_DIRECTORY, REBASE_PLAN, has_repository_shape, in_packages, is_dot_git, is_setting,
};
use crate::tree::{Time, Tree, a_moment_ago, changed_at};
use crate::{git, resolve};

/// Changes to the built-in list, as absolute paths. Those outside the surveyed tree are ignored.
#[derive(Clone, Debug, Default)]
pub struct Protection {
    pub add: Vec<PathBuf>,
    pub release: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Created,
    Changed,
    /// The gate has kept the change from the host.
    Held,
    /// The sandbox saw a held change, where the host has a newer file.
    Stale,
    /// A directory that may hold anything, since it could not be inspected.
    Unreadable,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub path: PathBuf,
    pub change: Change,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Read-only with all that it holds.
    Sealed,
    /// A git directory, which git writes to but which must stay the same directory.
    Repository,
    /// Git writes it in ordinary work, so it is only reported.
    Watched,
    Unreadable,
}

/// Enough to tell that something, or anything in it, was replaced or written.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Mark {
    role: Role,
    inode: u64,
    newest: Time,
}

/// What one directory contributes, kept so that the second scan lists only those that changed.
struct Directory {
    identity: (u64, u64, Time),
    is_git: bool,
    children: Vec<OsString>,
    protected: Vec<OsString>,
    links: Vec<OsString>,
}

/// The protected paths of one tree at one time.
pub struct Survey {
    tree: Tree,
    protection: Protection,
    directories: HashMap<OsString, Directory>,
    marks: BTreeMap<PathBuf, Mark>,
    elsewhere: BTreeSet<PathBuf>,
    sought: BTreeSet<PathBuf>,
    links: Vec<PathBuf>,
}

impl Survey {
    /// `top` must be free of symbolic links.
    pub fn take(top: &Path, protection: Protection) -> io::Result<Self> {
        let mut survey = Self {
            tree: Tree::open(top)?,
            protection,
            directories: HashMap::new(),
            marks: BTreeMap::new(),
            elsewhere: BTreeSet::new(),
            sought: BTreeSet::new(),
            links: Vec::new(),
        };
        survey.scan();
        Ok(survey)
    }

    pub fn top(&self) -> &Path {
        &self.tree.top
    }

    /// Where protected paths lead outside this tree.
    pub fn elsewhere(&self) -> impl Iterator<Item = &PathBuf> {
        self.elsewhere.iter()
    }

    /// The paths that are protected, or would be if they existed, leaving aside names that count anywhere.
    pub fn sought(&self) -> impl Iterator<Item = PathBuf> {
        self.sought.iter().cloned()
    }

    /// The git directories.
    pub fn repositories(&self) -> impl Iterator<Item = PathBuf> {
        let repositories = self.marks.iter().filter(|(_, mark)| mark.role == Role::Repository);
        repositories.map(|(path, _)| self.tree.top.join(path))
    }

    /// The symbolic links, apart from those deep in a git directory.
    pub fn links(&self) -> impl Iterator<Item = PathBuf> {
        self.links.iter().cloned()
    }

    pub fn protect(&mut self, paths: &[PathBuf]) {
        let inside: Vec<_> = paths.iter().filter(|path| path.starts_with(&self.tree.top)).cloned().collect();
        self.protection.add.extend(inside.clone());
        self.seal(inside);
    }

    /// The paths to make read-only. Package managers replace what is in `node_modules`, so that stays writable.
    pub fn locks(&self) -> impl Iterator<Item = PathBuf> {
        self.guarded()
            .filter(|(_, mark)| mark.role != Role::Repository)
            .map(|(path, _)| self.tree.top.join(path))
    }

    /// The directories that must not be renamed, or a protected path could be swapped with its parent.
    pub fn pins(&self) -> impl Iterator<Item = PathBuf> {
        let above = self
            .guarded()
            .flat_map(|(path, mark)| path.ancestors().skip(usize::from(mark.role != Role::Repository)));
        let pins: BTreeSet<_> = above.filter(|path| !path.as_os_str().is_empty()).collect();
        pins.into_iter().map(|path| self.tree.top.join(path))
    }

    fn guarded(&self) -> impl Iterator<Item = (&PathBuf, &Mark)> {
        self.marks.iter().filter(|(_, mark)| mark.role != Role::Watched).filter(|(path, _)| {
            !in_packages(path) || self.protection.add.iter().any(|added| *added == self.tree.top.join(path))
        })
    }

    /// What is new or different now. A new repository is one finding, not one for each file in it.
    pub fn review(mut self) -> Vec<Finding> {
        let before = std::mem::take(&mut self.marks);
        self.scan();
        let mut findings = Vec::new();
        for (path, mark) in &self.marks {
            let change = match (before.get(path), mark.role) {
                (Some(old), _) if old == mark => continue,
                (_, Role::Unreadable) => Change::Unreadable,
                (Some(_), _) => Change::Changed,
                (None, _) => Change::Created,
            };
            let is_new_repository = |above: &Path| {
                self.marks
                    .get(above)
                    .is_some_and(|mark| mark.role == Role::Repository && before.get(above) != Some(mark))
            };
            let is_part_of = |above: &Path| IN_GIT_DIRECTORY.iter().any(|name| above.join(name) == *path);
            if !path.ancestors().any(|above| is_part_of(above) && is_new_repository(above)) {
                findings.push(Finding { path: self.tree.top.join(path), change });
            }
        }
        findings
    }

    fn scan(&mut self) {
        let mut known = std::mem::take(&mut self.directories);
        self.links.clear();
        let settled = a_moment_ago();
        let mut sealed = self.protection.add.clone();
        let mut configs = git::ConfigReader::default();
        let mut pending = vec![PathBuf::new()];
        while let Some(path) = pending.pop() {
            let unchanged =
                |old: &Directory| self.tree.stat(&path).is_ok_and(|now| identity(&now) == old.identity);
            let directory =
                match known.remove(path.as_os_str()).filter(unchanged).map_or_else(|| self.read(&path), Ok) {
                    Ok(directory) => directory,
                    Err(Errno::NOENT) => continue,
                    Err(_) => {
                        self.mark(&path, Role::Unreadable);
                        continue;
                    }
                };
            let place = self.tree.top.join(&path);
            if directory.is_git {
                self.mark(&path, Role::Repository);
                sealed.extend(IN_GIT_DIRECTORY.iter().map(|name| place.join(name)));
                if crate::tree::read_small(&place.join(REBASE_PLAN))
                    .is_some_and(|plan| git::runs_commands(&plan))
                {
                    self.mark(&path.join(REBASE_PLAN), Role::Watched);
                }
            }
            let git_file =
                directory.protected.iter().find(|name| is_dot_git(name)).map(|name| path.join(name));
            if let Some(repository) = git_file.or_else(|| directory.is_git.then(|| path.clone())) {
                match configs.referenced_paths(&self.tree.top.join(&repository)) {
                    Some(paths) => sealed.extend(paths),
                    None => drop(self.mark(&path, Role::Unreadable)),
                }
            }
            sealed.extend(directory.protected.iter().map(|name| place.join(name)));
            self.links.extend(directory.links.iter().map(|name| place.join(name)));
            pending.extend(directory.children.iter().map(|name| path.join(name)));
            // A directory that changed just now could change again without its time moving on.
            if directory.identity.2 < settled {
                self.directories.insert(path.into(), directory);
            }
        }
        self.seal(sealed);
    }

    fn read(&self, path: &Path) -> Result<Directory, Errno> {
        let listing = self.tree.list(path)?;
        let has = |wanted: &str| listing.entries.iter().any(|(name, _)| name.eq_ignore_ascii_case(wanted));
        let is_git = path.file_name().is_some_and(is_dot_git) || has_repository_shape(has);
        let is_private = is_git && path.iter().chain(self.tree.top.file_name()).any(is_dot_git);
        let has_settings = !in_packages(path);

        let (mut children, mut protected, mut links) = (Vec::new(), Vec::new(), Vec::new());
        for (name, kind) in listing.entries {
            if has_settings && is_setting(&name) || is_dot_git(&name) && !kind.is_dir() {
                protected.push(name.clone());
            }
            if kind.is_symlink() {
                links.push(name);
            } else if kind.is_dir() && (!is_private || name == "modules" || name == "worktrees") {
                children.push(name);
            }
        }
        Ok(Directory { identity: identity(&listing.stat), is_git, children, protected, links })
    }

    /// Marks each of these absolute paths, the links that lead to it, and where the links inside it lead.
    fn seal(&mut self, mut pending: Vec<PathBuf>) {
        let mut seen = BTreeSet::new();
        while let Some(path) = pending.pop() {
            if self.is_released(&path) || !seen.insert(path.clone()) {
                continue;
            }
            // Of a path that cannot be resolved, such as a link to itself, the last part still counts.
            let places =
                resolve(&path).map_or_else(|_| vec![path], |found| [found.links, vec![found.path]].concat());
            for place in places {
                match place.strip_prefix(&self.tree.top) {
                    // A hook directory that is the whole tree cannot be sealed without sealing the work.
                    Ok(inside) if inside.as_os_str().is_empty() => {}
                    Ok(inside) => {
                        pending.extend(self.mark(inside, Role::Sealed));
                        self.sought.insert(place);
                    }
                    Err(_) => drop(self.elsewhere.insert(place)),
                }
            }
        }
        let marks = std::mem::take(&mut self.marks);
        let in_sealed = |path: &Path| {
            path.ancestors()
                .skip(1)
                .any(|above| marks.get(above).is_some_and(|mark| mark.role == Role::Sealed))
        };
        self.marks = marks
            .iter()
            .filter(|(path, _)| !in_sealed(path))
            .map(|(path, mark)| (path.clone(), *mark))
            .collect();
    }

    fn is_released(&self, path: &Path) -> bool {
        self.protection.release.iter().any(|released| path.starts_with(released))
    }

    /// Marks `path` if it exists. Returns the symbolic links inside it, if it is sealed.
    fn mark(&mut self, path: &Path, role: Role) -> Vec<PathBuf> {
        let mut links = Vec::new();
        if self.is_released(&self.tree.top.join(path))
            || self.marks.get(path).is_some_and(|mark| mark.role == role)
        {
            return links;
        }
        let mark = match self.tree.stat(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => return links,
            Err(_) => Mark { role: Role::Unreadable, inode: 0, newest: (0, 0) },
            Ok(stat) if role == Role::Repository => Mark { role, inode: stat.st_ino, newest: (0, 0) },
            Ok(stat) => {
                let mut newest = changed_at(&stat);
                if role == Role::Sealed && FileType::from_raw_mode(stat.st_mode).is_dir() {
                    self.tree.walk(path, |parent, name, stat| {
                        newest = newest.max(changed_at(stat));
                        if FileType::from_raw_mode(stat.st_mode).is_symlink() {
                            links.push(self.tree.top.join(parent).join(name));
                        }
                    });
                }
                Mark { role, inode: stat.st_ino, newest }
            }
        };
        self.marks.insert(path.into(), mark);
        links
    }
}

fn identity(stat: &Stat) -> (u64, u64, Time) {
    (stat.st_dev, stat.st_ino, changed_at(stat))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    struct Project(tempfile::TempDir, PathBuf);

    impl Project {
        fn with(files: &[&str]) -> Self {
            let temporary = tempfile::tempdir().unwrap();
            let top = temporary.path().canonicalize().unwrap();
            let project = Self(temporary, top);
            files.iter().for_each(|file| project.write(file, ""));
            project
        }

        fn write(&self, file: &str, content: &str) {
            let path = self.0.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }

        fn survey(&self) -> Survey {
            Survey::take(&self.1, Protection::default()).unwrap()
        }

        fn names(&self, paths: impl Iterator<Item = PathBuf>) -> Vec<String> {
            paths.map(|path| path.strip_prefix(&self.1).unwrap().display().to_string()).collect()
        }
    }

    #[test]
    fn finds_protected_paths_at_any_depth() {
        let project = Project::with(&[
            ".git/config",
            ".git/hooks/x",
            ".git/index",
            ".git/refs/heads/config",
            ".git/modules/m/HEAD",
            ".git/modules/m/config",
            ".git/modules/m/objects/x",
            ".git/modules/m/refs/x",
            "m/.git",
            "a/b/.VSCode/.envrc",
            "src/config",
            "node_modules/p/.vscode/x",
            "node_modules/p/.git/config",
        ]);
        let survey = project.survey();
        let locks = [".git/config", ".git/hooks", ".git/modules/m/config", "a/b/.VSCode", "m/.git"];
        assert_eq!(project.names(survey.locks()), locks);
        assert_eq!(project.names(survey.pins()), [".git", ".git/modules", ".git/modules/m", "a", "a/b", "m"]);
        assert_eq!(survey.review(), []);
    }

    #[test]
    fn follows_links_and_settings_to_the_real_hooks() {
        let project = Project::with(&["scripts/check", "scripts/other", "tools/hooks/x", ".git/hooks/x"]);
        project.write(".git/config", "[core]\nhooksPath = tools/hooks\n");
        symlink("../../scripts/check", project.1.join(".git/hooks/pre-commit")).unwrap();
        symlink("/etc/hostname", project.1.join(".envrc")).unwrap();
        symlink(".zed", project.1.join(".zed")).unwrap();
        let locks = [".envrc", ".git/config", ".git/hooks", ".zed", "scripts/check", "tools/hooks"];
        assert_eq!(project.names(project.survey().locks()), locks);
    }

    #[test]
    fn a_decoy_repository_hides_nothing_and_a_rebase_plan_counts_if_it_runs_commands() {
        let project = Project::with(&["a/.git/config", "b/.git/config"]);
        let survey = project.survey();
        ["d/HEAD", "d/objects/x", "d/refs/x", "d/.envrc"].iter().for_each(|file| project.write(file, ""));
        project.write("a/.git/rebase-merge/git-rebase-todo", "pick 1234 one\n");
        project.write("b/.git/rebase-merge/git-rebase-todo", "pick 1234 one\n x true\n");
        let found = project.names(survey.review().into_iter().map(|finding| finding.path));
        assert_eq!(found, ["b/.git/rebase-merge/git-rebase-todo", "d", "d/.envrc"]);
    }

    #[test]
    fn a_policy_adds_and_releases() {
        let project = Project::with(&[".vscode/x", ".git/config", ".git/hooks/x", "deploy.sh"]);
        let at = |names: &[&str]| names.iter().map(|name| project.1.join(name)).collect();
        let protection =
            Protection { add: at(&["deploy.sh", "later"]), release: at(&[".vscode", ".git/config"]) };
        let survey = Survey::take(&project.1, protection).unwrap();
        assert_eq!(project.names(survey.locks()), [".git/hooks", "deploy.sh"]);
        project.write("later", "");
        assert_eq!(survey.review(), [Finding { path: project.1.join("later"), change: Change::Created }]);
    }

    #[test]
    fn reports_what_is_new_in_directories_that_it_remembers() {
        let project =
            Project::with(&[".git/config", ".git/info/exclude", "a/b/file", ".idea/x", "node_modules/p/x"]);
        // Long enough for the directories to count as settled.
        std::thread::sleep(std::time::Duration::from_millis(2100));
        let survey = project.survey();
        assert!(survey.directories.contains_key(OsStr::new("a/b")));
        let made = [
            ".git/commondir",
            ".idea/x",
            "a/b/.envrc",
            "a/new/.git/config",
            "a/plain",
            "bare/HEAD",
            "bare/objects/x",
            "bare/refs/x",
            "bare/config",
            "node_modules/p/.git",
            "node_modules/p/.vscode/x",
        ];
        made.iter().for_each(|file| project.write(file, "x"));
        let findings = survey.review();
        let changed: Vec<_> = findings.iter().filter(|finding| finding.change == Change::Changed).collect();
        assert_eq!(changed, [&Finding { path: project.1.join(".idea"), change: Change::Changed }]);
        let expected = [".git/commondir", ".idea", "a/b/.envrc", "a/new/.git", "bare", "node_modules/p/.git"];
        assert_eq!(project.names(findings.into_iter().map(|finding| finding.path)), expected);
    }
}
