//! Makes the changes of a sandbox that wrote to a layer, as if it were making them now. The stream is hostile.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use cofferdam_mirror::Refusal;
use cofferdam_tree::Stamp;
use cofferdam_tree::changes::{Operation, each_change, is_plain};
use rustix::fs::{Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::Errno;

pub use crate::briefing::{Order, Report};
use crate::caller::{Caller, Process};
use crate::calls::{Change, New};
use crate::files::{above, kind, kind_of};
use crate::kept::Kept;
use crate::share::{GitFile, Share};
use crate::zone::Zone;

pub(crate) const MAX_LISTED: usize = 1000;

/// The innermost share that holds `path`, and the path within it.
fn target<'a>(shares: &[Share], path: &'a Path) -> io::Result<(usize, &'a Path)> {
    let at = |top: &Path| {
        shares.iter().position(|share| share.plan.source == top).zip(path.strip_prefix(top).ok())
    };
    let found = is_plain(path).then(|| path.ancestors().find_map(at)).flatten();
    found.ok_or_else(|| io::Error::other("a change names a path outside the shares"))
}

/// Makes what it may, and keeps the content of the other changes. A stream that is incomplete or malformed, or that names
/// a foreign path, changes nothing, and the files before the fault are kept.
pub(crate) fn run(
    shares: &mut [Share],
    process: &Process,
    mut order: Order,
    stream: impl Read + Seek,
) -> io::Result<Report> {
    let (mut stream, mut kept) = (BufReader::new(stream), Kept::new(&order.kept));
    if let Err(fault) = each_change(&mut stream, |path, _, _| target(shares, path).map(drop)) {
        let _ = each_change(&mut stream, |path, operation, stream| {
            target(shares, path).and_then(|_| keep(&mut kept, path, operation, stream)).map(drop)
        });
        return Err(fault);
    }
    let (caller, mut report) = (Caller::own(process), Report::default());
    let mut stamps = std::mem::take(&mut order.stamps);
    // A submodule's configuration is judged by whether its directory exists, so it comes last.
    for is_last_pass in [false, true] {
        each_change(&mut stream, |path, operation, stream| {
            let is_config = path.ends_with("config") && matches!(operation, Operation::File { .. });
            let start = stream.stream_position()?;
            let outcome = match target(shares, path)? {
                _ if is_config != is_last_pass => Ok(()),
                (share, rest) => change(&mut shares[share], &caller, &mut stamps, rest, operation, stream),
            };
            let Err(mut refusal) = outcome else { return Ok(()) };
            stream.seek(SeekFrom::Start(start))?;
            match keep(&mut kept, path, operation, stream) {
                Ok(has_content) => report.kept_any |= has_content,
                Err(error) => refusal = Refusal::Failed(format!("it could not be kept either: {error}")),
            }
            report.refused_count += 1;
            report.has_failures |= refusal != Refusal::Protected;
            if report.refused.len() < MAX_LISTED {
                report.refused.push((path.into(), refusal));
            }
            Ok(())
        })?;
    }
    Ok(report)
}

fn refusal(error: io::Error) -> Refusal {
    match Errno::from_io_error(&error) {
        Some(Errno::ROFS | Errno::PERM | Errno::BUSY) => Refusal::Protected,
        Some(Errno::NOTEMPTY | Errno::EXIST | Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::LOOP) => {
            Refusal::Conflict
        }
        _ => Refusal::Failed(error.to_string()),
    }
}

fn fill(file: &mut File, operation: &Operation, content: &mut impl Read) -> io::Result<()> {
    let Operation::File { mode, modified, size } = operation else { return Ok(()) };
    io::copy(&mut content.take(*size), file)?;
    // Only its owner may set the rest.
    match rustix::fs::fchmod(&*file, Mode::from_raw_mode(mode & 0o777)) {
        Err(Errno::PERM) => return Ok(()),
        changed => changed?,
    }
    let time = Timespec { tv_sec: modified.0, tv_nsec: (modified.1 % 1_000_000_000).into() };
    Ok(rustix::fs::futimens(file, &Timestamps { last_access: time, last_modification: time })?)
}

fn change(
    share: &mut Share,
    caller: &Caller<'_>,
    stamps: &mut HashMap<OsString, Stamp>,
    path: &Path,
    operation: &Operation,
    content: &mut impl Read,
) -> Result<(), Refusal> {
    let whole = |share: &Share, path: &Path| {
        share.plan.source.iter().chain(path).collect::<PathBuf>().into_os_string()
    };
    let present =
        |share: &Share, path: &Path| share.store.original(&share.host, path).as_ref().map(Stamp::of);
    // What is only held overwrites nothing of the host's.
    if matches!(share.zone(path), Zone::Ordinary | Zone::Git(GitFile::Config)) {
        let agrees = |path: &Path| match (stamps.get(&whole(share, path)), present(share, path)) {
            (Some(before), Some(now)) => before.matches(now),
            (before, now) => now.is_none() && (before.is_none() || matches!(operation, Operation::Remove)),
        };
        if !agrees(path) || !agrees(above(path)) {
            return Err(Refusal::Conflict);
        }
    }
    perform(share, caller, path, operation, content).map_err(refusal)?;
    match present(share, path) {
        Some(stamp) => stamps.insert(whole(share, path), stamp),
        None => stamps.remove(&whole(share, path)),
    };
    Ok(())
}

