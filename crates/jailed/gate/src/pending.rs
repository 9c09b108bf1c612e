//! The layers to which sandboxes have written on a host that has no seccomp listener to give. Each becomes a stream of
//! changes, which is then replayed.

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
use crate::replay::{self, Order, Refusal, Report};
use crate::share::Share;
use crate::store::{FAILED, PENDING, is_opaque, is_whiteout, subtree};

/// Of the holes and further names of one layer's files, which cost the host room that the sandbox never paid for.
const MAX_UNPAID_BYTES: u64 = 2 << 30;

const STREAM: &str = "stream";

struct Converter<'a> {
    share: &'a Share,
    upper: Tree,
    /// When the sandbox started. What the host has changed from then on is in conflict.
    since: Time,
    out: BufWriter<&'a File>,
    stamps: HashMap<OsString, Stamp>,
    unpaid_bytes: u64,
    /// The files with several names that have been written.
    linked: std::collections::HashSet<u64>,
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

    fn has_same_content(&self, path: &Path) -> bool {
        let digest =
            |tree| files::open(tree, path, OFlags::RDONLY).and_then(cofferdam_tree::Content::of).ok();
        digest(&self.upper).is_some_and(|ours| Some(ours) == digest(&self.share.view))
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
            FileType::RegularFile
                if seen.is_some_and(|seen| facts(&seen) == facts(&ours)) && self.has_same_content(path) => {}
            FileType::RegularFile => {
                let is_repeat = ours.st_nlink > 1 && !self.linked.insert(ours.st_ino);
                let unpaid =
                    size.saturating_sub(if is_repeat { 0 } else { ours.st_blocks.unsigned_abs() * 512 });
                if self.unpaid_bytes.saturating_add(unpaid) > MAX_UNPAID_BYTES {
                    return self.write(path, Operation::TooLarge).map(|()| None);
                }
                self.unpaid_bytes += unpaid;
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
            let layer = Tree::of(name.clone(), lock.try_clone()?.into());
            let (mut report, failure) = match replay_layer(shares, index, process, order, &layer) {
                Ok(report)
                    if report.refused.iter().any(|(_, refusal)| matches!(refusal, Refusal::Failed(_))) =>
                {
                    (report, Some("not all of it could be written".into()))
                }
                Ok(report) => (report, None),
                Err(error) => (Report::default(), Some(error.to_string())),
            };
            let Share { store, plan, .. } = &shares[index];
            match failure {
                None => files::remove(&pending, &name)?,
                Some(cause) => {
                    files::remove(&layer, STREAM.as_ref())?;
                    files::rename((&pending, &name), (&subtree(&store.top, FAILED.as_ref())?, &name))?;
                    let place = plan.store.join(FAILED).join(&name).join("upper");
                    report.refused.insert(
                        0,
                        (
                            place.into(),
                            Refusal::Failed(format!("{cause}, so the sandbox's files stay there")),
                        ),
                    );
                    (report.refused_count, report.has_failures) = (report.refused_count + 1, true);
                }
            }
            all.add(report);
        }
    }
    Ok(all)
}

fn replay_layer(
    shares: &mut [Share],
    index: usize,
    process: &Process,
    order: &Order,
    layer: &Tree,
) -> io::Result<Report> {
    let stream =
        files::remove(layer, STREAM.as_ref()).and_then(|()| files::create(layer, STREAM.as_ref(), 0o600))?;
    let (upper, out, since) =
        (subtree(layer, "upper".as_ref())?, BufWriter::new(&stream), started_at(&layer.top));
    let (stamps, unpaid_bytes, linked) = Default::default();
    let stamps =
        Converter { share: &shares[index], upper, since, out, stamps, unpaid_bytes, linked }.convert()?;
    let report = replay::run(
        shares,
        process,
        Order { stamps, ..order.clone() },
        files::open(layer, STREAM.as_ref(), OFlags::RDONLY)?,
    )?;
    rustix::fs::syncfs(shares[index].host.reach("".as_ref(), OFlags::RDONLY)?)?;
    Ok(report)
}

fn started_at(name: &Path) -> Time {
    let nanoseconds: u64 =
        name.to_string_lossy().split('-').next().and_then(|time| time.parse().ok()).unwrap_or(0);
    ((nanoseconds / 1_000_000_000).cast_signed(), nanoseconds % 1_000_000_000)
}
