//! Which of the host's paths a sandbox sees, whatever its tier.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cofferdam_jail::Kind;
use cofferdam_policy::{Policy, Source, WorkspaceMode};
use cofferdam_state::{State, caller_home, quoted};
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::{Resolved, resolve, shared_repository};

use crate::spec::Spec;
use crate::system::{is_program_path, is_system_path};

/// Every path here is free of symbolic links, and is the same inside as outside.
pub struct View {
    pub workspace: Option<PathBuf>,
    /// The repository of a linked worktree or a submodule, which lies outside the workspace.
    pub repository: Option<PathBuf>,
    /// The sandbox writes to layers over those two.
    pub reviews: bool,
    /// Each shared path, and whether the host's files there are writable.
    pub shares: BTreeMap<PathBuf, bool>,
    /// The symbolic links through which shares were named, and where they lead.
    pub links: BTreeMap<PathBuf, PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// What the sandbox has of the host's `/opt` without asking.
    pub(crate) installed: BTreeMap<PathBuf, Kind>,
    /// Linked worktrees of a shared repository that are not shared themselves: where the repository keeps each one's `HEAD`
    /// and index, and where its `.git` file is.
    pub unseen_worktrees: Vec<(PathBuf, PathBuf)>,
    /// Where an earlier sandbox is likely to have written.
    pub untrusted: Vec<PathBuf>,
    /// The sandbox's private home, and the caller's.
    pub home: PathBuf,
    /// What the sandbox writes in its home stays on the host's disk.
    pub has_lasting_home: bool,
    pub caller_home: Option<PathBuf>,
    /// Where the command starts.
    pub directory: PathBuf,
}

impl View {
    /// The last two are the home and the working directory that an image gives.
    pub fn resolve(spec: &Spec, state: &State, home: Option<&Path>, directory: Option<&str>) -> Result<Self> {
        let current = std::env::current_dir();
        let mut view = Self {
            workspace: None,
            repository: None,
            reviews: spec.policy.workspace.mode == WorkspaceMode::Review,
            shares: BTreeMap::new(),
            links: BTreeMap::new(),
            hidden: Vec::new(),
            installed: BTreeMap::new(),
            untrusted: Vec::new(),
            unseen_worktrees: Vec::new(),
            home: PathBuf::new(),
            has_lasting_home: spec.policy.home.name.is_some(),
            caller_home: caller_home().and_then(|home| home.canonicalize().ok()),
            directory: PathBuf::new(),
        };
        let (mode, files) = (spec.policy.workspace.mode, &spec.policy.files);
        let workspace = match &spec.workspace {
            _ if mode == WorkspaceMode::None => None,
            Some(named) => Some(named),
            None => Some(check_unnamed(current.as_ref().step("find the current directory")?)?),
        };
        let untrusted = untrusted(&spec.policy, workspace.map(PathBuf::as_path));

        if let Some(workspace) = workspace {
            let writable = mode == WorkspaceMode::Write;
            view.share_workspace(find_share(workspace, writable, &untrusted)?, writable)?;
        }
        for (paths, writable) in [(&files.write, true), (&files.read, false)] {
            for path in paths {
                view.share(find_share(&path.0, writable, &untrusted)?, writable)?;
            }
        }
        if view.reviews && view.workspace.iter().any(|workspace| view.is_writable(workspace)) {
            return Err(Failure::new("hold the workspace's changes for review", "it is shared writable too")
                .remedy("drop that --write"));
        }
        let is_project = |path: &&PathBuf| mode != WorkspaceMode::ReadOnly && check_unnamed(path).is_ok();
        view.workspace
            .iter()
            .filter(is_project)
            .try_for_each(|path| cofferdam_state::written::mark(state, path))?;
        view.untrusted = untrusted;
        view.drop_redundant_shares();
        if spec.policy.image.is_none() && !spec.is_served {
            view.installed = crate::opt::entries(view.caller_home.as_deref());
        }

        for path in &files.hide {
            view.hide(&path.0)?;
        }
        let secrets = spec.policy.network.secret_from.iter().filter_map(|secret| match &secret.source {
            Source::File(path) => Some(path.0.clone()),
            _ => None,
        });
        let logins =
            spec.policy.network.logins.iter().filter_map(|login| Some(caller_home()?.join(&login.file.0)));
        for path in secrets.chain(logins) {
            view.hide(&path)?;
        }
        // Some of the state must be out of reach, and so should the rest, unless something shared lies among it.
        let hide_part =
            |view: &mut Self, name| state.directory(name).and_then(|_| view.hide(&state.path.join(name)));
        view.hide(&state.path).or_else(|_| {
            [
                "allowed",
                crate::packaged::DIRECTORY,
                "homes",
                "logs",
                "mirrors",
                "profiles",
                "sandboxes",
                "server",
                "warm",
                "workspaces",
                cofferdam_state::written::PARENT,
            ]
            .into_iter()
            .try_for_each(|name| hide_part(&mut view, name))
        })?;

        // Not at the caller's home: Landlock's rights are inherited, so what is shown there would be writable.
        let homes = ["/home/sandbox", "/sandbox", "/sandbox-home"].map(Path::new);
        view.home = home
            .or_else(|| homes.into_iter().find(|home| !view.shows(home)))
            .ok_or("all its places are shared")
            .step("make a private home")?
            .into();
        let current = current.ok().filter(|current| view.starts_in(current));
        view.directory = current
            .or_else(|| view.workspace.clone())
            .or(directory.map(PathBuf::from))
            .unwrap_or_else(|| view.home.clone());
        Ok(view)
    }

