//! `cofferdam backup` and `cofferdam restore`. `docs/serve.md` gives the format.
//!
//! Snapshots never change, so a backup first links them into a directory of its own, beside a copy of the database.
//! Tenants then go on deleting and resuming while that is written out.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cofferdam_archive::{Fidelity, Packer, Unpacker};
use cofferdam_state::registry::{Folder, remove_tree, remove_unused};
use cofferdam_state::snapshot::PAUSED;
use cofferdam_state::{Depth, state_directory, state_path};
use cofferdam_supervisor::Handle;
use cofferdam_wire::{ErrorKind, Failure, Result, Step, random_hex};

use crate::records::{Facts, Snapshot, State, is_tenants};
use crate::store::{self, Store, Table};

/// A backup's first line, before its version.
const MAGIC: &str = "cofferdam backup ";
const VERSION: &str = "1\n";
/// The parts of the state directory that a backup has, in the order in which a restore puts them in place.
const PARTS: [&str; 5] = ["images", "kernels", "logs", "sandboxes", "server"];
/// Before an image's digest, the name of its tree in a backup.
const TREE: &str = "tree-";
/// A sandbox may be paused or resumed between a look at it and its capture.
const TRIES: usize = 4;

#[derive(Default)]
pub struct Contents {
    pub keys: usize,
    pub sandboxes: usize,
    pub snapshots: usize,
    /// What could not be saved, and why.
    pub omissions: Vec<Failure>,
}

impl Contents {
    fn of(store: &Store) -> Result<Self> {
        Ok(Self {
            keys: cofferdam_api::Keys::keys(store)?.len(),
            sandboxes: store.all::<Facts>(Table::Sandboxes)?.len(),
            snapshots: store.all::<Snapshot>(Table::Snapshots)?.len(),
            omissions: Vec::new(),
        })
    }
}

/// A locked directory in the state directory. Dropping it removes it, and so does the next one if this process dies.
struct Staging {
    path: PathBuf,
    _lock: File,
}

/// Removes what a backup or a restore that was killed has left. Returns the directory that they work in, and its lock.
pub(crate) fn sweep() -> Result<(PathBuf, File)> {
    let (parent, step) = (state_directory("backup-work")?, "clear what a backup has left");
    let turn = File::open(&parent).and_then(|turn| turn.lock().map(|()| turn)).step(step)?;
    for stale in fs::read_dir(&parent).step(step)?.flatten() {
        remove_unused(&stale.path());
    }
    Ok((parent, turn))
}

fn check_untainted(step: &str) -> Result<()> {
    cofferdam_advisory::taint::list(&state_path()?)?.is_empty().then_some(()).ok_or_else(|| {
        Failure::new(step, "the host is tainted, so nothing on it can be trusted")
            .remedy("use a backup from before that; `cofferdam doctor` says when it was")
    })
}

impl Staging {
    fn new() -> Result<Self> {
        let ((parent, _turn), step) = (sweep()?, "make a directory to work in");
        let path = parent.join(random_hex(6)?);
        let lock = make_directory(&path)
            .and_then(|()| File::open(&path))
            .and_then(|lock| lock.lock().map(|()| lock));
        Ok(Self { _lock: lock.step(step)?, path })
    }

    fn folder(&self, sandbox: &str) -> Folder {
        Folder { path: self.path.join("sandboxes").join(sandbox) }
    }

    /// Links the snapshot in `from`, unless one of that name is here.
    fn link(&self, handle: &Handle, from: &Path, name: &str) -> Result<()> {
        let (folder, mut record) = (self.folder(handle.id()), handle.folder().read()?);
        let place = folder.snapshots().join(name);
        if place.exists() {
            return Ok(());
        }
        let link = || {
            // Whoever removes a snapshot waits for this lock, and then renames it.
            let lock = File::open(from)?;
            lock.lock_shared()?;
            make_directory(&place)?;
            fs::read_dir(from)?.try_for_each(|part| {
                let part = part?;
                fs::hard_link(part.path(), place.join(part.file_name()))
            })
        };
        if let Err(error) = link() {
            let _ = remove_tree(&place);
            return Err(Failure::new(format_args!("link the snapshot {name} of {}", handle.id()), error));
        }
        record.ended.get_or_insert_with(|| "stopped".into());
        folder.write(&record, false)
    }

