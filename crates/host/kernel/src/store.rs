//! The kernels on disk.
//!
//! `index.json` lists them, oldest first, and replacing it is what commits a change. A kernel's files are in a
//! directory named for their content, so a reader needs no lock and never pairs one build's kernel with
//! another's modules. Writers take turns, and sweep away what the index does not list.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::compression::MIB;
use crate::{Prepared, compression};

const FORMAT: u32 = 1;
const INDEX: &str = "index.json";
const FILES: &str = "files";
const IMAGE: &str = "vmlinux";
const INITRAMFS: &str = "initramfs";
const NESTED: &str = "nested";

pub struct Store {
    directory: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// What `uname -r` prints in the guest.
    pub version: String,
    /// The uncompressed ELF kernel, which anyone may read.
    pub image: PathBuf,
    /// An uncompressed cpio archive of `modules/NN-name.ko`. Sorting by name gives the load order.
    pub initramfs: PathBuf,
}

impl Kernel {
    /// An archive like [`Self::initramfs`], of the further modules that container engines need.
    pub fn nested(&self) -> Result<PathBuf> {
        Some(self.initramfs.with_file_name(NESTED)).filter(|path| path.exists()).ok_or_else(|| {
            Failure::new("use --nested", "the guest kernel was stored without the modules for that")
                .remedy("run `cofferdam kernel add` again")
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Index<Kernels> {
    format: u32,
    #[serde(default)]
    kernels: Kernels,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    version: String,
    digest: String,
}

impl Store {
    pub fn open(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory).step(format_args!("open the kernel store {}", directory.display()))?;
        Ok(Self { directory: directory.to_owned() })
    }

    /// The kernel that was added last.
    pub fn current(&self) -> Result<Kernel> {
        self.list()?.into_iter().next().ok_or_else(|| {
            Failure::new("find a guest kernel", "none has been added").remedy("run `cofferdam kernel add`")
        })
    }

    /// Every kernel, starting with the current one.
    pub fn list(&self) -> Result<Vec<Kernel>> {
        Ok(self.entries()?.iter().rev().map(|entry| self.kernel(entry)).collect())
    }

    /// Makes a kernel the current one. It replaces any of the same version.
    pub fn add(&self, prepared: &Prepared) -> Result<Kernel> {
        let Prepared { image, initramfs: [initramfs, nested] } = prepared;
        let digest = Sha256::new().chain_update(&image.elf).chain_update(initramfs).finalize();
        let digest = cofferdam_wire::hex(&digest[..16]);
        let entry = Entry { version: image.version.clone(), digest };
        let (kernel, directory) = (self.kernel(&entry), self.files().join(&entry.digest));
        self.change(|entries| {
            fs::create_dir_all(&directory)
                .and_then(|()| self.replace(&directory, IMAGE, &image.elf))
                .and_then(|()| self.replace(&directory, INITRAMFS, initramfs))
                .and_then(|()| self.replace(&directory, NESTED, nested))
                .and_then(|()| File::open(self.files())?.sync_all())
                .step(format_args!("store the kernel in {}", self.directory.display()))?;
            entries.retain(|other| other.version != entry.version);
            entries.push(entry);
            Ok(())
        })?;
        Ok(kernel)
    }

    pub fn remove(&self, version: &str) -> Result<()> {
        self.change(|entries| {
            let position = entries.iter().position(|entry| entry.version == version).ok_or_else(|| {
                Failure::new(format_args!("remove the kernel {version}"), "there is none of that version")
                    .remedy("`cofferdam kernel ls` lists them")
            })?;
            entries.remove(position);
            Ok(())
        })
    }

    fn files(&self) -> PathBuf {
        self.directory.join(FILES)
    }

    fn kernel(&self, entry: &Entry) -> Kernel {
        let directory = self.files().join(&entry.digest);
        let version = entry.version.clone();
        Kernel { version, image: directory.join(IMAGE), initramfs: directory.join(INITRAMFS) }
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        let step = format!("read the kernel store {}", self.directory.display());
        let bytes = match compression::read_file(&self.directory.join(INDEX), 16 * MIB) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.step(&step)?,
        };
        let damaged = |error| {
            Failure::new(&step, format_args!("its index is damaged ({error})"))
                .remedy("delete that directory and run `cofferdam kernel add`")
        };
        let index: Index<serde_json::Value> = serde_json::from_slice(&bytes).map_err(damaged)?;
        if index.format != FORMAT {
            return Err(Failure::new(&step, format_args!("it has format {}, not {FORMAT}", index.format))
                .remedy("use the release of Cofferdam that wrote it, or delete that directory"));
        }
        serde_json::from_value(index.kernels).map_err(damaged)
    }

    fn change(&self, edit: impl FnOnce(&mut Vec<Entry>) -> Result<()>) -> Result<()> {
        let step = format!("change the kernel store {}", self.directory.display());
        let lock = File::open(&self.directory).step(&step)?;
        lock.lock().step(&step)?;
        let mut kernels = self.entries()?;
        let result = edit(&mut kernels).and_then(|()| {
            let index = serde_json::to_vec(&Index { format: FORMAT, kernels }).step(&step)?;
            self.replace(&self.directory, INDEX, &index).step(&step)
        });
        self.sweep();
        result
    }

    /// Writes a file durably, and in one step. The caller holds the lock.
    fn replace(&self, directory: &Path, name: &str, content: &[u8]) -> io::Result<()> {
        fs::create_dir_all(self.files())?;
        let partial = self.files().join("partial");
        let mut file = File::create(&partial)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        fs::rename(partial, directory.join(name))?;
        File::open(directory)?.sync_all()
    }

    /// Deletes what was removed, replaced or left half written. The next change retries what this cannot.
    fn sweep(&self) {
        let (Ok(entries), Ok(found)) = (self.entries(), fs::read_dir(self.files())) else { return };
        for file in found.flatten() {
            if entries.iter().all(|entry| file.file_name() != entry.digest.as_str()) {
                let _ = fs::remove_dir_all(file.path()).or_else(|_| fs::remove_file(file.path()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::Image;

    fn add(store: &Store, version: &str, build: &str) -> Result<Kernel> {
        let image = Image { version: version.into(), elf: format!("{version} {build}").into() };
        store.add(&Prepared { image, initramfs: [build.into(), Vec::new()] })
    }

    #[test]
    fn the_last_added_is_current_and_replaces_its_version() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        assert!(store.current().unwrap_err().to_string().contains("run `cofferdam kernel add`"));
        let [old, other, new] = [("6.1", "a"), ("6.12", "a"), ("6.1", "b")]
            .map(|(version, build)| add(&store, version, build).unwrap());
        assert_eq!(store.list().unwrap(), [new.clone(), other.clone()]);
        assert!(!old.image.exists() && new.image.exists());
        store.remove("6.1").unwrap();
        assert_eq!(store.current().unwrap(), other);
    }

    #[test]
    fn concurrent_writers_lose_nothing_and_sweep_what_a_crash_left() {
        let directory = tempfile::tempdir().unwrap();
        let store = &Store::open(directory.path()).unwrap();
        fs::create_dir_all(store.files().join("abandoned")).unwrap();
        std::thread::scope(|scope| {
            for minor in 0..16 {
                scope.spawn(move || add(store, &format!("6.{}", minor / 2), &minor.to_string()).unwrap());
            }
        });
        assert_eq!(store.list().unwrap().iter().filter(|kernel| kernel.initramfs.exists()).count(), 8);
        assert_eq!(fs::read_dir(store.files()).unwrap().count(), 8);
    }

    #[test]
    fn an_index_that_is_not_understood_is_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let kernel = add(&store, "6.1", "a").unwrap();
        for (index, complaint) in [(r#"{"format": 2}"#, "format 2"), ("{", "damaged")] {
            fs::write(directory.path().join(INDEX), index).unwrap();
            assert!(add(&store, "6.12", "a").unwrap_err().to_string().contains(complaint));
            assert!(kernel.image.exists());
        }
    }
}