fn perform(
    share: &mut Share,
    caller: &Caller<'_>,
    path: &Path,
    operation: &Operation,
    content: &mut impl Read,
) -> io::Result<()> {
    let seen = share.view.stat(path).ok();
    let beside = above(path).join(crate::files::temporary_name()?);
    let written = match (operation, seen) {
        (Operation::Special, _) | (Operation::Remove, None) => return Ok(()),
        (Operation::TooLarge, _) => {
            return Err(io::Error::other("with its holes or hard links it is larger than --disk"));
        }
        (Operation::Remove, Some(seen)) => return share.remove(caller, path, kind_of(&seen).is_dir()),
        // The owner keeps every right, or what the directory holds could not follow.
        (Operation::Directory { mode }, Some(seen)) if kind_of(&seen).is_dir() => {
            return share.change(
                caller,
                path,
                &seen,
                &Change::Mode(Mode::from_raw_mode(mode & 0o1777 | 0o700)),
            );
        }
        (Operation::Directory { mode }, _) => {
            return share.make(caller, path, &New::Directory(Mode::from_raw_mode(mode & 0o1777 | 0o700)));
        }
        (Operation::Symlink(target), _) => {
            share.make(caller, &beside, &New::Symlink(target.as_bytes().into()))
        }
        (Operation::File { .. }, _) => {
            let file = share.open_file(
                caller,
                &beside,
                false,
                OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
                Mode::RUSR,
            )?;
            // Only the file itself can keep an owner or a group that a new one would not get.
            let owner = |stat: &rustix::fs::Stat| (stat.st_uid, stat.st_gid);
            let is_anothers = seen
                .zip(rustix::fs::fstat(&file).ok())
                .is_some_and(|(old, new)| kind_of(&old).is_file() && owner(&old) != owner(&new));
            if is_anothers
                && let Ok(old) =
                    share.open_file(caller, path, true, OFlags::WRONLY | OFlags::TRUNC, Mode::empty())
            {
                share.remove(caller, &beside, false)?;
                return fill(&mut old.into(), operation, content);
            }
            fill(&mut file.into(), operation, content)
        }
    };
    let renamed =
        written.and_then(|()| crate::rename::rename(share, caller, &beside, path, RenameFlags::empty()));
    if renamed.is_err() && kind(&share.view, &beside).is_some() {
        share.remove(caller, &beside, false)?;
    }
    renamed
}

/// Returns whether the change had content to keep.
fn keep(kept: &mut Kept, path: &Path, operation: &Operation, content: &mut impl Read) -> io::Result<bool> {
    let Operation::File { size, .. } = operation else { return Ok(false) };
    io::copy(&mut content.take(*size), &mut kept.begin()?)?;
    kept.keep(path).map(|_| true)
}

/// Replays a stream into the directory `top`, with no jail, for the tests and the fuzzer.
#[cfg(any(test, feature = "fuzz"))]
pub fn into_directory(top: &Path, store: &Path, order: Order, stream: &[u8]) -> io::Result<Report> {
    unjailed(top, store, |shares, process| run(shares, process, order, io::Cursor::new(stream)))
}

/// A gate before the directory `top`. With no right to mount, it refuses what it would hold.
#[cfg(any(test, feature = "fuzz"))]
pub(crate) fn unjailed<T>(
    top: &Path,
    store: &Path,
    act: impl FnOnce(&mut [Share], &Process) -> io::Result<T>,
) -> io::Result<T> {
    use cofferdam_jail::{Access, Gated, GatedMounts};
    let open = |path: &Path| File::open(path).map(Into::into);
    let (fixed, protected, released, masked, masks) = Default::default();
    let (source, sandbox) = (top.into(), ("test".into(), None));
    let plan = Gated {
        source,
        store: store.into(),
        access: Access::Write,
        sandbox,
        awaits_survey: false,
        fixed,
        protected,
        released,
        masked,
        masks,
    };
    let mounts =
        GatedMounts { path: top.into(), plan, store: open(store)?, writable: open(top)?, view: open(top)? };
    let mut own = rustix::thread::capabilities(None)?;
    own.effective -= rustix::thread::CapabilitySet::SYS_ADMIN;
    rustix::thread::set_capabilities(None, own)?;
    let (process, mut shares) =
        (Process::new(open("/proc".as_ref())?, false, false)?, [Share::open(mounts, None)?]);
    let outcome = act(&mut shares, &process);
    Share::close_all(shares.into()).and(outcome)
}
