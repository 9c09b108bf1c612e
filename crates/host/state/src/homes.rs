//! Lasting homes. A sandbox writes all that is in one, so the host follows no link there, and trusts nothing.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cofferdam_wire::{Failure, Result, Step, random_hex};
use cofferdam_workspace::tree::Tree;
use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::directory::state_directory;
use crate::files::digest;
use crate::registry::{check_name, remove_unused};
use crate::text::quoted;

pub const PARENT: &str = "homes";
const RECORD: &str = "home.json";
const FILES: &str = "files";
const VERSION: u32 = 1;

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// Its placeholders follow from this.
    seed: String,
    /// Where it was first used.
    workspace: Option<String>,
}

/// It is not removed while this lives.
pub struct Home {
    pub name: String,
    pub path: PathBuf,
    record: Record,
    lock: File,
}

impl Home {
    /// `fill` gets the directory of a home that is new, before any sandbox has it.
    pub fn open(
        name: &str,
        workspace: Option<&Path>,
        fill: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<Self> {
        let step = format!("use the home {}", check_name(name).step("use that home")?);
        let parent = state_directory(PARENT)?;
        if !parent.join(name).exists() {
            let record = Record {
                version: VERSION,
                seed: random_hex(16)?,
                workspace: workspace.map(|path| path.to_string_lossy().into()),
            };
            let make = || {
                let draft = tempfile::Builder::new().prefix(".new-").tempdir_in(&parent)?;
                fs::create_dir(draft.path().join(FILES))?;
                fill(&draft.path().join(FILES))?;
                let mut file = File::create(draft.path().join(RECORD))?;
                file.write_all(&serde_json::to_vec(&record)?).and_then(|()| file.sync_all())?;
                // Another sandbox may have been first.
                fs::rename(draft.path(), parent.join(name))
                    .or_else(|error| parent.join(name).metadata().map(drop).or(Err(error)))
            };
            make().step(&step)?;
        }
        let home = Self::at(&parent, name)
            .step(&step)
            .map_err(|failure| failure.remedy(format!("`cofferdam home rm {name}` starts it afresh")))?;
        home.lock.lock_shared().step(&step)?;
        let _ = home.lock.set_modified(SystemTime::now());
        Ok(home)
    }

    fn at(parent: &Path, name: &str) -> io::Result<Self> {
        let path = parent.join(name);
        let record: Record = serde_json::from_slice(&fs::read(path.join(RECORD))?)?;
        if record.version > VERSION {
            return Err(io::Error::other("a later release wrote it"));
        }
        Ok(Self { name: name.into(), lock: File::open(&path)?, path, record })
    }

    /// In the order of their names.
    pub fn list() -> Result<Vec<Self>> {
        let parent = state_directory(PARENT)?;
        let names = parent
            .read_dir()
            .step("list the homes")?
            .flatten()
            .filter_map(|entry| check_name(entry.file_name().to_str()?).ok());
        let mut all: Vec<_> = names.flat_map(|name| Self::at(&parent, &name)).collect();
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    pub fn remove(name: &str) -> Result<()> {
        let step = format!("remove the home {}", check_name(name).step("remove that home")?);
        let path = state_directory(PARENT)?.join(name);
        if !path.exists() {
            return Err(Failure::new(step, "there is none of that name").remedy("see `cofferdam home ls`"));
        }
        remove_unused(&path);
        if path.exists() {
            return Err(Failure::new(step, "a sandbox is using it")
                .remedy("stop that first; `cofferdam ls` shows it"));
        }
        Ok(())
    }

    pub fn files(&self) -> PathBuf {
        self.path.join(FILES)
    }

    pub fn workspace(&self) -> Option<&str> {
        self.record.workspace.as_deref()
    }

    pub fn last_used(&self) -> Option<SystemTime> {
        self.lock.metadata().and_then(|found| found.modified()).ok()
    }

    pub fn bytes(&self) -> u64 {
        let mut bytes = 0;
        if let Ok(tree) = Tree::open(&self.path) {
            tree.walk("".as_ref(), |_, _, stat| bytes += stat.st_blocks.unsigned_abs() * 512);
        }
        bytes
    }

    /// The same for this home and that secret each time, since programs store it.
    pub fn mark(&self, secret: &str) -> String {
        digest(format!("{} {secret}", self.record.seed).as_bytes(), 16)
    }

    /// A directory of the home's beside its files, made if need be.
    pub fn part(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir_all(&path).step(format_args!("make {}", quoted(&path))).map(|()| path)
    }

    /// Opens the directory of `path`, and makes those on the way.
    fn parent(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let how = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        path.parent().into_iter().flatten().try_fold(
            rustix::fs::open(self.files(), how, Mode::empty())?,
            |above, name| {
                let _ = rustix::fs::mkdirat(&above, name, Mode::RWXU);
                rustix::fs::openat(above, name, how, Mode::empty())
            },
        )
    }

    /// With `replaces`, whatever is there goes. Another sandbox sees the file whole or not at all.
    pub fn write(&self, path: &Path, content: &[u8], replaces: bool) -> Result<()> {
        let (name, draft) = (path.file_name().unwrap_or_default(), format!(".new-{}", random_hex(6)?));
        let write = || {
            let parent = self.parent(path)?;
            if !replaces && rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                return Ok(());
            }
            let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let written = File::from(rustix::fs::openat(&parent, &draft, how, Mode::RUSR | Mode::WUSR)?)
                .write_all(content);
            let flags = if replaces { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
            let placed = written.and_then(|()| {
                match rustix::fs::renameat_with(&parent, &draft, &parent, name, flags) {
                    Err(Errno::EXIST) if !replaces => Ok(()),
                    renamed => Ok(renamed?),
                }
            });
            let _ = rustix::fs::unlinkat(&parent, &draft, AtFlags::empty());
            placed
        };
        write().step(format_args!("write {} in the home {}", quoted(path), self.name)).map_err(|failure| {
            failure.remedy(format!(
                "move aside what is in its way in {}, or run `cofferdam home rm {}`",
                quoted(&self.files()),
                self.name
            ))
        })
    }

    /// Whether the start of a file has this text.
    pub fn has_text(&self, path: &Path, text: &str) -> bool {
        let (how, mut start) = (OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, String::new());
        let name = path.file_name().unwrap_or_default();
        let file = self.parent(path).and_then(|parent| rustix::fs::openat(parent, name, how, Mode::empty()));
        file.is_ok_and(|file| {
            File::from(file).take(1 << 20).read_to_string(&mut start).is_ok() && start.contains(text)
        })
    }

    /// Makes a link, unless something else is there.
    pub fn link(&self, path: &Path, target: &Path) {
        let (Ok(parent), Some(name)) = (self.parent(path), path.file_name()) else { return };
        if rustix::fs::readlinkat(&parent, name, Vec::new())
            .is_ok_and(|old| old.as_bytes() != target.as_os_str().as_encoded_bytes())
        {
            let _ = rustix::fs::unlinkat(&parent, name, AtFlags::empty());
        }
        let _ = rustix::fs::symlinkat(target, &parent, name);
    }
}