    /// Links every snapshot and template that exists now.
    fn link_all(&self) -> Result<()> {
        for handle in Handle::list()?.0.iter().filter(|handle| handle.tenant().is_some()) {
            for listed in handle.snapshots().iter().filter(|listed| is_tenants(&listed.name)) {
                let from = handle.folder().snapshots().join(&listed.name);
                self.link(handle, &from, &listed.name)
                    .or_else(|failure| if from.exists() { Err(failure) } else { Ok(()) })?;
            }
        }
        Ok(())
    }

    /// Takes what the sandbox's pause has saved, or else its files as they are. Returns false if it has ended.
    fn capture(&self, id: &str) -> Result<bool> {
        let handle = match Handle::find(id) {
            Err(failure) if failure.kind() == ErrorKind::NotFound => return Ok(false),
            found => found?.delegated(),
        };
        let state = handle.inspect()?["state"].take();
        match handle.paused_snapshot().filter(|_| state == "stopped" || state == "paused") {
            Some(saved) => self.link(&handle, &handle.folder().snapshots().join(saved.name), PAUSED)?,
            None if state == "stopped" && !handle.is_alive()? => return Ok(false),
            None => handle.with_snapshot(Depth::FilesOnly, |taken| self.link(&handle, taken, PAUSED))?,
        }
        Ok(true)
    }

