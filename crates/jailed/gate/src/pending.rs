//! The layers to which sandboxes have written on a host that has no seccomp listener to give. Each becomes a stream of
//! changes, which is replayed as a guest's is.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};

use cofferdam_tree::Stamp;
use cofferdam_tree::changes::{Operation, Writer};
use cofferdam_workspace::tree::{Time, Tree, changed_at, link_target};
use rustix::fs::{FileType, OFlags, Stat};

use crate::caller::Process;
use crate::files::{self, above, kind_of};
use crate::replay::{self, Order, Report};
use crate::share::Share;
use crate::store::{PENDING, is_opaque, is_whiteout, subtree};

/// Of the holes in one layer's files, which would cost the host room that the sandbox never paid for.
const MAX_HOLE_BYTES: u64 = 16 << 30;

struct Converter<'a> {
    share: &'a Share,
    upper: Tree,
    /// When the sandbox started. What the host has changed from then on is in conflict.
    since: Time,
    out: BufWriter<&'a File>,
    stamps: HashMap<OsString, Stamp>,
    hole_bytes: u64,
}

impl Converter<'_> {
    fn write(&mut self, path: &Path, operation: Operation) -> io::Result<()> {
        let whole = |path: &Path| self.share.plan.source.iter().chain(path).collect::<PathBuf>();
        for path in [path, above(path)] {
            let is_old = |stat: &Stat| kind_of(stat).is_dir() || changed_at(stat) < self.since;
            let known = self.share.store.original(&self.share.host, path).filter(is_old);
            self.stamps.extend(known.map(|stat| (whole(path).into(), Stamp::of(&stat))));
        }
        Writer::new(&mut self.out).change(&whole(path), operation)
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let mut beneath = Vec::new();
        self.share.view.walk(path, |above, name, _| beneath.push(above.join(name)));
        beneath
            .iter()
            .rev()
            .map(PathBuf::as_path)
            .chain([path])
            .try_for_each(|path| self.write(path, Operation::Remove))
    }

    /// Returns whether it is a directory, and if so, whether it hides what lies beneath it.
    fn entry(&mut self, path: &Path, in_opaque: bool) -> io::Result<Option<bool>> {
        let (ours, mut seen) = (self.upper.stat(path)?, self.share.view.stat(path).ok());
        if seen.take_if(|seen| is_whiteout(&ours) || kind_of(seen) != kind_of(&ours)).is_some() {
            self.remove(path)?;
        }
        let (mode, size) = (ours.st_mode, ours.st_size.unsigned_abs());
        let facts = |stat: &Stat| (stat.st_mode, stat.st_size, stat.st_mtime, stat.st_mtime_nsec);
        match kind_of(&ours) {
            FileType::Directory => {
                if seen.is_none_or(|seen| seen.st_mode != mode) {
                    self.write(path, Operation::Directory { mode })?;
                }
                return Ok(Some(in_opaque || is_opaque(&self.upper, path)));
            }
            FileType::Symlink => {
                let target = |tree: &Tree| tree.reach(path, OFlags::PATH).and_then(link_target);
                if target(&self.upper) != target(&self.share.view) {
                    self.write(path, Operation::Symlink(target(&self.upper)?))?;
                }
            }
            // It was only opened, or a replay that was cut short has brought it.
            FileType::RegularFile if seen.is_some_and(|seen| facts(&seen) == facts(&ours)) => {}
            FileType::RegularFile => {
                let holes = size.saturating_sub(ours.st_blocks.unsigned_abs() * 512);
                if self.hole_bytes.saturating_add(holes) > MAX_HOLE_BYTES {
                    return self.write(path, Operation::TooLarge).map(|()| None);
                }
                self.hole_bytes += holes;
                let modified = (ours.st_mtime, ours.st_mtime_nsec.try_into().unwrap_or(0));
                self.write(path, Operation::File { mode, modified, size })?;
                io::copy(
                    &mut files::open(&self.upper, path, OFlags::RDONLY)?.chain(io::repeat(0)).take(size),
                    &mut self.out,
                )?;
            }
            _ => {}
        }
        Ok(None)
    }

    fn convert(mut self) -> io::Result<HashMap<OsString, Stamp>> {
        let mut directories = vec![(PathBuf::new(), false)];
        while let Some((path, is_opaque)) = directories.pop() {
            let names: std::collections::BTreeSet<_> =
                files::names(&self.upper, &path)?.into_iter().collect();
            let hidden = if is_opaque {
                files::names(&self.share.view, &path).unwrap_or_default()
            } else {
                Vec::new()
            };
            hidden
                .iter()
                .filter(|name| !names.contains(*name))
                .try_for_each(|name| self.remove(&path.join(name)))?;
            for child in names.iter().map(|name| path.join(name)) {
                // No call could name it.
                if self.share.plan.source.join(&child).as_os_str().len() > 4000 {
                    self.write(&child, Operation::TooLarge)?;
                } else if let Some(is_opaque) = self.entry(&child, is_opaque)? {
                    directories.push((child, is_opaque));
                }
            }
        }
        Writer::new(&mut self.out).finish().map(|()| self.stamps)
    }
}

/// Takes the layers that no sandbox is using, oldest first, and removes each once its changes are made or kept.
pub(crate) fn replay_all(shares: &mut [Share], process: &Process, order: &Order) -> io::Result<Report> {
    let mut all = Report::default();
    for index in 0..shares.len() {
        let pending = subtree(&shares[index].store.top, PENDING.as_ref())?;
        let mut names: Vec<PathBuf> =
            files::names(&pending, "".as_ref())?.into_iter().map(Into::into).collect();
        names.sort();
        for name in names {
            let Some(lock) = pending
                .reach(&name, OFlags::RDONLY)
                .ok()
                .map(File::from)
                .filter(|lock| lock.try_lock().is_ok())
            else {
                continue;
            };
            let (layer, since) = (Tree::of(name.clone(), lock.try_clone()?.into()), started_at(&name));
            let mut stream = files::remove(&layer, "stream".as_ref())
                .and_then(|()| files::create(&layer, "stream".as_ref(), 0o600))?;
            let (upper, out) = (subtree(&layer, "upper".as_ref())?, BufWriter::new(&stream));
            let stamps =
                Converter { share: &shares[index], upper, since, out, stamps: HashMap::new(), hole_bytes: 0 }
                    .convert()?;
            stream = files::open(&layer, "stream".as_ref(), OFlags::RDONLY)?;
            let report = replay::run(shares, process, Order { stamps, ..order.clone() }, stream)?;
            rustix::fs::syncfs(shares[index].host.reach("".as_ref(), OFlags::RDONLY)?)?;
            files::remove(&pending, &name)?;
            all.refused.extend(report.refused);
            all.refused_count += report.refused_count;
            (all.has_failures, all.kept_any) =
                (all.has_failures || report.has_failures, all.kept_any || report.kept_any);
        }
    }
    Ok(all)
}

fn started_at(name: &Path) -> Time {
    let nanoseconds: u64 =
        name.to_string_lossy().split('-').next().and_then(|time| time.parse().ok()).unwrap_or(0);
    ((nanoseconds / 1_000_000_000).cast_signed(), nanoseconds % 1_000_000_000)
}
