//! Becomes a command of one of the sandbox's users, for the server: a build's step, or the code interpreter.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::accounts::Account;
use crate::error::{Code, Context, Result};
use crate::service::USUAL_USER;

/// The words after it are the user, the directory, which is made if need be, and the command.
pub const ARGUMENT: &str = "__act";

/// Returns only if it fails.
pub(crate) fn run(mut words: impl Iterator<Item = OsString>) -> Result<u8> {
    let mut next = || {
        words
            .next()
            .map(|word| word.to_string_lossy().into_owned())
            .ok_or_else(|| Code::Invalid.because("too few arguments"))
    };
    let (user, directory, program) = (next()?, next()?, next()?);
    let account = Account::find(&user, USUAL_USER)?;
    let directory = account.resolve(&directory);
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    account.make_directories(&directory).cannot(format_args!("make {}", directory.display()))?;
    let mut command = Command::new(&program);
    command.args(words).envs(account.variables()).env("PWD", &directory).current_dir(directory);
    if rustix::process::geteuid().is_root() {
        // Or it could not reopen them, as /dev/stdout.
        for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
            let is_pipe = rustix::fs::fstat(stream)
                .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo());
            let _ = is_pipe.then(|| std::os::unix::fs::fchown(stream, Some(account.uid), None));
        }
        cofferdam_sys::service::start_as_user(&mut command, account.uid, account.gid, account.groups());
    }
    Err(command.exec()).cannot(format_args!("run {program}"))
}
