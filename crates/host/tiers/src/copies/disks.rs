//! A microVM's ext4 disks. `mke2fs` writes them in a jail, and the host never mounts them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

use cofferdam_blueprint::{Blueprint, Guards, Program, View, host_file};
use cofferdam_jail::{Access, Ending, Entry, Filter, JailPlan, Kind, Launcher, Notice};
use cofferdam_relay::{IMAGE_LABEL, MIRROR_LABEL, WORK_LABEL, share_path, shares};
use cofferdam_state::quoted;
use cofferdam_wire::{Failure, Owner, Result, Step};
use cofferdam_workspace::tree::{Time, Tree, changed_at};
use rustix::fs::{FileType, Stat};

use crate::program::{Given, Invocation, Running, launch};

/// For the filesystem's own structures.
const SLACK_BYTES: u64 = 2 << 20;
const MAX_COMPRESSION: u64 = 64;
const INODE_BYTES: u64 = 256;
const BYTES_PER_INODE: u64 = 16 << 10;
/// Each takes a mount.
const MAX_UNREADABLE: usize = 1000;
/// `mke2fs` gives up if a file goes while it copies, as the lock of an editor's `git status` does.
const COPY_TRIES: usize = 3;

/// What a disk is to hold.
#[derive(Default)]
pub(crate) struct Content {
    /// The room that a copy needs.
    pub bytes: u64,
    pub files: u64,
    since: Time,
    /// The files and the bytes that have changed since then.
    pub changed: (u64, u64),
    /// Covers for what `mke2fs` could not read.
    pub unreadable: Vec<Entry>,
}

impl Content {
    pub fn since(time: Option<SystemTime>) -> Self {
        let time = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        Self { since: (time.as_secs().cast_signed(), time.subsec_nanos().into()), ..Self::default() }
    }

    fn count(&mut self, stat: &Stat) {
        // Holes take no room in the copy, though what a filesystem has compressed does.
        let most = (stat.st_blocks.unsigned_abs() + 8).saturating_mul(512 * MAX_COMPRESSION);
        let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
        let data = if is_directory { 0 } else { stat.st_size.unsigned_abs().min(most) };
        (self.bytes, self.files) =
            (self.bytes.saturating_add(data.next_multiple_of(4096) + 4096), self.files + 1);
        if changed_at(stat) > self.since {
            self.changed = (self.changed.0 + 1, self.changed.1.saturating_add(data));
        }
    }

    fn add(&mut self, top: &Path, mut visit: impl FnMut(&mut Self, &Path, &OsStr, &Stat)) -> Result<()> {
        let step = format_args!("look through {}", quoted(top));
        self.count(&rustix::fs::lstat(top).step(step)?);
        if top.is_dir() {
            Tree::open(top)
                .step(step)?
                .walk(Path::new(""), |above, name, stat| visit(self, above, name, stat));
        }
        Ok(())
    }

    pub fn add_held(&mut self, guards: &Guards) -> Result<()> {
        let held = guards.gated().map(|held| held.store.join(cofferdam_gate::store::HELD));
        held.filter(|held| held.exists())
            .try_for_each(|held| self.add(&held, |all, _, _, stat| all.count(stat)))
    }

    /// `place` is where `mke2fs` has it.
    pub fn add_share(&mut self, top: &Path, place: &Path, view: &View) -> Result<()> {
        let (own, step) = (rustix::process::geteuid(), format_args!("look through {}", quoted(top)));
        let found = rustix::fs::stat(top).step(step)?;
        let reader = if own.is_root() {
            (found.st_uid, found.st_gid)
        } else {
            (own.as_raw(), rustix::process::getegid().as_raw())
        };
        let hidden: Vec<_> = view.hidden.iter().flat_map(|hidden| hidden.strip_prefix(top)).collect();
        self.add(top, |all, above, name, stat| {
            if hidden.iter().any(|hidden| above.starts_with(hidden)) {
                return;
            }
            all.count(stat);
            let shift = if stat.st_uid == reader.0 { 6 } else { 3 * u32::from(stat.st_gid == reader.1) };
            let needed = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => 5,
                kind => 4 * u32::from(kind.is_file()),
            };
            if stat.st_mode >> shift & needed != needed && all.unreadable.len() < MAX_UNREADABLE {
                all.unreadable.push(Entry::new(place.join(above).join(name), Kind::Hide));
            }
        })
    }
}