    /// Whether `path` is in a share and not hidden.
    pub fn shows(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.shares.contains_key(above)) && !self.hides(path)
    }

    /// Whether `path` is among the host's programs that the sandbox has without asking.
    pub fn is_installed(&self, path: &Path) -> bool {
        is_program_path(path) || path.ancestors().any(|above| self.installed.contains_key(above))
    }

    /// The innermost share that holds `path`.
    pub fn share_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|above| self.shares.contains_key(*above))
    }

    /// Whether the changes to this share await review.
    pub fn is_reviewed(&self, share: &Path) -> bool {
        self.reviews
            && self.workspace.iter().chain(&self.repository).any(|top| top == share)
            && !self.is_writable(share)
    }

    /// Whether the innermost share that holds `path` is writable.
    pub fn is_writable(&self, path: &Path) -> bool {
        path.ancestors().find_map(|above| self.shares.get(above)) == Some(&true)
    }

    /// Root's sandbox reads the system's files as any user would, which keeps `--read /etc` from its secrets.
    pub fn reads_as_owner(&self, share: &Path) -> bool {
        self.is_writable(share) || !is_system_path(share) || self.workspace.as_deref() == Some(share)
    }

    pub fn has_writable_share(&self) -> bool {
        self.shares.values().any(|writable| *writable) || self.has_lasting_home
    }

    pub fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    fn starts_in(&self, current: &Path) -> bool {
        self.shows(current) && self.workspace.as_ref().is_none_or(|workspace| current.starts_with(workspace))
    }

    fn share_workspace(&mut self, found: Resolved, writable: bool) -> Result<()> {
        if !found.path.is_dir() {
            let step = format_args!("use {} as the workspace", quoted(&found.path));
            return Err(
                Failure::new(step, "it is not a directory").remedy("share a file with --read or --write")
            );
        }
        if let Some(path) = shared_repository(&found.path) {
            self.repository = Some(path.clone());
            self.share(Resolved { path, links: Vec::new() }, writable)?;
        }
        self.workspace = Some(found.path.clone());
        self.share(found, writable)
    }

    fn share(&mut self, found: Resolved, writable: bool) -> Result<()> {
        let path = found.path;
        let step = format_args!("share {}", quoted(&path));
        if path.parent().is_none() {
            for entry in std::fs::read_dir("/").step(step)? {
                let entry = resolve(&entry.step(step)?.path()).step(step)?;
                let is_own = ["/proc", "/sys", "/dev", "/tmp"].iter().any(|own| entry.path.starts_with(own));
                if !is_own && entry.path.exists() && entry.path.parent().is_some() {
                    self.share(entry, writable)?;
                }
            }
            return Ok(());
        }
        let in_devices = path.starts_with("/dev") && !path.starts_with("/dev/shm");
        if path.starts_with("/proc") || in_devices || writable && path.starts_with("/sys") {
            return Err(Failure::new(step, "it controls the host's kernel").remedy("leave it out"));
        }
        for link in found.links {
            let target = resolve(&link).step(step)?.path;
            self.links.insert(link, target);
        }
        self.shares.insert(path, writable);
        Ok(())
    }

    /// A writable share inside another would only add a boundary that `rename` cannot cross.
    fn drop_redundant_shares(&mut self) {
        let all = self.shares.clone();
        self.shares.retain(|path, writable| {
            !(*writable && path.ancestors().skip(1).find_map(|above| all.get(above)) == Some(&true))
        });
    }

    fn hide(&mut self, path: &Path) -> Result<()> {
        let step = format_args!("hide {}", quoted(path));
        let path = resolve(path).step(step)?.path;
        if let Some(share) = self.shares.keys().chain(&self.workspace).find(|share| share.starts_with(&path))
        {
            return Err(Failure::new(step, format_args!("it holds {}, which is shared", quoted(share)))
                .remedy("drop one of the two"));
        }
        self.hidden.push(path);
        Ok(())
    }
}

