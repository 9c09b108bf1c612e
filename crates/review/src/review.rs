//! One sandbox's review, and the directory that keeps its state.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::Tree;

use crate::apply::Applier;
use crate::blobs::Blobs;
use crate::difference::{Difference, at_or_beneath};
use crate::judge::Judge;
use crate::ledger::Ledger;
use crate::manifest::{self, Manifest};
use crate::paths::{Selection, invalid};
use crate::source::Collector;
use crate::text::cannot;
use crate::{Applied, Diff, Scope, Source, stored};

const LEDGER: &str = "ledger.json";
/// It exists from the first diff on.
const MANIFEST: &str = "manifest.json";

pub struct Review {
    scope: Scope,
    directory: PathBuf,
    blobs: Blobs,
    _lock: File,
}

impl Review {
    /// Makes the private `directory` if need be, waits until no one else has it open, and clears what a
    /// killed run left there and in the workspace.
    pub fn open(directory: &Path, scope: Scope) -> io::Result<Self> {
        let lock = lock(directory)?;
        let blobs = Blobs(directory.join("blobs"));
        make_private(&blobs.0)?;
        let review = Self { scope, directory: directory.into(), blobs, _lock: lock };
        [LEDGER, MANIFEST].iter().for_each(|name| stored::clear_leftover(&directory.join(name)));
        review.collect_blobs()?;
        review.start()?;
        Ok(review)
    }

    /// Gives the state directory `to` of a fork what was applied from `from`, but not what was reviewed.
    pub fn copy_ledger(from: &Path, to: &Path) -> io::Result<()> {
        let Some(mut ledger) = stored::load::<Ledger>(&from.join(LEDGER))? else { return Ok(()) };
        // An apply that is under way is not the fork's to clear up.
        ledger.intent = None;
        let _lock = lock(to)?;
        stored::save(&to.join(LEDGER), &ledger)
    }

    /// Says which layer the sources come from. After a rollback it is another, so what was frozen is dropped,
    /// and nothing is applied until the next diff.
    pub fn follow(&mut self, layer: &str) -> io::Result<()> {
        let (_, mut ledger) = self.start()?;
        if ledger.layer == layer {
            return Ok(());
        }
        if self.manifest()?.is_some() {
            stored::save(&self.directory.join(MANIFEST), &Manifest::default())?;
        }
        ledger.move_to(layer);
        self.save_ledger(&ledger)
    }

    /// How many paths differ, held or not. Nothing is recorded as reviewed.
    pub fn pending(&mut self, source: Source) -> io::Result<usize> {
        let (host, ledger) = self.start()?;
        let all = Collector::new(&host, &ledger, self.scope.max_bytes, None).differences(source)?;
        Ok(all.iter().filter(|change| !change.is_implied).count())
    }

    /// Freezes and describes the changes at and beneath `paths`, which are relative to the top. None means all.
    /// Unless the caller will show a patch, what an earlier patch has frozen stays.
    pub fn diff(&mut self, source: Source, paths: &[PathBuf], is_patch: bool) -> io::Result<Diff> {
        let diff = self.freeze(source, &Selection::new(paths)?, is_patch);
        let _ = self.collect_blobs();
        diff
    }

    /// Shows the changes to someone whose reading is no review, so what `apply` would write stays as it was.
    pub fn preview(
        &mut self,
        source: Source,
        paths: &[PathBuf],
        show: impl FnOnce(&Diff) -> io::Result<()>,
    ) -> io::Result<()> {
        let judged = self.judge(source, &Selection::new(paths)?);
        let shown = judged.and_then(|(host, judged)| show(&Diff::new(host, self.blobs.clone(), &judged)?));
        let _ = self.collect_blobs();
        shown
    }

    /// Applies what diffs have frozen at and beneath `paths`, or what is there now if there never was a diff.
    /// `overwrite` lifts conflicts at the named paths. After an error, what is applied is whole and the rest
    /// can be applied later.
    pub fn apply(&mut self, source: Source, paths: &[PathBuf], overwrite: bool) -> io::Result<Applied> {
        let selection = Selection::new(paths)?;
        if overwrite && selection.named.is_empty() {
            return Err(invalid("name the paths whose edits on the host may be overwritten".into()));
        }
        let applied = self.apply_selected(source, &selection, overwrite);
        let _ = self.collect_blobs();
        applied
    }

