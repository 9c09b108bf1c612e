//! The store's directory, whose layout `docs/images.md` gives.
//!
//! Everything is guarded by `flock` on directories, so a process that dies holds nothing. The store's own lock
//! is held briefly, for any look at the names or any move of a tree. A tree's lock is shared by those who use
//! it, and a work directory's belongs to its maker. What has no name and no lock is swept.

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::manifest::Unpacked;
use crate::seal::seal;
use crate::{Config, Limits, shown};

const FORMAT: &str = "1";
const FACTS: &str = "image.json";
/// Its name has its version.
pub(crate) const OWNERS: &str = "owners-v1";
const LAYERS: &str = "layers";
/// How long a layer that no image has is kept, for a pull that was cut short.
const SPARE_LAYER_TIME: std::time::Duration = std::time::Duration::from_hours(24);

pub struct Store {
    /// Gives the digests of the trees that stay even with no name, unless it cannot tell.
    pub in_use: fn() -> Option<Vec<String>>,
    directory: PathBuf,
}

/// An image in use. Its files stay for as long as this value lives, even if it is removed or replaced.
#[derive(Debug)]
pub struct Image {
    /// The canonical path of the unpacked tree.
    pub root: PathBuf,
    /// A directory for files made from this image, which is removed with it.
    pub derived: PathBuf,
    pub digest: String,
    pub config: Config,
    _lease: File,
}

pub struct Summary {
    pub name: String,
    pub digest: String,
    /// The digest of the manifest, if it was pulled.
    pub manifest: Option<String>,
    pub bytes: u64,
    pub added: SystemTime,
    pub config: Config,
}

/// An image's name. `NAME:latest` is the same as `NAME`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Name(String);

impl Name {
    pub fn new(text: &str) -> Result<Self> {
        let is_allowed =
            |character: char| character.is_ascii_alphanumeric() || "._-:/@[]".contains(character);
        if text.len() > 400
            || !text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
            || !text.chars().all(is_allowed)
        {
            return Err(Failure::new(
                format_args!("use the image name `{}`", shown(text)),
                "it is not valid",
            )
            .remedy("start with a letter or digit, and use only those and . _ - : / @"));
        }
        Ok(Self(text.strip_suffix(":latest").unwrap_or(text).into()))
    }
}

/// A file in `names/`.
#[derive(Serialize, Deserialize)]
struct Label {
    name: String,
    digest: Digest,
    #[serde(flatten)]
    origin: Origin,
    added: SystemTime,
}

/// What an image was pulled from.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub manifest: Option<Digest>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<Digest>,
}

/// The file beside a tree.
#[derive(Serialize, Deserialize)]
struct Facts {
    config: Config,
    bytes: u64,
}

/// A locked directory in `work/`. Dropping it removes it.
pub(crate) struct Work {
    path: PathBuf,
    lock: File,
}

impl Work {
    /// Where the tree is to be made.
    pub fn root(&self) -> PathBuf {
        self.path.join("root")
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // It is gone if it became a tree. Whatever else stays is for a later sweep.
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl Store {
    /// Opens the store in an existing directory that only the caller can write.
    pub fn open(directory: &Path) -> Result<Self> {
        let step = format!("open the image store {}", shown(directory.as_os_str().as_encoded_bytes()));
        let store = Self { in_use: || Some(Vec::new()), directory: directory.canonicalize().step(&step)? };
        let _lock = store.lock()?;
        let marker = store.directory.join("format");
        match fs::read(&marker).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                for name in ["names", "trees", "work"] {
                    make_directory(&store.directory.join(name)).step(&step)?;
                }
                store.replace(&marker, format!("{FORMAT}\n").as_bytes()).step(&step)?;
            }
            Ok(format) if format.trim().parse::<u32>().is_err() => {
                return Err(Failure::new(step, "its file `format` is damaged")
                    .remedy("delete that file, which loses no image"));
            }
            Ok(format) if format.trim() != FORMAT => {
                return Err(Failure::new(
                    step,
                    format_args!("its format is {}, not {FORMAT}", shown(format.trim())),
                )
                .remedy("use the version of Cofferdam that made it, or remove the directory"));
            }
            other => drop(other.step(&step)?),
        }
        Ok(store)
    }