/// A share at `place`, with what is held for it, and without what is hidden or is another share.
pub(crate) fn share_entries(
    Blueprint { view, masks, .. }: &Blueprint,
    guards: &Guards,
    (path, access): (&Path, Access),
    place: &Path,
) -> Vec<Entry> {
    let gate = guards.gate_of(path);
    let within = |other: &Path| Some(place.join(other.strip_prefix(path).ok().filter(|_| other != path)?));
    let plain = Kind::Host { source: path.into(), access, as_owner: view.reads_as_owner(path) };
    let others = view.hidden.iter().filter(|hidden| hidden.exists());
    let others = others.chain(view.shares.keys().filter(|_| !view.is_reviewed(path)));
    let covers = masks.files.iter().filter(|_| gate.is_none());
    let covers =
        covers.filter_map(|(file, content)| Some(Entry::new(within(file)?, Kind::Cover(content.clone()))));
    let guarded: Vec<_> =
        covers.chain(others.filter_map(|other| Some(Entry::new(within(other)?, Kind::Hide)))).collect();
    [Entry::new(place, gate.unwrap_or(plain))].into_iter().chain(guarded).collect()
}

/// The image, with its own owners or else with the sandbox's user as the owner of all. It is made once for each.
pub(crate) fn image_disk(blueprint: &Blueprint) -> Result<PathBuf> {
    let (step, account) = ("make the image's disk", &blueprint.account);
    let image = blueprint.image.as_ref().ok_or("there is no image").step(step)?;
    let (name, owner) = match blueprint.owners.is_sole() {
        true => (format!("{}-{}", account.uid, account.gid), (account.uid, account.gid)),
        false => ("owners".into(), (0, 0)),
    };
    let disk = image.derived.join(format!("disk-v1-{name}.ext4"));
    let turn = File::open(&image.derived).step(step)?;
    turn.lock().step(step)?;
    if !disk.exists() {
        let (mut content, partial) = (Content::default(), image.derived.join("partial.ext4"));
        content.add(&image.root, |all, _, _, stat| all.count(stat))?;
        let tree = Kind::Host { source: image.root.clone(), access: Access::Read, as_owner: true };
        let owners =
            if blueprint.owners.is_sole() { Vec::new() } else { image.owners()?.unwrap_or_default() };
        let layout = Layout { label: IMAGE_LABEL, owner, content: &content, room: 0, journal_mib: 0 };
        format(blueprint, &[Entry::new("/tree", tree)], &partial, &layout)
            .and_then(|()| give_owners(blueprint, &partial, &owners))
            .inspect_err(|_| drop(fs::remove_file(&partial)))?;
        File::open(&partial)
            .and_then(|file| file.sync_all())
            .and_then(|()| fs::rename(partial, &disk))
            .step(step)?;
    }
    Ok(disk)
}

/// The shares that are not mirrored, and `room` for all else that the guest writes.
pub(crate) fn work_disk(
    blueprint: &Blueprint,
    guards: &Guards,
    (inside, mirrored): (&[Entry], &[(std::ffi::OsString, bool)]),
    disk: &Path,
    room: u64,
) -> Result<()> {
    let (mut content, mut tree) =
        (Content::default(), vec![Entry::new("/tree", Kind::Scratch { mode: 0o755 })]);
    for (index, Entry { path, .. }) in shares(inside).enumerate() {
        if mirrored.iter().all(|(mirrored, _)| mirrored != path) {
            let place = Path::new("/tree").join(share_path(index));
            content.add(path, |all, _, _, stat| all.count(stat))?;
            tree.extend(share_entries(blueprint, guards, (path, Access::Read), &place));
        }
    }
    // Changes that await review must outlast a crash.
    let (owner, journal_mib) =
        ((blueprint.account.uid, blueprint.account.gid), 4 * u64::from(blueprint.view.reviews));
    format(blueprint, &tree, disk, &Layout { label: WORK_LABEL, owner, content: &content, room, journal_mib })
}

pub(crate) fn mirror_disk(
    blueprint: &Blueprint,
    tree: &[Entry],
    disk: &Path,
    content: &Content,
    room: u64,
) -> Result<()> {
    let (owner, journal_mib) = ((blueprint.account.uid, blueprint.account.gid), (room >> 27).clamp(4, 128));
    format(blueprint, tree, disk, &Layout { label: MIRROR_LABEL, owner, content, room, journal_mib })
}

struct Layout<'a> {
    label: &'a str,
    /// Of what the caller owns on the host.
    owner: (u32, u32),
    content: &'a Content,
    room: u64,
    journal_mib: u64,
}

