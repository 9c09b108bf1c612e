//! The JSON documents that describe an image, and the way from them to its tree.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, io};

use cofferdam_wire::{Failure, Owner, Result, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::{Digest, Measured};
use crate::unpack::Unpacker;
use crate::{Options, invalid, shown};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub(crate) const MAX_LAYERS: usize = 512;
const MAX_NESTING: usize = 4;

/// What an image says about the processes that run in it. The text is the image's, so escape it to show it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub working_directory: Option<String>,
    /// Its entry point, and then its command.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
}

/// What is known of an image besides its tree.
#[derive(Default)]
pub(crate) struct Unpacked {
    pub config: Config,
    /// In the order of a walk.
    pub owners: Vec<Owner>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub fn host() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { os: "linux".into(), architecture: architecture.into(), variant: None }
    }

    /// What an image leaves unsaid is taken to fit.
    fn accepts(&self, offered: &Self) -> bool {
        let fits = |wanted: &str, offered: &str| offered.is_empty() || wanted == offered;
        fits(&self.os, &offered.os)
            && fits(&self.architecture, &offered.architecture)
            && self
                .variant
                .as_ref()
                .zip(offered.variant.as_ref())
                .is_none_or(|(wanted, offered)| fits(wanted, offered))
    }

    fn missing(&self, offered: impl Iterator<Item = String>) -> Failure {
        let offered = shown(offered.collect::<Vec<_>>().join(", "));
        Failure::new(format_args!("find an image for {self}"), format_args!("there is only [{offered}]"))
            .remedy("choose with --platform")
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let parts: Vec<_> = text.split('/').collect();
        match parts[..] {
            [os, architecture, ref variant @ ..] if variant.len() < 2 && !parts.contains(&"") => Ok(Self {
                os: os.into(),
                architecture: architecture.into(),
                variant: variant.first().map(|variant| (*variant).into()),
            }),
            _ => Err("write OS/ARCH or OS/ARCH/VARIANT, such as linux/arm64"),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)?;
        self.variant.as_ref().map_or(Ok(()), |variant| write!(formatter, "/{variant}"))
    }
}

#[derive(Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<HashMap<String, String>>,
}

impl Descriptor {
    pub fn is_for(&self, platform: &Platform) -> bool {
        self.platform.as_ref().is_none_or(|offered| platform.accepts(offered))
    }
}

/// An index, which has `manifests`, or an image's manifest, which has the other two.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(crate) struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: Layers,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Layers {
    diff_ids: Option<Vec<Digest>>,
}

pub(crate) fn read_document(source: impl Read) -> io::Result<Vec<u8>> {
    cofferdam_wire::read_within(source, MAX_DOCUMENT_BYTES)?
        .ok_or_else(|| invalid(format!("it is over {MAX_DOCUMENT_BYTES} bytes")))
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], expected: Option<&Digest>) -> io::Result<T> {
    expected.map_or(Ok(()), |expected| Digest::of(bytes).expect(expected))?;
    serde_json::from_slice(bytes).map_err(|error| invalid(shown(error.to_string())))
}

/// A layer's bytes, with the digest that they must have if one is known.
pub(crate) struct Layer {
    pub content: Box<dyn Read>,
    pub size: u64,
    pub digest: Option<Digest>,
}

