//! One sandbox's review, and the directory that keeps its state.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::Tree;

use crate::apply::Applier;
use crate::contents::Contents;
use crate::diff::Host;
use crate::difference::{Difference, at_or_beneath};
use crate::judge::Judge;
use crate::ledger::Ledger;
use crate::manifest::Manifest;
use crate::paths::{Selection, invalid};
use crate::source::{Collector, Wanted};
use crate::text::cannot;
use crate::{Applied, Diff, Request, Scope, Source, manifest, marks, stored};

const LEDGER: &str = "ledger.json";
/// It, or a mark, exists from the first diff on.
const MANIFEST: &str = "manifest.json";
const BLOBS: &str = "blobs";

pub struct Review {
    scope: Scope,
    directory: PathBuf,
    /// The layer that is followed, if the disk had no room to say so in the ledger.
    unsaved_layer: Option<String>,
    _lock: File,
}

impl Review {
    /// Makes the private `directory` if need be, waits until no one else has it open, and clears what a
    /// killed run left there and in the workspace.
    pub fn open(directory: &Path, scope: Scope) -> io::Result<Self> {
        let lock = lock(directory)?;
        // Without it, no copies are made.
        let _ = make_private(&directory.join(BLOBS));
        let review = Self { scope, directory: directory.into(), unsaved_layer: None, _lock: lock };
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
        if self.directory.join(MANIFEST).exists() && !self.save_manifest(&Manifest::default())? {
            self.mark(&Manifest::default(), layer)?;
        }
        ledger.move_to(layer);
        self.unsaved_layer = (!self.save_ledger(&ledger)?).then(|| layer.into());
        Ok(())
    }

    /// How many paths differ, held or not. Nothing is recorded as reviewed.
    pub fn pending(&mut self, source: Source) -> io::Result<usize> {
        let (host, ledger) = self.start()?;
        let (all, _) = self.collect(source, &host, &ledger, Wanted::default())?;
        Ok(all.iter().filter(|change| !change.is_implied).count())
    }

    /// Freezes and describes the changes that are asked for. Unless the form is a patch, what an earlier patch has frozen stays.
    pub fn diff(&mut self, source: Source, request: &Request) -> io::Result<Diff> {
        let diff = self.freeze(source, request);
        let _ = self.collect_blobs();
        diff
    }

    pub fn has_shown(directory: &Path) -> bool {
        directory.join(MANIFEST).exists()
    }

    /// Copies what diffs have shown of a stored source, which they read in place.
    pub fn copy_shown(&mut self, source: Source) -> io::Result<()> {
        let live = match source {
            Source::StoredLayer(top) => Source::Layer(top),
            Source::StoredStream(file) => Source::Stream(Box::new(io::BufReader::new(file)), None),
            live => live,
        };
        let ((host, ledger), all) = (self.start()?, Selection::new(&[])?);
        let (_, contents) =
            self.collect(live, &host, &ledger, Wanted { kept: Some(&all), unlimited: None })?;
        contents.sync(self.manifest()?.unwrap_or_default().contents())?;
        self.collect_blobs()
    }

