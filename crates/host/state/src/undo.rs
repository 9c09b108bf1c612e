//! Finds the journals of what sandboxes did to the directories that they wrote directly.

use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_policy::printable;
use cofferdam_tree::job::{Changes, Shown, Subject};
use cofferdam_tree::journal::{self, DIRECTORY, Header, Shortfall};
use cofferdam_tree::{Applied, Request};
use cofferdam_wire::{Result, Step};
use cofferdam_workspace::tree::Tree;

use crate::directory::State;
use crate::held::{Held, PARENT};
use crate::text::quoted;

/// One sandbox's, of one directory.
pub struct Journal {
    pub held: Held,
    pub header: Header,
    /// Names are in the order of time.
    name: PathBuf,
}

fn in_store(store: &Path) -> Vec<(PathBuf, Header)> {
    let Ok(journals) = Tree::open(&store.join(DIRECTORY)) else { return Vec::new() };
    let with_header = |name: PathBuf| journal::header(&journals, &name).ok().map(|header| (name, header));
    journal::list(&journals).into_iter().filter_map(with_header).collect()
}

/// Those of `directory`, or of the nearest one above it that has any. The newest is last.
pub fn here(directory: &Path) -> Result<Vec<Journal>> {
    let state = State::locate()?;
    let of = |Held { top, store }: Held| -> Vec<_> {
        let held = || Held { top: top.clone(), store: store.clone() };
        in_store(&store).into_iter().map(|(name, header)| Journal { held: held(), header, name }).collect()
    };
    Ok(directory
        .ancestors()
        .flat_map(|top| Held::at(&state, top))
        .map(of)
        .find(|found| !found.is_empty())
        .unwrap_or_default())
}

/// Those of the last sandbox with this id or name, in all the directories that it wrote. The newest is first.
pub fn of_sandbox(wanted: &str, directory: &Path) -> Result<Vec<Journal>> {
    let (state, mut all) = (State::locate()?, here(directory)?);
    let is_wanted = |header: &Header| header.id == wanted || header.name.as_deref() == Some(wanted);
    // A name means the one that worked here, if any did.
    let nearest =
        all.iter().rfind(|journal| is_wanted(&journal.header)).map(|journal| journal.header.id.clone());
    let homes = state.path.canonicalize().unwrap_or_default().join(crate::homes::PARENT);
    let known = all.first().map(|journal| journal.held.store.clone());
    for store in
        fs::read_dir(state.path.join(PARENT)).into_iter().flatten().flatten().map(|entry| entry.path())
    {
        // A microVM's lasting home passes a gate too, but is no part of the sandbox's work.
        for (name, header) in in_store(&store).into_iter().filter(|(_, header)| {
            is_wanted(header) && !Path::new(&header.top).starts_with(&homes) && known.as_ref() != Some(&store)
        }) {
            // Another directory may have that path by now.
            let held = Held::at(&state, header.top.as_ref()).ok().filter(|held| held.store == store);
            all.extend(held.map(|held| Journal { held, header, name }));
        }
    }
    all.retain(|journal| is_wanted(&journal.header));
    all.sort_by(|one, other| other.name.cmp(&one.name));
    let id = nearest.or_else(|| all.first().map(|journal| journal.header.id.clone()));
    all.retain(|journal| Some(&journal.header.id) == id.as_ref());
    Ok(all)
}

/// Lines about what this sandbox replaced and could not keep.
pub fn shortfall(held: &Held, id: &str) -> Vec<String> {
    let find = || {
        let journals = Tree::open(&held.store.join(DIRECTORY)).ok()?;
        journal::shortfall(
            &journals,
            &journal::list(&journals).into_iter().rfind(|name| name.to_string_lossy().ends_with(id))?,
        )
    };
    let Some(Shortfall { count, first, ignored }) = find() else { return Vec::new() };
    let (whole, more) = (
        |path| quoted(&held.top.join(path)),
        if count > 1 { format!(" and {} more", count - 1) } else { String::new() },
    );
    let files = first
        .map(|path| format!("{}{more} could not be kept for `cofferdam undo`, which has 2 GiB", whole(path)));
    let ignored = ignored.map(|path| format!("not all that was in {} could be kept for `cofferdam undo`, which has 256 MiB for what git ignores", whole(path)));
    match files.into_iter().chain(ignored).collect::<Vec<_>>() {
        lines if lines.is_empty() => vec![format!(
            "only the first changes in {} are recorded for `cofferdam undo`: they were too many, or the disk was full",
            quoted(&held.top)
        )],
        lines => lines,
    }
}

impl Journal {
    fn changes(&self, undo_id: &str) -> Changes {
        let journal = self.held.store.join(DIRECTORY).join(&self.name);
        Changes {
            subject: Subject::Journal { top: self.held.top.clone(), journal, undo_id: undo_id.into() },
            stream: None,
        }
    }

    pub fn title(&self) -> String {
        printable(self.header.name.as_ref().unwrap_or(&self.header.id).as_bytes(), 80)
    }

    pub fn diff(&self, request: Request) -> Result<Shown> {
        self.changes("").diff(request, false).map_err(told).step("show the changes")
    }

    /// What it replaces can be had back by undoing `undo_id`.
    pub fn undo(&self, paths: &[PathBuf], overwrite: bool, undo_id: &str) -> Result<Applied> {
        let step = format!("undo the changes of {}", self.title());
        let nanoseconds: u64 =
            self.name.to_string_lossy().split('-').next().and_then(|time| time.parse().ok()).unwrap_or(0);
        // A file's time is coarser than the clock.
        let since =
            std::time::Duration::from_nanos(nanoseconds).saturating_sub(std::time::Duration::from_millis(10));
        let cancelled = self
            .held
            .cancel_removals((since.as_secs().cast_signed(), since.subsec_nanos().into()), paths)
            .unwrap_or_default();
        let rest: Vec<_> = paths.iter().filter(|path| !cancelled.contains(path)).cloned().collect();
        let mut report = match rest.is_empty() && !paths.is_empty() {
            true => Applied::default(),
            false => self.changes(undo_id).apply(&rest, overwrite).map_err(told).step(step)?,
        };
        report.applied.extend(cancelled);
        report.applied.sort();
        Ok(report)
    }
}

fn told(error: io::Error) -> String {
    printable(error.to_string().as_bytes(), 500)
}
