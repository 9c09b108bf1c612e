//! A microVM's two ext4 disks. `mke2fs` writes them in a jail, and the host never mounts them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_blueprint::{Blueprint, Guards, Program, host_file};
use cofferdam_jail::{Access, Ending, Entry, Filter, Kind, Launcher, Notice};
use cofferdam_relay::{WORK_LABEL, share_path, shares};
use cofferdam_state::{quoted, state_directory};
use cofferdam_tree::Stamp;
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::tree::Tree;
use rustix::fs::{FileType, Stat};

use crate::program::{Given, Invocation, Running, launch};

/// For the filesystem's own structures.
const SLACK_BYTES: u64 = 2 << 20;
const MAX_COMPRESSION: u64 = 64;
const INODE_BYTES: u64 = 256;
const BYTES_PER_INODE: u64 = 16 << 10;

/// The host's files as they were when they were copied.
#[derive(Default)]
pub(super) struct Baseline {
    pub stamps: HashMap<OsString, Stamp>,
    /// The room that a copy needs.
    bytes: u64,
    files: u64,
}

impl Baseline {
    /// Measures a file or tree, and if `remember` records it too.
    fn add(&mut self, top: &Path, remember: bool) -> io::Result<()> {
        let mut add = |path: PathBuf, stat: &Stat| {
            // Holes take no room in the copy, though what a filesystem has compressed does.
            let most = (stat.st_blocks.unsigned_abs() + 8).saturating_mul(512 * MAX_COMPRESSION);
            let data = if FileType::from_raw_mode(stat.st_mode).is_dir() {
                0
            } else {
                stat.st_size.unsigned_abs().min(most)
            };
            (self.bytes, self.files) =
                (self.bytes.saturating_add(data.next_multiple_of(4096) + 4096), self.files + 1);
            self.stamps.extend(remember.then(|| (path.into(), Stamp::of(stat))));
        };
        add(top.into(), &rustix::fs::lstat(top)?);
        if top.is_dir() {
            Tree::open(top)?.walk(Path::new(""), |parent, name, stat| add(top.join(parent).join(name), stat));
        }
        Ok(())
    }
}

/// A directory for a launch's files, locked while it is in use. Dropping it removes it.
pub(crate) struct Staging {
    pub path: PathBuf,
    _lock: File,
}