    /// Shows the changes to someone whose reading is no review, so what `apply` would write stays as it was.
    pub fn preview(
        &mut self,
        source: Source,
        request: &Request,
        show: impl FnOnce(&Diff) -> io::Result<()>,
    ) -> io::Result<()> {
        let selection = Selection::new(&request.paths)?;
        let preview = || {
            let (host, ledger) = self.start()?;
            let wanted = Wanted { kept: Some(&selection), unlimited: None };
            let (all, contents) = self.collect(source, &host, &ledger, wanted)?;
            selection.check(|path| !at_or_beneath(&all, path).is_empty())?;
            let judged = self.judge_for_diff(all, (&host, &contents), &ledger, &selection)?;
            show(&Diff::new(host, contents, &judged, request, Host::Old)?)
        };
        let shown = preview();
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

    fn collect(
        &self,
        source: Source,
        host: &Tree,
        ledger: &Ledger,
        wanted: Wanted,
    ) -> io::Result<(Vec<Difference>, Contents)> {
        let mut contents = self.contents();
        let all =
            Collector::new(host, ledger, self.scope.max_bytes, &mut contents, wanted).differences(source)?;
        Ok((all, contents))
    }

    fn judge_for_diff(
        &self,
        all: Vec<Difference>,
        (host, contents): (&Tree, &Contents),
        ledger: &Ledger,
        selection: &Selection,
    ) -> io::Result<Vec<Difference>> {
        Judge { scope: &self.scope, host, contents, ledger, selection, overwrite: true }.rule(all)
    }

    fn freeze(&self, source: Source, request: &Request) -> io::Result<Diff> {
        let (selection, is_patch) = (&Selection::new(&request.paths)?, request.form.is_patch());
        let (host, ledger) = self.start()?;
        let mut manifest = self.manifest()?.unwrap_or_default();
        let wanted = Wanted { kept: Some(selection), unlimited: Some(selection) };
        let (all, contents) = self.collect(source, &host, &ledger, wanted)?;
        selection.check(|path| !at_or_beneath(&all, path).is_empty())?;
        let judged = self.judge_for_diff(all, (&host, &contents), &ledger, selection)?;
        manifest.freeze(&judged, selection, is_patch);
        contents.sync(judged.iter().filter_map(|change| change.new.content()))?;
        let diff = Diff::new(host, contents, &judged, request, Host::Old)?;
        // A mere list must not take the place of a patch that was read, and a mark cannot tell the two apart.
        let is_first = !self.directory.join(MANIFEST).exists();
        if (is_patch || !marks::any(&self.directory)?)
            && !self.save_manifest(&manifest)?
            && (is_patch || is_first)
        {
            self.mark(&Manifest::of(&judged, selection), &ledger.layer)?;
        }
        Ok(diff)
    }

    /// Says whether the disk had room.
    fn save_manifest(&self, manifest: &Manifest) -> io::Result<bool> {
        let is_saved =
            self.unsaved_layer.is_none() && stored::save_if_room(&self.directory.join(MANIFEST), manifest)?;
        is_saved.then(|| marks::clear(&self.directory)).transpose().map(|_| is_saved)
    }

    fn mark(&self, manifest: &Manifest, layer: &str) -> io::Result<()> {
        marks::add(&self.directory, layer, manifest)?;
        let path = self.directory.join(MANIFEST);
        if path.exists() { std::fs::remove_file(&path) } else { Ok(()) }
    }

    /// What a marked diff showed, if the sandbox and the host are still as they were.
    fn marked(
        &self,
        present: &[Difference],
        sides: (&Tree, &Contents),
        ledger: &Ledger,
        selection: &Selection,
    ) -> io::Result<Manifest> {
        for selection in [selection, &Selection::new(&[])?] {
            let manifest =
                Manifest::of(&self.judge_for_diff(present.into(), sides, ledger, selection)?, selection);
            if marks::has(&self.directory, &ledger.layer, &manifest)? {
                return Ok(manifest);
            }
        }
        present.is_empty().then(Manifest::default).ok_or_else(|| {
            io::Error::other(
                "the state directory was full at the last diff, so `apply` takes only what one patch showed \
                 as it is now; run `diff` for the same paths first",
            )
        })
    }

    fn apply_selected(&self, source: Source, selection: &Selection, overwrite: bool) -> io::Result<Applied> {
        let (host, mut ledger) = self.start()?;
        let mut manifest = self.manifest()?;
        let blobs = self.contents();
        let has_copies = |manifest: &Manifest| manifest.contents().all(|content| blobs.has_blob(content));
        let kept = (!manifest.as_ref().is_some_and(has_copies)).then_some(selection);
        let (present, contents) =
            self.collect(source, &host, &ledger, Wanted { kept, unlimited: Some(selection) })?;
        let is_marked = marks::any(&self.directory)?;
        if is_marked {
            manifest = Some(self.marked(&present, (&host, &contents), &ledger, selection)?);
        }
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
        let judge = Judge {
            scope: &self.scope,
            host: &host,
            contents: &contents,
            ledger: &ledger,
            selection,
            overwrite,
        };
        let mut judged = judge.rule(frozen.unwrap_or(present))?;
        unreviewed.extend(manifest.iter().flat_map(|manifest| manifest.take_unseen(&mut judged)));

        let mut applier = Applier::new(&host, &contents, &judged);
        let free: Vec<&Difference> = judged.iter().filter(|change| change.held.is_none()).collect();
        if !free.is_empty() {
            let temporary = ledger.intend(&free, &host, self.scope.since);
            self.save_ledger(&ledger)?;
            let outcome = applier.run(temporary.as_ref());
            let made = |path: &Path| applier.done.get(path).map(|change| change.new.applied());
            let recorded = ledger.settle(&host, made).and_then(|()| self.save_ledger(&ledger).map(drop));
            outcome.and(recorded)?;
        }
        if let Some(manifest) = manifest.as_mut().filter(|_| !is_marked) {
            applier.done.keys().for_each(|path| manifest.forget(path));
            stored::save_if_room(&self.directory.join(MANIFEST), manifest)?;
        }
        Ok(applier.report(unreviewed.len()))
    }

    /// The host's tree, and a ledger in which no apply is under way.
    fn start(&self) -> io::Result<(Tree, Ledger)> {
        let host = Tree::open(&self.scope.top).map_err(cannot("open", &self.scope.top))?;
        let mut ledger: Ledger = stored::load(&self.directory.join(LEDGER))?.unwrap_or_default();
        self.unsaved_layer.iter().for_each(|layer| ledger.move_to(layer));
        if ledger.intent.is_some() {
            ledger.settle(&host, |_| None)?;
            self.save_ledger(&ledger)?;
        }
        Ok((host, ledger))
    }

    /// Work must get out of a full disk. What the ledger then misses counts as the host's own edit, which is safe.
    fn save_ledger(&self, ledger: &Ledger) -> io::Result<bool> {
        stored::save_if_room(&self.directory.join(LEDGER), ledger)
    }

    /// If a crash has left both a mark and a manifest, the mark counts: it lets nothing through that has changed.
    fn manifest(&self) -> io::Result<Option<Manifest>> {
        if marks::any(&self.directory)? { Ok(None) } else { stored::load(&self.directory.join(MANIFEST)) }
    }

    fn contents(&self) -> Contents {
        Contents::new(self.directory.join(BLOBS))
    }

    /// A mark does not say which blobs its diff needs.
    fn collect_blobs(&self) -> io::Result<()> {
        if !marks::any(&self.directory)? {
            self.contents().retain(self.manifest()?.unwrap_or_default().contents());
        }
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