    pub fn get(&self, name: &str) -> Result<Image> {
        let step = format!("use the image {}", shown(name));
        let path = self.label_path(&Name::new(name)?);
        let _lock = self.lock()?;
        if !path.exists() {
            return Err(Failure::new(step, "there is none of that name").remedy(format!(
                "get it with `cofferdam image pull {name}` or `cofferdam image import {name} PATH`"
            )));
        }
        let image = read_json(&path).and_then(|Label { digest, .. }| self.lease(digest));
        image
            .step(step)
            .map_err(|error| error.remedy("remove it with `cofferdam image rm`, and get it again"))
    }

    pub fn by_digest(&self, digest: &str) -> Option<Image> {
        let _lock = self.lock().ok()?;
        self.lease(digest.parse().ok()?).ok()
    }

    fn lease(&self, digest: Digest) -> io::Result<Image> {
        let tree = self.tree_path(&digest);
        let lease = File::open(&tree)?;
        lease.lock_shared()?;
        let Facts { config, .. } = read_json(&tree.join(FACTS))?;
        let (root, derived) = (tree.join("root"), tree.join("derived"));
        Ok(Image { root, derived, digest: digest.into(), config, _lease: lease })
    }

    /// For a backup. Makes `into` a store that has this one's names, and lacks only its trees. Returns those, which
    /// belong in the copy's `trees`, each under the name of its root's parent.
    pub fn copy_names(&self, into: &Path) -> Result<Vec<Image>> {
        let _lock = self.lock()?;
        let copy = || {
            for name in ["names", "trees", "work"] {
                make_directory(&into.join(name))?;
            }
            fs::copy(self.directory.join("format"), into.join("format"))?;
            for label in fs::read_dir(self.directory.join("names"))? {
                let label = label?;
                fs::copy(label.path(), into.join("names").join(label.file_name()))?;
            }
            let trees = fs::read_dir(self.directory.join("trees"))?.flatten();
            let digests = trees.flat_map(|tree| format!("sha256:{}", tree.file_name().display()).parse());
            digests.map(|digest| self.lease(digest)).collect::<io::Result<_>>()
        };
        copy().step("copy the image store")
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.label_path(&Name::new(name)?).exists())
    }

    /// Every image, by name.
    pub fn list(&self) -> Result<Vec<Summary>> {
        let _lock = self.lock()?;
        let step = "list the images";
        let labels = self
            .labels()
            .step(step)
            .map_err(|error| error.remedy("delete that file, and get its image again"))?;
        let describe = |label: Label| {
            let remedy =
                format!("remove it with `cofferdam image rm {}`, and get it again", shown(&label.name));
            self.summary(label).step(step).map_err(|error| error.remedy(remedy))
        };
        let mut summaries = labels.into_iter().map(describe).collect::<Result<Vec<_>>>()?;
        summaries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(summaries)
    }

    /// Removes a name. Its tree goes once it has no other name, and nothing uses it.
    pub fn remove(&self, name: &str) -> Result<()> {
        let step = format!("remove the image {}", shown(name));
        let lock = self.lock()?;
        let path = self.label_path(&Name::new(name)?);
        // The sweep then takes those that no other image has.
        for layer in read_json::<Label>(&path).into_iter().flat_map(|label| label.origin.layers) {
            let _ = File::open(self.layer_path(&layer))
                .and_then(|layer| layer.set_modified(SystemTime::UNIX_EPOCH));
        }
        let removed = fs::remove_file(path);
        // Or a crash could bring back the name of a tree that is gone.
        let removed = removed.and_then(|()| File::open(self.directory.join("names"))?.sync_all());
        self.sweep(lock);
        removed.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                Failure::new(step, "there is none of that name").remedy("see `cofferdam image ls`")
            }
            _ => Failure::new(step, error),
        })
    }

    /// While the lock that this returns is held, no layer is swept away.
    pub(crate) fn hold_layers(&self) -> Result<File> {
        let directory = self.directory.join(LAYERS);
        let lock = make_directory(&directory).and_then(|()| File::open(directory));
        lock.and_then(|lock| lock.lock_shared().map(|()| lock)).step("lock the image store's layers")
    }

    /// The file may have only the start of the layer.
    pub(crate) fn layer_path(&self, digest: &Digest) -> PathBuf {
        self.directory.join(LAYERS).join(digest.hex())
    }

    pub(crate) fn begin(&self) -> Result<Work> {
        self.sweep(self.lock()?);
        let _lock = self.lock()?;
        let make = || -> io::Result<Work> {
            let path = self.unused_path()?;
            make_directory(&path)?;
            let lock = File::open(&path)?;
            lock.lock()?;
            Ok(Work { path, lock })
        };
        make().step("make a directory in the image store")
    }

    /// Moves a finished tree into place, unless its like is there already, and then names it.
    pub(crate) fn commit(
        &self,
        work: Work,
        name: &Name,
        unpacked: Unpacked,
        origin: Origin,
        limits: Limits,
    ) -> Result<Summary> {
        let step = "store the image";
        let (digest, bytes) = seal(&work.root(), &unpacked, limits).step("check the unpacked image")?;
        let Unpacked { config, owners } = unpacked;
        fs::write(work.path.join(OWNERS), postcard::to_stdvec(&owners).step(step)?).step(step)?;
        make_directory(&work.path.join("derived")).step(step)?;
        fs::write(work.path.join(FACTS), serde_json::to_vec(&Facts { config, bytes }).step(step)?)
            .step(step)?;
        rustix::fs::syncfs(&work.lock).step(step)?;

        let lock = self.lock()?;
        let tree = self.tree_path(&digest);
        if !tree.exists() {
            fs::rename(&work.path, &tree).step(step)?;
            work.lock.unlock().step(step)?;
            File::open(self.directory.join("trees")).and_then(|trees| trees.sync_all()).step(step)?;
        } else {
            // That mends one that is damaged.
            [FACTS, OWNERS]
                .iter()
                .try_for_each(|name| fs::rename(work.path.join(name), tree.join(name)))
                .step(step)?;
        }
        let summary = self.label(name, digest, origin).step(step);
        self.sweep(lock);
        summary
    }

    /// Names the tree that was pulled from this manifest before, if there is one.
    pub(crate) fn reuse(&self, name: &Name, manifest: &Digest) -> Result<Option<Summary>> {
        let lock = self.lock()?;
        let mut labels = self.labels().unwrap_or_default().into_iter();
        let earlier = labels.find(|label| {
            label.origin.manifest.as_ref() == Some(manifest)
                && self.tree_path(&label.digest).join(OWNERS).exists()
        });
        let summary = earlier.map(|earlier| self.label(name, earlier.digest, earlier.origin)).transpose();
        self.sweep(lock);
        summary.step("store the image")
    }

    fn lock(&self) -> Result<File> {
        File::open(&self.directory).and_then(|file| file.lock().map(|()| file)).step("lock the image store")
    }

    fn label_path(&self, name: &Name) -> PathBuf {
        self.directory.join("names").join(Digest::of(name.0.as_bytes()).hex())
    }

    fn tree_path(&self, digest: &Digest) -> PathBuf {
        self.directory.join("trees").join(digest.hex())
    }

    fn unused_path(&self) -> io::Result<PathBuf> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        Ok(self.directory.join(format!("work/{:032x}", u128::from_ne_bytes(random))))
    }

    fn label(&self, name: &Name, digest: Digest, origin: Origin) -> io::Result<Summary> {
        let label = Label { name: name.0.clone(), digest, origin, added: SystemTime::now() };
        let bytes = serde_json::to_vec(&label)?;
        let summary = self.summary(label)?;
        self.replace(&self.label_path(name), &bytes)?;
        Ok(summary)
    }

    fn labels(&self) -> io::Result<Vec<Label>> {
        fs::read_dir(self.directory.join("names"))?.map(|entry| read_json(&entry?.path())).collect()
    }

    fn summary(&self, Label { name, digest, origin, added }: Label) -> io::Result<Summary> {
        let Facts { config, bytes } = read_json(&self.tree_path(&digest).join(FACTS))?;
        Ok(Summary {
            name,
            digest: digest.into(),
            manifest: origin.manifest.map(Into::into),
            bytes,
            added,
            config,
        })
    }

    /// Writes a file whole or not at all. The store must be locked.
    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let draft = self.directory.join("draft");
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }

    /// Claims what nobody needs, releases the store, and then removes it. What fails is left for the next time.
    fn sweep(&self, lock: File) {
        let entries = |name| {
            fs::read_dir(self.directory.join(name)).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let claim = |path: &Path| File::open(path).ok().filter(|file| file.try_lock().is_ok());
        let mut claimed: Vec<_> =
            entries("work").filter_map(|path| Some(Work { lock: claim(&path)?, path })).collect();
        // If a name cannot be read, any tree could be its.
        if let (Ok(labels), Some(in_use)) = (self.labels(), (self.in_use)()) {
            if let Some(_alone) = claim(&self.directory.join(LAYERS)) {
                let layers = labels.iter().flat_map(|label| &label.origin.layers);
                let used: HashSet<_> = layers.map(|layer| self.layer_path(layer)).collect();
                let age = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
                for spare in
                    entries(LAYERS).filter(|path| !used.contains(path) && age(path) > Some(SPARE_LAYER_TIME))
                {
                    let _ = fs::remove_file(spare);
                }
            }
            let digests = labels
                .into_iter()
                .map(|label| label.digest)
                .chain(in_use.iter().flat_map(|text| text.parse()));
            let named: HashSet<_> = digests.map(|digest| self.tree_path(&digest)).collect();
            claimed.extend(entries("trees").filter(|tree| !named.contains(tree)).filter_map(|tree| {
                let (lock, path) = (claim(&tree)?, self.unused_path().ok()?);
                fs::rename(tree, &path).ok().map(|()| Work { path, lock })
            }));
        }
        drop(lock);
    }
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let read = || -> io::Result<T> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    read().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(store: &Store, name: &str, content: &str) {
        let work = store.begin().unwrap();
        fs::create_dir(work.root()).unwrap();
        fs::write(work.root().join("file"), content).unwrap();
        store
            .commit(work, &Name::new(name).unwrap(), Unpacked::default(), Origin::default(), Limits::DEFAULT)
            .unwrap();
    }

    #[test]
    fn a_tree_in_use_outlives_its_name() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        add(&store, "one", "old");
        let old = store.get("one:latest").unwrap();
        add(&store, "one", "new");
        let new = store.get("one").unwrap();
        store.remove("one").unwrap();
        assert!(store.get("one").unwrap_err().to_string().contains("cofferdam image import one PATH"));
        assert_eq!(fs::read(old.root.join("file")).unwrap(), b"old");
        assert_eq!(fs::read(new.root.join("file")).unwrap(), b"new");

        let derived = old.derived.clone();
        fs::write(derived.join("disk"), "").unwrap();
        drop(old);
        add(&store, "other", "");
        assert!(!derived.exists() && new.derived.is_dir());
    }

    #[test]
    fn another_format_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        assert!(Store::open(directory.path()).is_ok() && Store::open(directory.path()).is_ok());
        fs::write(directory.path().join("format"), "2\n").unwrap();
        assert!(Store::open(directory.path()).is_err_and(|error| error.to_string().contains("format is 2")));
    }
}
