//! `cofferdam image`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use cofferdam_image::{Limits, Options, Platform, Store, Summary};
use cofferdam_options::paths::path;
use cofferdam_options::print;
use cofferdam_policy::Size;
use cofferdam_state::state_directory;
use cofferdam_wire::Result;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::Status;
use crate::progress::Bar;

#[derive(Subcommand)]
pub enum Command {
    /// Store a directory, a tar archive, an OCI layout or the output of `docker save` as an image
    Import {
        /// What to call it; an image of this name is replaced
        name: String,
        /// A directory or an archive, which may be compressed with gzip or zstd
        #[arg(value_parser = path())]
        path: PathBuf,
        #[command(flatten)]
        intake: Intake,
    },
    /// Download an image from a registry
    Pull {
        /// The image, as REGISTRY/REPOSITORY:TAG or with @DIGEST; the registry and the tag are optional
        #[arg(value_name = "REF")]
        reference: String,
        /// What to call it [default: REF]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        intake: Intake,
    },
    /// List the images
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images; sandboxes that are using them carry on
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct Intake {
    /// The platform to choose [default: this machine's]
    #[arg(long, value_name = "OS/ARCH")]
    platform: Option<Platform>,
    /// The most that the layers may hold, decompressed [default: 32GiB]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// The most files, directories and links that the layers may hold
    #[arg(long, value_name = "N", default_value_t = Limits::DEFAULT.files)]
    max_files: u64,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(command: Command) -> Status {
    let store = store()?;
    match command {
        Command::Import { name, path, intake } => {
            intake.run(|options| store.import(&name, &path, options))?
        }
        Command::Pull { reference, name, intake } => {
            intake.run(|options| store.pull(name.as_ref().unwrap_or(&reference), &reference, options))?;
        }
        Command::Ls { json: true } => print::line(store.list()?.iter().map(report).collect::<Value>())?,
        Command::Ls { json: false } => table(&store.list()?)?,
        Command::Rm { names } => names.iter().try_for_each(|name| store.remove(name))?,
    }
    Ok(0)
}

impl Intake {
    fn run(self, add: impl FnOnce(Options<'_>) -> Result<Summary>) -> Result<()> {
        let limits =
            Limits { bytes: self.max_size.map_or(Limits::DEFAULT.bytes, Size::bytes), files: self.max_files };
        let platform = self.platform.unwrap_or_else(Platform::host);
        let bar = Bar::new();
        let untrusted = cofferdam_blueprint::untrusted(&Default::default(), None);
        let helpers = &|name: &str| cofferdam_blueprint::installation::trusted_command(name, &untrusted);
        let image = add(Options { platform: &platform, limits, progress: &bar, helpers })?;
        drop(bar);
        print::line(if self.json {
            report(&image).to_string()
        } else {
            format!("{} {}", image.name, image.digest)
        })
    }
}

pub fn store() -> Result<Store> {
    let mut store = Store::open(&state_directory("images")?)?;
    store.in_use = cofferdam_state::registry::images_in_use;
    Ok(store)
}

fn report(image: &Summary) -> Value {
    json!({
        "name": image.name,
        "digest": image.digest,
        "manifest": image.manifest,
        "bytes": image.bytes,
        "added": humantime::format_rfc3339_seconds(image.added).to_string(),
        "config": image.config,
    })
}

fn table(images: &[Summary]) -> Result<()> {
    let width = images.iter().map(|image| image.name.len()).fold("NAME".len(), usize::max);
    let row = |name: &str, digest: &str, size: &str, added: &str| {
        print::line(format_args!("{name:width$}  {digest:19.19}  {size:>11}  {added}"))
    };
    row("NAME", "DIGEST", "SIZE", "ADDED")?;
    images.iter().try_for_each(|image| {
        let added = humantime::format_rfc3339_seconds(image.added).to_string();
        row(&image.name, &image.digest, &HumanBytes(image.bytes).to_string(), &added)
    })
}