impl Staging {
    /// Also removes those of launches that were killed.
    pub fn new(id: &str) -> Result<Self> {
        let parent = state_directory("staging")?;
        let make = || {
            // Held so that no sweep sees a directory between its making and its locking.
            let turn = File::open(&parent)?;
            turn.lock()?;
            for stale in fs::read_dir(&parent)?.flatten().map(|entry| entry.path()) {
                if File::open(&stale).is_ok_and(|directory| directory.try_lock().is_ok()) {
                    let _ = fs::remove_dir_all(stale);
                }
            }
            let path = parent.join(id);
            fs::create_dir(&path)?;
            let lock = File::open(&path)?;
            lock.lock().map(|()| Self { path, _lock: lock })
        };
        make().step(format_args!("make a directory in {}", quoted(&parent)))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// The image, with its files as the sandbox user's. It is made once for each such user.
pub(super) fn image_disk(blueprint: &Blueprint) -> Result<PathBuf> {
    let step = "make the image's disk";
    let image = blueprint.image.as_ref().ok_or("there is no image").step(step)?;
    let disk =
        image.derived.join(format!("disk-v1-{}-{}.ext4", blueprint.account.uid, blueprint.account.gid));
    let turn = File::open(&image.derived).step(step)?;
    turn.lock().step(step)?;
    if !disk.exists() {
        let (mut content, partial) = (Baseline::default(), image.derived.join("partial.ext4"));
        content.add(&image.root, false).step(step)?;
        let tree = Entry::new(
            "/tree",
            Kind::Host { source: image.root.clone(), access: Access::Read, as_owner: true },
        );
        format(blueprint, vec![tree], &partial, "image", &content, 0)
            .inspect_err(|_| drop(fs::remove_file(&partial)))?;
        File::open(&partial)
            .and_then(|file| file.sync_all())
            .and_then(|()| fs::rename(partial, &disk))
            .step(step)?;
    }
    Ok(disk)
}

/// The shares, with what is held for them and without what is hidden, and `room` for all that the guest writes.
pub(super) fn work_disk(
    blueprint: &Blueprint,
    guards: &Guards,
    inside: &[Entry],
    disk: &Path,
    room: u64,
) -> Result<Baseline> {
    let mut baseline = Baseline::default();
    for held in
        guards.gated().map(|held| held.store.join(cofferdam_gate::store::HELD)).filter(|held| held.exists())
    {
        baseline.add(&held, false).step("look through the held changes")?;
    }
    let mut tree = vec![Entry::new("/tree", Kind::Scratch { mode: 0o755 })];
    for (index, Entry { path, kind }) in shares(inside).enumerate() {
        let Kind::Host { source, as_owner, .. } = kind else {
            continue;
        };
        let hidden: Vec<_> = blueprint
            .view
            .hidden
            .iter()
            .filter(|hidden| hidden.starts_with(path) && hidden.exists())
            .collect();
        baseline
            .add(source, blueprint.view.is_writable(path) || *path == blueprint.view.home)
            .step(format_args!("look through {}", quoted(source)))?;
        let place = Path::new("/tree").join(share_path(index));
        let plain = || Kind::Host { source: source.clone(), access: Access::Read, as_owner: *as_owner };
        tree.push(Entry::new(&place, guards.gate_of(path).unwrap_or_else(plain)));
        tree.extend(
            hidden
                .iter()
                .flat_map(|hidden| hidden.strip_prefix(path))
                .map(|rest| Entry::new(place.join(rest), Kind::Hide)),
        );
        for (file, content) in blueprint.masks.files.iter().filter(|_| guards.gate_of(path).is_none()) {
            tree.extend(
                file.strip_prefix(path)
                    .map(|rest| Entry::new(place.join(rest), Kind::Cover(content.clone()))),
            );
        }
    }
    format(blueprint, tree, disk, WORK_LABEL, &baseline, room)?;
    Ok(baseline)
}

/// Makes `disk` a filesystem that holds what the entries put in `/tree`.
fn format(
    blueprint: &Blueprint,
    tree: Vec<Entry>,
    disk: &Path,
    label: &str,
    content: &Baseline,
    room: u64,
) -> Result<()> {
    let step = format_args!("copy files to the guest's {label} disk");
    let mke2fs = Program::find("mke2fs", &blueprint.view.untrusted)
        .ok_or_else(|| Failure::new(step, "mke2fs is not installed").remedy("install e2fsprogs"))?;
    let inodes = (content.files + room / BYTES_PER_INODE + 1024).min(u64::from(u32::MAX) / 2);
    // Changes that await review must outlast a crash.
    let (journal, slack) = match label == WORK_LABEL && blueprint.view.reviews {
        true => ("has_journal -J size=4", 2 * SLACK_BYTES + (8 << 20)),
        false => ("^has_journal", SLACK_BYTES),
    };
    let bytes = (content.bytes + room + inodes * INODE_BYTES + slack).next_multiple_of(1 << 20);
    File::create(disk).and_then(|file| file.set_len(bytes)).step(step)?;

    let mut plan = crate::program::plan(&mke2fs, "mke2fs", Filter::Mke2fs)?;
    (plan.uid, plan.gid) = (blueprint.account.uid, blueprint.account.gid);
    (plan.resources.file_bytes, plan.resources.scratch_bytes) = (bytes, 16 << 20);
    plan.entries.push(host_file("/disk", disk, Access::Write)?);
    plan.entries.extend(tree);
    let words = format!(
        "/bin/mke2fs -q -F -t ext4 -b 4096 -I {INODE_BYTES} -N {inodes} -m 0 -L {label} \
         -O ^resize_inode,sparse_super2,uninit_bg,^metadata_csum,{journal} \
         -E lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,no_copy_xattrs -d /tree /disk"
    );
    let environment = vec![("EXT2FS_NO_MTAB_OK".into(), "1".into())];
    let invocation = Invocation {
        arguments: words.split(' ').map(Into::into).collect(),
        environment,
        ..Invocation::default()
    };
    let Running { jail, console, .. } =
        launch(Launcher::new(&plan.resources)?, plan, &invocation, &Given::default())?;
    loop {
        cofferdam_sys::wait::readable([Some(std::os::fd::AsFd::as_fd(&jail))], None).step(step)?;
        match jail.next_notice()? {
            Notice::Ended(Ending::Exited(0)) => return Ok(()),
            Notice::Ended(ending) => {
                let failure = Failure::new(step, format_args!("mke2fs {ending}"));
                return Err(failure
                    .remedy("hide what cannot be read with --hide, or free space for the state directory")
                    .detail(&console.tail()));
            }
            Notice::LimitHit(_) => {}
        }
    }
}