fn check_unnamed(current: &PathBuf) -> Result<&PathBuf> {
    let home = caller_home().and_then(|home| home.canonicalize().ok());
    let cause = if home.is_some_and(|home| home.starts_with(current)) && current.parent().is_some() {
        "that would share your whole home directory"
    } else if is_system_path(current) && current.components().count() <= 2 {
        "that would share the system's own files"
    } else {
        return Ok(current);
    };
    let remedy = format!(
        "change to a project's directory, pass `--workspace-mode none`, or insist with `--workspace {}`",
        quoted(current)
    );
    Err(Failure::new(format_args!("use {} as the workspace", quoted(current)), cause).remedy(remedy))
}

/// Where an earlier sandbox is likely to have written.
pub fn untrusted(policy: &Policy, workspace: Option<&Path>) -> Vec<PathBuf> {
    let project = std::env::current_dir().ok().filter(|current| check_unnamed(current).is_ok());
    let written = project
        .as_deref()
        .into_iter()
        .chain(workspace)
        .chain(policy.files.write.iter().map(|path| path.0.as_path()));
    written.flat_map(Path::canonicalize).collect()
}

/// An earlier sandbox could have left a link where a later one is to be given a path. Inside an `untrusted`
/// directory, a link may only lead to reading more of that directory.
fn find_share(path: &Path, writable: bool, untrusted: &[PathBuf]) -> Result<Resolved> {
    let step = format_args!("share {}", quoted(path));
    let found = std::fs::metadata(path).and_then(|_| resolve(path)).step(step);
    let found = found.map_err(|error| error.remedy("check the path, or make it first"))?;
    let widens = |link: &&PathBuf| {
        untrusted.iter().any(|top| link.starts_with(top) && (writable || !found.path.starts_with(top)))
    };
    match found.links.iter().find(widens) {
        None => Ok(found),
        Some(link) => {
            let cause = format!("{} is a symbolic link in a directory that sandboxes write", quoted(link));
            Err(Failure::new(step, cause).remedy(format!("if you mean {}, name that", quoted(&found.path))))
        }
    }
}

pub fn check_hidden(policy: &cofferdam_policy::Policy) -> Result<()> {
    policy.files.hide.iter().try_for_each(|path| refuse_pattern("hide", &path.0))
}

/// Refuses a path that is missing and is written like a pattern: taken literally, it would guard nothing.
pub(crate) fn refuse_pattern(verb: &str, path: &Path) -> Result<()> {
    let mut missing = path.ancestors().take_while(|above| above.symlink_metadata().is_err());
    let is_pattern = |name: &[u8]| name.starts_with(b"$") || name.iter().any(|byte| b"*?[{".contains(byte));
    if missing.any(|above| is_pattern(above.file_name().unwrap_or_default().as_encoded_bytes())) {
        let cause = "it is a pattern or a variable, but only plain paths work here";
        return Err(Failure::new(format_args!("{verb} {}", quoted(path)), cause)
            .remedy("list each path, or the directory that holds them"));
    }
    Ok(())
}