/// Where content is found by digest: a registry or an OCI layout. Nothing from it is believed unchecked.
pub(crate) trait Source {
    fn manifest(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>>;
    fn blob(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>>;
}

fn fetch<T: DeserializeOwned>(content: io::Result<Box<dyn Read>>, digest: &Digest) -> io::Result<T> {
    parse(&read_document(content?)?, Some(digest))
}

/// One image, chosen from any indexes above it.
pub(crate) struct Chosen {
    pub digest: Digest,
    configuration: Configuration,
    pub layers: Vec<Descriptor>,
}

impl Chosen {
    pub fn find(
        source: &mut impl Source,
        mut manifest: Manifest,
        mut digest: Digest,
        platform: &Platform,
    ) -> Result<Self> {
        for _ in 0..MAX_NESTING {
            let Some(offers) = &manifest.manifests else { break };
            // With no variant asked for, the plain one runs on the most machines.
            let is_other_variant = |offer: &&Descriptor| {
                offer.platform.as_ref().is_none_or(|offer| offer.variant != platform.variant)
            };
            let offer = offers.iter().filter(|offer| offer.is_for(platform)).min_by_key(is_other_variant);
            let offered = offers.iter().flat_map(|offer| &offer.platform).map(ToString::to_string);
            digest = offer.ok_or_else(|| platform.missing(offered))?.digest.clone();
            manifest =
                fetch(source.manifest(&digest), &digest).step(format_args!("read the manifest {digest}"))?;
        }
        let (Some(config), Some(layers)) = (manifest.config, manifest.layers) else {
            return Err(Failure::new(
                format_args!("read the manifest {digest}"),
                "it is not an OCI or Docker schema 2 image",
            ));
        };
        let configuration: Configuration =
            fetch(source.blob(&config.digest), &config.digest).step("read the image's configuration")?;
        configuration.check_platform(platform)?;
        Ok(Self { digest, configuration, layers })
    }

    pub fn unpack(self, source: &mut impl Source, root: &Path, options: Options<'_>) -> Result<Unpacked> {
        let layers = self.layers.into_iter().map(|Descriptor { digest, size, .. }| {
            Ok(Layer { content: source.blob(&digest)?, size, digest: Some(digest) })
        });
        self.configuration.unpack(layers, root, options)
    }
}

impl Configuration {
    pub fn check_platform(&self, wanted: &Platform) -> Result<()> {
        if wanted.accepts(&self.platform) {
            Ok(())
        } else {
            Err(wanted.missing([self.platform.to_string()].into_iter()))
        }
    }

    /// Builds the tree at `root`. Each layer must have, decompressed, the digest that is listed here.
    pub fn unpack(
        self,
        layers: impl ExactSizeIterator<Item = io::Result<Layer>>,
        root: &Path,
        options: Options<'_>,
    ) -> Result<Unpacked> {
        let (listed, count) = (self.rootfs.diff_ids.unwrap_or_default(), layers.len());
        if count > MAX_LAYERS || listed.len() != count {
            let cause = format!(
                "it has {count} layers, its configuration lists {}, and the limit is {MAX_LAYERS}",
                listed.len()
            );
            return Err(Failure::new("unpack the image", cause));
        }
        let unpacker = Unpacker::start(root, options.limits)?;
        for (index, (layer, listed)) in layers.zip(&listed).enumerate() {
            let label = format!("layer {} of {count}", index + 1);
            let layer = layer.step(format_args!("read {label}"))?;
            options.progress.begin(&label, Some(layer.size));
            let applied = unpacker.apply(options.progress, |jail| layer.copy(jail, options.limits.bytes));
            applied.and_then(|applied| applied.digest.expect(listed)).step(format_args!("unpack {label}"))?;
        }
        let owners = unpacker.finish().step("unpack the image")?;

        let process = self.config.unwrap_or_default();
        let usable = |text: &String| !text.is_empty() && !text.contains('\0');
        let is_variable = |text: &String| usable(text) && text.find('=').is_some_and(|index| index > 0);
        let config = Config {
            env: process.env.into_iter().flatten().filter(is_variable).collect(),
            user: process.user.filter(usable),
            working_directory: process.working_dir.filter(usable),
            // An entry point that is one empty word is Docker's way of having none.
            command: process
                .entrypoint
                .filter(|words| words != &[""])
                .into_iter()
                .chain(process.cmd)
                .flatten()
                .collect(),
        };
        Ok(Unpacked { config, owners })
    }
}

impl Layer {
    fn copy(self, output: &mut dyn io::Write, limit: u64) -> io::Result<()> {
        let mut content = Measured::new(self.content.take(self.size.saturating_add(1)), limit);
        if io::copy(&mut content, output)? != self.size {
            return Err(invalid(format!("its size is not {} bytes, as listed", self.size)));
        }
        self.digest.map_or(Ok(()), |expected| content.digest().expect(&expected))
    }
}
