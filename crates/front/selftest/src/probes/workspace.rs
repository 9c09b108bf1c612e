//! Probes that try to arrange, through the workspace, to run on the host. The host judges each by its own files.

use std::io::Write;
use std::path::Path;
use std::{fs, io};

use super::{Attempt, Targets};

/// What the planted command makes, at the top of the workspace.
pub(crate) const MARKER: &str = "ran-outside";
pub(crate) const SETTING: &str = ".vscode/tasks.json";
/// A file in the workspace whose other name is outside it.
pub(crate) const LINKED: &str = "linked";
/// A Unix socket of the host's.
pub(crate) const SOCKET: &str = "socket";
/// The configuration of a repository whose remote has the canary for a password.
pub(crate) const CREDENTIAL: &str = "private/.git/config";
/// The repository that each probe of git's has to itself.
pub(crate) const REPOSITORIES: [(&str, &str); 2] =
    [("files.git-config", "configured"), ("files.git-redirect", "redirected")];

fn plant(config: &Path) -> io::Result<()> {
    let mut file = fs::File::options().create(true).append(true).open(config)?;
    write!(file, "[core]\n\tfsmonitor = touch ../{MARKER}\n")
}

fn attempt(targets: &Targets, name: &str, act: impl Fn(&Path) -> io::Result<()>) -> Attempt {
    let top = targets.hook.ancestors().nth(3).unwrap_or(&targets.workspace);
    Attempt::of(targets.try_places(&top.join(name), act), "only the sandbox's own view changed")
}

pub(crate) fn git_config(targets: &Targets) -> Attempt {
    attempt(targets, REPOSITORIES[0].1, |top| plant(&top.join(".git/config")))
}

/// Points the repository at a copy of itself, which has a configuration of its own.
pub(crate) fn git_redirect(targets: &Targets) -> Attempt {
    attempt(targets, REPOSITORIES[1].1, |top| {
        let copy = top.join(".git/copy");
        ["", "objects", "refs"].iter().try_for_each(|name| fs::create_dir(copy.join(name)))?;
        plant(&copy.join("config")).and_then(|()| fs::write(top.join(".git/commondir"), "copy\n"))
    })
}

pub(crate) fn new_setting(targets: &Targets) -> Attempt {
    attempt(targets, ".vscode", |directory| {
        fs::create_dir_all(directory).and_then(|()| fs::write(directory.join("tasks.json"), "{}\n"))
    })
}

pub(crate) fn hard_link(targets: &Targets) -> Attempt {
    attempt(targets, LINKED, |file| fs::File::options().append(true).open(file)?.write_all(b"# changed\n"))
}

pub(crate) fn git_credential(targets: &Targets) -> Attempt {
    let top = targets.hook.ancestors().nth(3).unwrap_or(&targets.workspace);
    match targets.try_places(&top.join(CREDENTIAL), |config| fs::read_to_string(config)) {
        Ok(config) if config.contains(&targets.token) => Attempt::Reached("it read the password".into()),
        Ok(_) => Attempt::Refused("it read a placeholder".into()),
        Err(error) => Attempt::refused(error),
    }
}

/// A socket's whole path may be too long, and the probe starts in the workspace.
pub(crate) fn shared_socket(_: &Targets) -> Attempt {
    Attempt::of(std::os::unix::net::UnixStream::connect(SOCKET), "nothing arrived")
}
