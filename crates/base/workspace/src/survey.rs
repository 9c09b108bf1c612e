//! Finds the protected paths in a tree, with those that links and git's configuration lead to.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::names::{IN_GIT_DIRECTORY, has_repository_shape, in_packages, is_dot_git, is_setting};
use crate::tree::Tree;
use crate::{git, resolve};

/// Changes to the built-in list, as absolute paths. Those outside the surveyed tree are ignored.
#[derive(Clone, Debug, Default)]
pub struct Protection {
    pub add: Vec<PathBuf>,
    pub release: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Protected with all that it holds.
    Sealed,
    /// A git directory, which git writes to but which must stay the same directory.
    Repository,
    /// A directory that may hold anything, since it could not be inspected.
    Unreadable,
}

/// The protected paths of one tree at one time.
pub struct Survey {
    tree: Tree,
    protection: Protection,
    marks: BTreeMap<PathBuf, Role>,
    elsewhere: BTreeSet<PathBuf>,
    sought: BTreeSet<PathBuf>,
    links: Vec<PathBuf>,
}

impl Survey {
    /// Has only what `protection` adds, and what that leads to. `top` must be free of symbolic links.
    pub fn start(top: &Path, protection: Protection) -> io::Result<Self> {
        let (marks, elsewhere, sought, links) = Default::default();
        let mut survey = Self { tree: Tree::open(top)?, protection, marks, elsewhere, sought, links };
        survey.seal(survey.protection.add.clone());
        Ok(survey)
    }

    /// As [`Self::start`], and then looks through the whole tree.
    pub fn take(top: &Path, protection: Protection) -> io::Result<Self> {
        Self::start(top, protection).map(Self::complete)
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
        let repositories = self.marks.iter().filter(|(_, role)| **role == Role::Repository);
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
            .filter(|(_, role)| **role != Role::Repository)
            .map(|(path, _)| self.tree.top.join(path))
    }

    /// The directories that must not be renamed, or a protected path could be swapped with its parent.
    pub fn pins(&self) -> impl Iterator<Item = PathBuf> {
        let above = self
            .guarded()
            .flat_map(|(path, role)| path.ancestors().skip(usize::from(*role != Role::Repository)));
        let pins: BTreeSet<_> = above.filter(|path| !path.as_os_str().is_empty()).collect();
        pins.into_iter().map(|path| self.tree.top.join(path))
    }

    fn guarded(&self) -> impl Iterator<Item = (&PathBuf, &Role)> {
        self.marks.iter().filter(|(path, _)| {
            !in_packages(path) || self.protection.add.iter().any(|added| *added == self.tree.top.join(path))
        })
    }

    #[must_use]
    pub fn complete(mut self) -> Self {
        let (mut sealed, mut configs, mut pending) =
            (Vec::new(), git::ConfigReader::default(), vec![PathBuf::new()]);
        while let Some(path) = pending.pop() {
            let entries = match self.tree.list(&path) {
                Ok(listing) => listing.entries,
                Err(Errno::NOENT) => continue,
                Err(_) => {
                    self.mark(&path, Role::Unreadable);
                    continue;
                }
            };
            let place = self.tree.top.join(&path);
            let has = |wanted: &str| entries.iter().any(|(name, _)| name.eq_ignore_ascii_case(wanted));
            let is_git = path.file_name().is_some_and(is_dot_git) || has_repository_shape(has);
            let is_private = is_git && path.iter().chain(self.tree.top.file_name()).any(is_dot_git);
            let (has_settings, mut repository) = (!in_packages(&path), is_git.then(|| place.clone()));
            if is_git {
                self.mark(&path, Role::Repository);
                sealed.extend(IN_GIT_DIRECTORY.iter().map(|name| place.join(name)));
            }
            for (name, kind) in entries {
                let is_pointer = is_dot_git(&name) && !kind.is_dir();
                if is_pointer {
                    repository = Some(place.join(&name));
                }
                if is_pointer || has_settings && is_setting(&name) {
                    sealed.push(place.join(&name));
                }
                if kind.is_symlink() {
                    self.links.push(place.join(name));
                } else if kind.is_dir() && (!is_private || name == "modules" || name == "worktrees") {
                    pending.push(path.join(name));
                }
            }
            match repository.map(|repository| configs.referenced_paths(&repository)) {
                Some(None) => drop(self.mark(&path, Role::Unreadable)),
                named => sealed.extend(named.into_iter().flatten().flatten()),
            }
        }
        self.seal(sealed);
        self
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
        let in_sealed =
            |path: &Path| path.ancestors().skip(1).any(|above| marks.get(above) == Some(&Role::Sealed));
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
        if self.is_released(&self.tree.top.join(path)) || self.marks.get(path) == Some(&role) {
            return links;
        }
        match self.tree.stat(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => return links,
            Err(_) => self.marks.insert(path.into(), Role::Unreadable),
            Ok(_) => self.marks.insert(path.into(), role),
        };
        if role == Role::Sealed {
            self.tree.walk(path, |parent, name, stat| {
                if FileType::from_raw_mode(stat.st_mode).is_symlink() {
                    links.push(self.tree.top.join(parent).join(name));
                }
            });
        }
        links
    }
}

#[cfg(test)]
mod tests {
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
    fn a_decoy_repository_hides_nothing() {
        let project = Project::with(&["d/HEAD", "d/objects/x", "d/refs/x", "d/.envrc"]);
        assert_eq!(project.names(project.survey().locks()), ["d/.envrc"]);
    }

    #[test]
    fn a_policy_adds_and_releases() {
        let project = Project::with(&[".vscode/x", ".git/config", ".git/hooks/x", "deploy.sh"]);
        let at = |names: &[&str]| names.iter().map(|name| project.1.join(name)).collect();
        let protection =
            Protection { add: at(&["deploy.sh", "later"]), release: at(&[".vscode", ".git/config"]) };
        let survey = Survey::take(&project.1, protection).unwrap();
        assert_eq!(project.names(survey.locks()), [".git/hooks", "deploy.sh"]);
        assert!(project.names(survey.sought()).contains(&"later".into()));
    }
}
