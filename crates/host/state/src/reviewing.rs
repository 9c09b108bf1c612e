//! Where the changes of a sandbox under review are, while it lives and after.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cofferdam_tree::job::{Changes, Origin, Shown, Subject};
use cofferdam_tree::{Applied, Form, Request, Review, Scope};

use crate::registry::{CHANGES, Claim, DISK, Folder, REPOSITORY, Record, UPPER, may_hold_changes};

pub const AWAITING: &str = " review: see `cofferdam diff ";

/// A sandbox's changes to its workspace, and to a repository that lies outside that.
pub struct Reviewed<'a> {
    pub folder: &'a Folder,
    pub record: &'a Record,
    pub is_alive: bool,
    /// Asks a running guest that has them on its disk.
    pub fetch: Option<&'a dyn Fn() -> io::Result<OwnedFd>>,
}

/// Where each part's review keeps its state.
pub fn directories(folder: &Folder) -> [PathBuf; 2] {
    [folder.review(), folder.path.join("review-repository")]
}

impl Reviewed<'_> {
    fn part(&self, scope: &Scope, directory: PathBuf, upper: &str) -> io::Result<Changes> {
        let (layer, mut scope) = (self.folder.layer(self.record), scope.clone());
        let within =
            |name: &str| layer.as_ref().map_or_else(|| directory.join("nothing"), |layer| layer.join(name));
        // A guest sends at most its disk's size in data, and as much again in holes. A stored stream has passed that check.
        let size = |name| Some(within(name).metadata().ok()?.len());
        scope.max_bytes = size(CHANGES).or(size(DISK).map(|disk| 2 * disk)).unwrap_or(scope.max_bytes);
        let (stream, is_live) = match (self.fetch, File::open(within(CHANGES))) {
            (Some(fetch), _) => (Some(fetch()?), true),
            (None, Ok(stored)) => (Some(stored.into()), false),
            (None, Err(_)) if layer.is_some() && !within(UPPER).exists() => {
                return Err(io::Error::other("its layer is empty"));
            }
            (None, Err(_)) => (None, self.is_alive),
        };
        let origin = if stream.is_some() { Origin::Stream } else { Origin::Layer(within(upper)) };
        let layer = Some(self.record.layer.clone().unwrap_or_default());
        Ok(Changes { subject: Subject::Review { directory, scope, layer, origin, is_live }, stream })
    }

    fn workspace(&self) -> io::Result<Changes> {
        let [directory, _] = directories(self.folder);
        self.part(self.record.review.as_ref().ok_or(io::ErrorKind::NotFound)?, directory, UPPER)
    }

    /// With its path.
    fn repository(&self) -> io::Result<Option<(&Path, Changes)>> {
        let [_, directory] = directories(self.folder);
        let part = |scope: &Scope| self.part(scope, directory, REPOSITORY);
        self.record.repository.as_ref().map(|scope| Ok((scope.top.as_path(), part(scope)?))).transpose()
    }

    pub fn count(&self) -> io::Result<usize> {
        Ok(self.workspace()?.count()? + self.repository()?.map_or(Ok(0), |(_, changes)| changes.count())?)
    }

    /// The repository's changes have their whole paths, and are in no patch.
    pub fn diff(&self, request: Request, is_review: bool) -> io::Result<Shown> {
        let mut elsewhere = None;
        if request.paths.is_empty()
            && let Some((top, changes)) = self.repository()?
        {
            let form = if request.form == Form::Stat { Form::Stat } else { Form::List };
            let (mut shown, mut text) =
                (changes.diff(Request { form, ..Request::default() }, is_review)?, Vec::new());
            shown.write(&mut text)?;
            elsewhere = Some((top, std::mem::take(&mut shown.changes), text));
        }
        let mut shown = self.workspace()?.diff(request, is_review)?;
        if let Some((top, mut changes, text)) = elsewhere {
            changes.iter_mut().for_each(|change| change.path = top.join(&change.path));
            shown.changes.append(&mut changes);
            if !text.is_empty() {
                shown.appendix =
                    [format!("In the repository, {}:\n", crate::quoted(top)).into_bytes(), text].concat();
            }
        }
        Ok(shown)
    }

    /// Commits come along unless paths are named.
    pub fn apply(&self, paths: &[PathBuf], overwrite: bool) -> io::Result<Applied> {
        let [is_read, are_commits_read] =
            directories(self.folder).map(|directory| Review::has_shown(&directory));
        let mut report = self.workspace()?.apply(paths, overwrite)?;
        match if paths.is_empty() { self.repository()? } else { None } {
            None => {}
            Some((_, changes)) if is_read && !are_commits_read => report.unreviewed += changes.count()?,
            Some((top, changes)) => {
                let Applied { applied, held, unreviewed } = changes.apply(&[], false)?;
                report.applied.extend(applied.iter().map(|path| top.join(path)));
                report.held.extend(held.into_iter().map(|(path, hold)| (top.join(path), hold)));
                report.unreviewed += unreviewed;
            }
        }
        Ok(report)
    }

    pub fn copy_shown(&self) -> io::Result<()> {
        self.workspace()?.copy_shown()?;
        self.repository()?.map_or(Ok(()), |(_, changes)| changes.copy_shown())
    }
}

fn stored<'a>(folder: &'a Folder, record: &'a Record) -> Reviewed<'a> {
    Reviewed { folder, record, is_alive: false, fetch: None }
}

/// Once a sandbox is gone, drops a layer that holds nothing. Returns a line about one that does.
pub fn settle(Claim { folder, record, .. }: &mut Claim, is_discarded: bool) -> Option<String> {
    let (_, layer) = record.review.as_ref().zip(folder.layer(record))?;
    if is_discarded {
        // A `diff` may have the layer locked against removal.
        record.layer = None;
        let written = folder.write(record, true);
        folder.spend(&layer);
        return written
            .err()
            .filter(|_| layer.exists())
            .map(|failure| format!("{failure}; do not apply its changes"));
    }
    // A `diff` may hold a review while it waits for this process.
    let is_free = |directory: &PathBuf| File::open(directory).map_or(true, |lock| lock.try_lock().is_ok());
    let count =
        || directories(folder).iter().all(is_free).then(|| stored(folder, record).count().ok()).flatten();
    let count = match may_hold_changes(folder, record).then(count) {
        None | Some(Some(0)) => {
            folder.spend(&layer);
            return None;
        }
        Some(Some(1)) => "1 change awaits".into(),
        Some(Some(count)) => format!("{count} changes await"),
        Some(None) => "changes await".into(),
    };
    let title = record.title();
    Some(format!("{count}{AWAITING}{title}`, then `cofferdam apply {title}` or `cofferdam rm {title}`"))
}