/// Makes `disk` a filesystem that holds what the entries put in `/tree`.
fn format(blueprint: &Blueprint, tree: &[Entry], disk: &Path, layout: &Layout<'_>) -> Result<()> {
    let &Layout { label, owner, content, room, journal_mib } = layout;
    let step = format!("copy files to the guest's {label} disk");
    let inodes = (content.files + room / BYTES_PER_INODE + 1024).min(u64::from(u32::MAX) / 2);
    let (journal, slack) = match journal_mib {
        0 => ("^has_journal".into(), SLACK_BYTES),
        mib => (format!("has_journal -J size={mib}"), 2 * SLACK_BYTES + (mib << 21)),
    };
    let bytes = (content.bytes + room + inodes * INODE_BYTES + slack).next_multiple_of(1 << 20);
    let words = format!(
        "/bin/mke2fs -q -F -t ext4 -b 4096 -I {INODE_BYTES} -N {inodes} -m 0 -L {label} \
         -O ^resize_inode,sparse_super2,uninit_bg,^metadata_csum,{journal} \
         -E lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,no_copy_xattrs -d /tree /disk"
    );
    let attempt = || {
        File::create(disk).and_then(|file| file.set_len(bytes)).step(&step)?;
        let mut plan = plan(blueprint, "mke2fs", disk)?;
        (plan.uid, plan.gid) = owner;
        plan.entries.extend_from_slice(tree);
        run(plan, &words, None, &step)
    };
    let is_final =
        |made: &Result<()>| !made.as_ref().is_err_and(|failure| failure.to_string().contains("No such file"));
    let made = (1..COPY_TRIES).map(|_| attempt()).find(is_final).unwrap_or_else(attempt);
    made.map_err(|failure| {
        failure.remedy("hide what cannot be read with --hide, or free space for the state directory")
    })
}

/// Has `debugfs` write what the image's tree on the host does not show.
fn give_owners(blueprint: &Blueprint, disk: &Path, owners: &[Owner]) -> Result<()> {
    let (step, mut script) = ("give the image's files their owners", Vec::new());
    for Owner { path, uid, gid, mode, capability } in owners {
        let parts: Vec<_> = path.as_bytes().split(|byte| *byte == b'"').collect();
        let path = [b"\"/", &parts.join(&b"\"\""[..])[..], b"\""].concat();
        // No line of a script can name such a file, so it stays root's.
        if path.len() > 850 || path.iter().any(|byte| b"\r\n".contains(byte)) {
            continue;
        }
        let value: String = capability.iter().map(|byte| format!("\\{byte:03o}")).collect();
        let fields = [format!("uid {uid}"), format!("gid {gid}"), format!("mode 0{mode:o}")]
            .map(|field| ("sif", field));
        let attribute = (!value.is_empty()).then(|| ("ea_set", format!("security.capability {value}")));
        for (command, rest) in fields.into_iter().chain(attribute) {
            script.extend([command.as_bytes(), b" ", &path, b" ", rest.as_bytes(), b"\n"].concat());
        }
    }
    if script.is_empty() {
        return Ok(());
    }
    let write = || {
        let mut file = File::from(rustix::fs::memfd_create("script", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.write_all(&script).and_then(|()| file.rewind()).map(|()| file)
    };
    let script: File = io::Result::step(write(), step)?;
    run(plan(blueprint, "debugfs", disk)?, "/bin/debugfs -w -f - /disk", Some(script.as_fd()), step)
}

/// The jail for one of e2fsprogs' programs, with `disk` as `/disk`.
fn plan(blueprint: &Blueprint, name: &str, disk: &Path) -> Result<JailPlan> {
    let step = format_args!("run {name}");
    let program = Program::find(name, &blueprint.view.untrusted)
        .ok_or_else(|| Failure::new(step, "it is not installed").remedy("install e2fsprogs"))?;
    let mut plan = crate::program::plan(&program, name, Filter::Mke2fs)?;
    (plan.resources.file_bytes, plan.resources.scratch_bytes) = (disk.metadata().step(step)?.len(), 16 << 20);
    plan.entries.push(host_file("/disk", disk, Access::Write)?);
    Ok(plan)
}

/// The first line is a banner, or has lost its start.
fn has_only_echoes(output: &[u8]) -> bool {
    output.split(|byte| *byte == b'\n').skip(1).all(|line| line.is_empty() || line.starts_with(b"debugfs"))
}

fn run(plan: JailPlan, words: &str, input: Option<BorrowedFd<'_>>, step: &str) -> Result<()> {
    let environment = vec![("EXT2FS_NO_MTAB_OK".into(), "1".into())];
    let invocation = Invocation {
        arguments: words.split(' ').map(Into::into).collect(),
        environment,
        ..Invocation::default()
    };
    let Running { jail, console, .. } =
        launch(Launcher::new(&plan.resources)?, plan, &invocation, &Given { input, ..Given::default() })?;
    loop {
        cofferdam_sys::wait::readable([Some(jail.as_fd())], None).step(step)?;
        match jail.next_notice()? {
            // `debugfs` exits with 0 whatever has failed. It repeats each command, and says nothing else but its errors.
            Notice::Ended(Ending::Exited(0)) if input.is_none() || has_only_echoes(console.bytes()) => {
                return Ok(());
            }
            Notice::Ended(ending) => {
                let program = invocation.arguments[0].to_string_lossy().replace("/bin/", "");
                return Err(Failure::new(step, format_args!("{program} {ending}")).detail(&console.tail()));
            }
            Notice::LimitHit(_) => {}
        }
    }
}
