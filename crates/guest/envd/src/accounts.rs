//! Accounts, read afresh from `/etc/passwd` and `/etc/group` because commands may add some.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread;

use crate::error::{Code, Context, Result};

const LARGEST_TABLE: u64 = 4 << 20;

/// A file of colon-separated rows that begin with a name, a password and an id.
pub(crate) struct Table(String);

impl Table {
    pub fn users() -> Self {
        Self::read("/etc/passwd")
    }

    pub fn groups() -> Self {
        Self::read("/etc/group")
    }

    fn read(path: &str) -> Self {
        let mut bytes = Vec::new();
        if let Ok(file) = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
            let _ = File::from(file).take(LARGEST_TABLE).read_to_end(&mut bytes);
        }
        Self(String::from_utf8_lossy(&bytes).into())
    }

    /// Each row's name, id and further fields.
    fn rows(&self) -> impl Iterator<Item = (&str, u32, std::str::Split<'_, char>)> {
        self.0.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some((fields.next()?, id(fields.nth(1)?)?, fields))
        })
    }

    pub fn name_of(&self, id: u32) -> String {
        self.rows().find(|row| row.1 == id).map_or_else(|| id.to_string(), |row| row.0.into())
    }

    fn account(&self, wanted: &str) -> Option<Account> {
        let (name, uid, mut fields) = self.rows().find(|row| row.0 == wanted)?;
        let (gid, home) = (id(fields.next()?)?, Path::new("/").join(fields.nth(1)?));
        let shell = fields.next().filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh").into();
        Some(Account { name: name.into(), uid, gid, home, shell, is_named: false })
    }
}

/// The largest number is no id: to the kernel it means "unchanged".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[derive(Clone)]
pub(crate) struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    pub shell: String,
    /// The request asked for this user, and did not leave that to the default.
    pub is_named: bool,
}

impl Account {
    /// The account called `name`, if the service can act as it. Without root, `default` names the service's own.
    pub fn find(name: &str, default: &str) -> Result<Self> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let own = |home| Self { name: name.into(), uid, gid, home, shell: "/bin/sh".into(), is_named: false };
        match Table::users().account(name) {
            Some(account) if uid == 0 => Ok(account),
            None if uid == 0 && name == "root" => Ok(own("/root".into())),
            Some(account) if account.uid == uid => Ok(Self { gid, ..account }),
            _ if uid != 0 && name == default => {
                Ok(own(std::env::var_os("HOME").unwrap_or("/".into()).into()))
            }
            Some(_) => Err(Code::Unauthenticated.because(format_args!(
                "cannot act as '{name}': this sandbox runs without root, and has only the user '{default}'"
            ))),
            None => Err(Code::Unauthenticated.because(format_args!("the sandbox has no user '{name}'"))),
        }
    }

    pub fn variables(&self) -> [(&str, &std::ffi::OsStr); 3] {
        [("HOME", self.home.as_ref()), ("USER", self.name.as_ref()), ("LOGNAME", self.name.as_ref())]
    }

    pub fn groups(&self) -> Vec<u32> {
        let table = Table::groups();
        let joined = table.rows().filter_map(|(_, gid, mut fields)| {
            (gid != self.gid && fields.next()?.split(',').any(|member| member == self.name)).then_some(gid)
        });
        std::iter::once(self.gid).chain(joined).collect()
    }

    /// Does `work` on files. A user who was named has only their own rights. Otherwise they are the service's, as in E2B,
    /// whose programs write anywhere without naming one.
    pub fn with_rights<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if !self.is_named || self.uid == 0 || !geteuid().is_root() {
            return work();
        }
        let (runtime, step) = (tokio::runtime::Handle::current(), format!("act as {}", self.name));
        // Linux keeps ids for each thread, and this one ends with the work.
        let act = || {
            let _entered = runtime.enter();
            self.become_on_this_thread().cannot(&step).and_then(|()| work())
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, act).cannot(&step)?;
            thread.join().map_err(|_| Code::Internal.because("the call panicked"))?
        })
    }

    fn become_on_this_thread(&self) -> io::Result<()> {
        let groups: Vec<_> = self.groups().into_iter().map(Gid::from_raw).collect();
        // A user namespace may refuse these, as it does for a command.
        let _ = thread::set_thread_groups(&groups).or_else(|_| thread::set_thread_groups(&[]));
        thread::set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
        thread::set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
        let none = thread::CapabilitySet::empty();
        Ok(thread::set_capabilities(
            None,
            thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?)
    }

    /// Makes `path` absolute, from the home directory, and removes `.` and `..`.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = Path::new(path);
        let mut resolved = PathBuf::new();
        for component in self.home.join(path.strip_prefix("~").unwrap_or(path)).components() {
            match component {
                Component::ParentDir => drop(resolved.pop()),
                other => resolved.push(other),
            }
        }
        resolved
    }

    /// Creates `path` and its missing parents, for this account where the filesystem keeps owners.
    pub fn make_directories(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
        for directory in missing.into_iter().rev() {
            match fs::create_dir(directory) {
                Ok(()) => drop(chown(directory, Some(self.uid), Some(self.gid))),
                Err(_) if directory.is_dir() => {}
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidInput,
                        "a file is in a directory's place",
                    ));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// An unpacked image may have lost its owners.
    pub fn claim_home(&self) -> io::Result<()> {
        self.make_directories(&self.home)?;
        if self.uid != 0 && self.home.parent().is_some() && self.home.metadata()?.uid() == 0 {
            chown(&self.home, Some(self.uid), Some(self.gid))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_start_at_home() {
        let table = Table("broken\nuser:x:1000:100::/home/user:/bin/bash\n".into());
        let user = table.account("user").unwrap();
        assert_eq!((user.uid, user.gid, table.name_of(7)), (1000, 100, "7".into()));
        for (path, resolved) in [("a/./b/", "/home/user/a/b"), ("~/a", "/home/user/a"), ("/../x/../y", "/y")]
        {
            assert_eq!(user.resolve(path).to_str(), Some(resolved));
        }
    }
}