    fn judge(&self, source: Source, selection: &Selection) -> io::Result<(Tree, Vec<Difference>)> {
        let (host, ledger) = self.start()?;
        let keep = Some((&self.blobs, selection));
        let all = Collector::new(&host, &ledger, self.scope.max_bytes, keep).differences(source)?;
        selection.check(|path| !at_or_beneath(&all, path).is_empty())?;
        let judge = Judge { scope: &self.scope, host: &host, ledger: &ledger, selection, overwrite: true };
        let judged = judge.rule(all)?;
        Ok((host, judged))
    }

    fn freeze(&self, source: Source, selection: &Selection, is_patch: bool) -> io::Result<Diff> {
        let mut manifest = self.manifest()?.unwrap_or_default();
        let (host, judged) = self.judge(source, selection)?;
        manifest.freeze(&judged, selection, is_patch);
        self.blobs.sync(judged.iter().filter_map(|change| change.new.content()))?;
        let diff = Diff::new(host, self.blobs.clone(), &judged)?;
        stored::save(&self.directory.join(MANIFEST), &manifest)?;
        Ok(diff)
    }

    fn apply_selected(&self, source: Source, selection: &Selection, overwrite: bool) -> io::Result<Applied> {
        let (host, mut ledger) = self.start()?;
        let mut manifest = self.manifest()?;
        let keep = manifest.is_none().then_some((&self.blobs, selection));
        let present = Collector::new(&host, &ledger, self.scope.max_bytes, keep).differences(source)?;
        // A path that is applied already is no mistake: the same command may be run again.
        selection.check(|path| {
            !at_or_beneath(&present, path).is_empty()
                || ledger.has_within(path)
                || manifest.as_ref().is_some_and(|manifest| manifest.has_within(path))
        })?;
        let frozen = manifest.as_mut().map(|manifest| manifest.differences(&host));
        let mut unreviewed = frozen
            .as_ref()
            .map(|frozen| manifest::unreviewed(frozen, &present, selection))
            .unwrap_or_default();
        let judge = Judge { scope: &self.scope, host: &host, ledger: &ledger, selection, overwrite };
        let mut judged = judge.rule(frozen.unwrap_or(present))?;
        unreviewed.extend(manifest.iter().flat_map(|manifest| manifest.take_unseen(&mut judged)));

        let mut applier = Applier::new(&host, &self.blobs, &judged);
        let free: Vec<&Difference> = judged.iter().filter(|change| change.held.is_none()).collect();
        if !free.is_empty() {
            let temporary = ledger.intend(&free, &host, self.scope.since);
            self.save_ledger(&ledger)?;
            let outcome = applier.run(temporary.as_ref());
            let made = |path: &Path| applier.done.get(path).map(|change| change.new.applied());
            let recorded = ledger.settle(&host, made).and_then(|()| self.save_ledger(&ledger));
            outcome.and(recorded)?;
        }
        if let Some(manifest) = &mut manifest {
            applier.done.keys().for_each(|path| manifest.forget(path));
            stored::save(&self.directory.join(MANIFEST), manifest)?;
        }
        Ok(applier.report(unreviewed.len()))
    }

    /// The host's tree, and a ledger in which no apply is under way.
    fn start(&self) -> io::Result<(Tree, Ledger)> {
        let host = Tree::open(&self.scope.top).map_err(cannot("open", &self.scope.top))?;
        let mut ledger: Ledger = stored::load(&self.directory.join(LEDGER))?.unwrap_or_default();
        if ledger.intent.is_some() {
            ledger.settle(&host, |_| None)?;
            // On a full disk, the next run settles it again.
            let _ = self.save_ledger(&ledger);
        }
        Ok((host, ledger))
    }

    fn save_ledger(&self, ledger: &Ledger) -> io::Result<()> {
        stored::save(&self.directory.join(LEDGER), ledger)
    }

    fn manifest(&self) -> io::Result<Option<Manifest>> {
        stored::load(&self.directory.join(MANIFEST))
    }

    fn collect_blobs(&self) -> io::Result<()> {
        self.blobs.retain(self.manifest()?.unwrap_or_default().contents());
        Ok(())
    }
}

fn make_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(cannot("make", directory))
}

fn lock(directory: &Path) -> io::Result<File> {
    make_private(directory)?;
    File::open(directory).and_then(|file| file.lock().map(|()| file)).map_err(cannot("lock", directory))
}