    /// Makes the copy of the database agree with the snapshots that are here.
    fn fill(&self, live: &Store) -> Result<Contents> {
        let (server, step) = (self.path.join("server"), "gather the backup");
        make_directory(&server).and_then(|()| make_directory(&self.path.join("sandboxes"))).step(step)?;
        // A snapshot that the copy lists was there just before it, or is there just after, unless it lived only an instant.
        self.link_all()?;
        live.copy_to(&server.join(store::FILE))?;
        self.link_all()?;

        let (copy, mut omissions, mut wanted) = (Store::open_to_serve(&server)?, Vec::new(), BTreeSet::new());
        for mut facts in copy.all::<Facts>(Table::Sandboxes)? {
            let mut captured = self.capture(&facts.id);
            for _ in 1..TRIES {
                captured = captured.or_else(|_| {
                    std::thread::sleep(std::time::Duration::from_millis(200));
                    self.capture(&facts.id)
                });
            }
            if captured != Ok(true) {
                let sandbox = format!("back up the sandbox {} of {}", facts.id, facts.build.tenant);
                omissions.extend(captured.step(sandbox).err());
                copy.delete(Table::Sandboxes, &facts.id)?;
                continue;
            }
            if std::mem::replace(&mut facts.state, State::Stored) == State::Running {
                (facts.is_displaced, facts.retained_since) = (true, Some(SystemTime::now()));
            }
            copy.put_lightly(Table::Sandboxes, &facts.id, &facts)?;
            wanted.insert(self.folder(&facts.id).snapshots().join(PAUSED));
        }
        for snapshot in copy.all::<Snapshot>(Table::Snapshots)? {
            let place = self.folder(&snapshot.sandbox).snapshots().join(&snapshot.id);
            if place.exists() {
                wanted.insert(place);
                continue;
            }
            if state_directory("sandboxes")?
                .join(&snapshot.sandbox)
                .join("snapshots")
                .join(&snapshot.id)
                .exists()
            {
                let step = format!("back up {} of {}", snapshot.id, snapshot.build.tenant);
                omissions.push(
                    Failure::new(step, "its sandbox's record cannot be read").remedy("see `cofferdam ls`"),
                );
            }
            copy.delete(Table::Snapshots, &snapshot.id)?;
        }
        for folder in fs::read_dir(self.path.join("sandboxes")).step(step)?.flatten() {
            let snapshots =
                fs::read_dir(Folder { path: folder.path() }.snapshots()).into_iter().flatten().flatten();
            for unlisted in snapshots.filter(|snapshot| !wanted.contains(&snapshot.path())) {
                remove_tree(&unlisted.path()).step(step)?;
            }
        }
        [Table::Steps, Table::Published].into_iter().try_for_each(|table| copy.clear(table))?;
        crate::orders::forget_drain(&copy)?;
        Ok(Contents { omissions, ..Contents::of(&copy)? })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = remove_tree(&self.path);
    }
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn is_backup(file: &mut impl Read) -> bool {
    let mut start = [0; MAGIC.len()];
    file.read_exact(&mut start).is_ok() && start == MAGIC.as_bytes()
}

/// Writes a backup, which takes the place of an earlier one at that path only once it is whole.
pub fn back_up(path: &Path) -> Result<Contents> {
    let step = format!("back up to {}", path.display());
    let live = Store::open_existing(&step)?;
    check_untainted(&step)?;
    if path.symlink_metadata().is_ok() && !File::open(path).is_ok_and(|mut file| is_backup(&mut file)) {
        return Err(Failure::new(step, "something is there that is not a backup").remedy("name another file"));
    }
    let parent = std::path::absolute(path).step(&step)?.parent().unwrap_or(Path::new("/")).to_owned();
    let mut draft = tempfile::Builder::new().prefix(".cofferdam-backup-").tempfile_in(&parent).step(&step)?;

    let staging = Staging::new()?;
    let contents = staging.fill(&live)?;
    let images = cofferdam_image::Store::open(&state_directory("images")?)?
        .copy_names(&staging.path.join("images"))?;
    let mut places = Vec::new();
    for part in PARTS {
        let staged = staging.path.join(part);
        places.push((if staged.exists() { staged } else { state_directory(part)? }, part.to_owned()));
    }
    for tree in images.iter().filter_map(|image| image.root.parent()) {
        places.push((tree.into(), format!("{TREE}{}", tree.file_name().unwrap_or_default().display())));
    }
    let mut write = || {
        draft.write_all(format!("{MAGIC}{VERSION}").as_bytes())?;
        let mut encoder = zstd::Encoder::new(draft.as_file(), 1)?;
        encoder.include_checksum(true)?;
        Packer::write(&mut encoder, Fidelity::Exact, |packer| {
            places
                .iter()
                .try_for_each(|(path, label)| packer.add(rustix::fs::CWD, path.as_os_str(), label.as_ref()))
        })?;
        encoder.finish()?.sync_all()
    };
    write().step(&step).and_then(|()| check_untainted(&step))?;
    draft
        .persist(path)
        .map_err(|error| error.error)
        .and_then(|_| File::open(parent)?.sync_all())
        .step(step)?;
    Ok(contents)
}

/// Fills an empty state directory. After an error it is still empty.
pub fn restore(path: &Path) -> Result<Contents> {
    let (step, state) = (format!("restore {}", path.display()), state_path()?);
    let mut file = File::open(path).step(&step)?;
    let mut version = [0; VERSION.len()];
    if !is_backup(&mut file) || file.read_exact(&mut version).is_err() {
        return Err(
            Failure::new(step, "it is not a backup").remedy("name a file that `cofferdam backup` wrote")
        );
    } else if version != VERSION.as_bytes() {
        return Err(Failure::new(step, "a later release wrote it").remedy("upgrade Cofferdam"));
    }
    let _alone = store::try_lock()?.ok_or_else(|| {
        Failure::new(&step, "a server is running here").remedy("stop it, or set COFFERDAM_HOME")
    })?;
    let has_content =
        |part: &&str| fs::read_dir(state.join(part)).is_ok_and(|mut entries| entries.next().is_some());
    if let Some(part) = PARTS.into_iter().find(has_content) {
        return Err(Failure::new(step, format_args!("{} is not empty", state.join(part).display()))
            .remedy(format!("move {} aside, or set COFFERDAM_HOME to a new directory", state.display())));
    }

    let staging = Staging::new()?;
    let place = |label: &OsStr| {
        let (parent, name) = match label.to_str().map(|label| (label, label.strip_prefix(TREE))) {
            Some((_, Some(digest))) if digest.len() == 64 => (staging.path.join("images/trees"), digest),
            Some((part, _)) if PARTS.contains(&part) => (staging.path.clone(), part),
            _ => return Err(io::Error::other("it has a part that no backup has")),
        };
        Ok((File::open(parent)?.into(), name.into()))
    };
    let unpack = || {
        let mut decoder = zstd::Decoder::new(file)?;
        Unpacker::new(&mut decoder, Fidelity::Exact, u64::MAX).run(place)?;
        // The checksum is at the very end.
        io::copy(&mut decoder, &mut io::sink())
    };
    unpack().step(&step).map_err(|failure| {
        cofferdam_state::name_full_disk(failure.remedy("it is cut short or damaged; use another copy"))
    })?;
    let contents = Contents::of(&Store::open_to_serve(&staging.path.join("server"))?)?;
    let commit = || {
        rustix::fs::syncfs(File::open(&staging.path)?)?;
        PARTS.into_iter().try_for_each(|part| fs::rename(staging.path.join(part), state.join(part)))?;
        File::open(&state)?.sync_all()
    };
    commit().step(step).map(|()| contents)
}
