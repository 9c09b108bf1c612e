//! Importing from a directory, a tar archive, an OCI layout or the output of `docker save`.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::{Digest, Measured};
use crate::manifest::{Chosen, Configuration, Layer, Manifest, Source, Unpacked, parse, read_document};
use crate::pack::pack;
use crate::store::{Name, Origin};
use crate::unpack::Unpacker;
use crate::{Options, Store, Summary, invalid, shown};

impl Store {
    /// Stores what is at `path` as `name`, replacing any image of that name.
    pub fn import(&self, name: &str, path: &Path, options: Options<'_>) -> Result<Summary> {
        let name = Name::new(name)?;
        let step = format!("import {}", shown(path.as_os_str().as_encoded_bytes()));
        let source = File::open(path).step(&step)?;
        let metadata = source.metadata().step(&step)?;
        let work = self.begin()?;
        let root = work.root();

        let unpacked = if metadata.is_dir() {
            let layout = Layout(source);
            if let Some(format) = layout.format() {
                layout.unpack(format, &name, &root, options)?
            } else if path.canonicalize().is_ok_and(|path| root.starts_with(path)) {
                return Err(Failure::new(step, "it holds the image store itself"));
            } else {
                unpack_alone(&root, None, options, &step, |jail| pack(layout.0.as_fd(), jail))?
            }
        } else {
            let size = metadata.is_file().then_some(metadata.len());
            let mut content = Measured::new(source, options.limits.bytes);
            let alone =
                unpack_alone(&root, size, options, &step, |jail| io::copy(&mut content, jail).map(drop))?;
            // Only now does it show whether the archive was the tree itself, or held its layers.
            let layout = Layout(File::open(&root).step(&step)?);
            if let Some(format) = layout.format() {
                let archive = root.with_file_name("archive");
                fs::rename(&root, &archive).step(&step)?;
                let unpacked = layout.unpack(format, &name, &root, options)?;
                fs::remove_dir_all(archive).step(&step)?;
                unpacked
            } else {
                alone
            }
        };
        self.commit(work, &name, unpacked, Origin::default(), options.limits)
    }
}

/// Unpacks one archive that has no digest, so that only its end marker shows it to be whole.
fn unpack_alone(
    root: &Path,
    size: Option<u64>,
    options: Options<'_>,
    step: &str,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<Unpacked> {
    let unpacker = Unpacker::start(root, options.limits)?;
    options.progress.begin("reading", size);
    if !unpacker.apply(options.progress, write).step(step)?.terminated {
        return Err(Failure::new(step, "the archive is cut short"));
    }
    Ok(Unpacked { owners: unpacker.finish().step(step)?, ..Unpacked::default() })
}

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

enum Format {
    Docker(Vec<Saved>),
    Oci,
}

/// A directory that may hold images.
struct Layout(File);

impl Layout {
    /// Newer versions of Docker write both formats, and only its own is sure to list just what is there.
    fn format(&self) -> Option<Format> {
        match self.document::<Vec<Saved>>("manifest.json", None) {
            Ok(images) if !images.is_empty() => Some(Format::Docker(images)),
            _ => self.open("oci-layout").is_ok().then_some(Format::Oci),
        }
    }

    /// Links are followed, since `docker save` shares layers by them, but never out of the directory.
    fn open(&self, path: &str) -> io::Result<File> {
        let how = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = || {
            openat2(&self.0, path, how, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS)
        };
        // A rename anywhere on the machine can make the kernel give up on a `..`.
        let opened = (0..16).map(|_| open()).find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)));
        let file = File::from(opened.unwrap_or_else(open).map_err(|errno| match errno {
            rustix::io::Errno::XDEV => invalid(format!("{} leads out of the image", shown(path))),
            errno => invalid(format!("{}: {errno}", shown(path))),
        })?);
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(invalid(format!("{} is not a file", shown(path))))
        }
    }

    fn document<T: DeserializeOwned>(&self, path: &str, expected: Option<&Digest>) -> io::Result<T> {
        parse(&read_document(self.open(path)?)?, expected)
    }

    fn unpack(mut self, format: Format, name: &Name, root: &Path, options: Options<'_>) -> Result<Unpacked> {
        match format {
            Format::Docker(images) => {
                let image = choose(images, name, |image| image.repo_tags.clone().unwrap_or_default())?;
                let stem = Path::new(&image.config).file_stem().unwrap_or_default().to_string_lossy();
                let digest = format!("sha256:{}", stem.trim_start_matches("sha256:")).parse().ok();
                let configuration: Configuration =
                    self.document(&image.config, digest.as_ref()).step("read the image's configuration")?;
                configuration.check_platform(options.platform)?;
                let layers = image.layers.iter().map(|path| {
                    let file = self.open(path)?;
                    Ok(Layer { size: file.metadata()?.len(), content: Box::new(file), digest: None })
                });
                configuration.unpack(layers, root, options)
            }
            Format::Oci => {
                let step = "read the layout's index.json";
                let bytes = self.open("index.json").and_then(read_document).step(step)?;
                let mut index: Manifest = parse(&bytes, None).step(step)?;
                let mut offers = index.manifests.clone().unwrap_or_default();
                offers.retain(|offer| offer.is_for(options.platform));
                if offers.iter().any(|offer| offer.digest != offers[0].digest) {
                    let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
                    let offer = choose(offers, name, |offer| {
                        keys.iter().filter_map(|key| offer.annotations.as_ref()?.get(*key).cloned()).collect()
                    })?;
                    index.manifests = Some(vec![offer]);
                }
                Chosen::find(&mut self, index, Digest::of(&bytes), options.platform)?
                    .unpack(&mut self, root, options)
            }
        }
    }
}

impl Source for Layout {
    fn manifest(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        self.blob(digest)
    }

    fn blob(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(self.open(&format!("blobs/sha256/{}", digest.hex()))?))
    }
}

/// The only image, or else the one that is tagged with the name being imported.
fn choose<T>(mut images: Vec<T>, name: &Name, tags: impl Fn(&T) -> Vec<String>) -> Result<T> {
    let is_wanted = |image: &T| tags(image).iter().any(|tag| Name::new(tag).is_ok_and(|tag| tag == *name));
    match images.iter().position(|image| images.len() == 1 || is_wanted(image)) {
        Some(index) => Ok(images.swap_remove(index)),
        None => {
            let all = shown(images.iter().flat_map(tags).collect::<Vec<_>>().join(", "));
            Err(Failure::new("choose an image", format_args!("there are several, tagged [{all}]"))
                .remedy("give one of the tags as the name"))
        }
    }
}
