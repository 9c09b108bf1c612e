//! `cofferdam kernel`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use cofferdam_kernel::apt::Offer;
use cofferdam_kernel::{Prepared, Store};
use cofferdam_options::paths::path;
use cofferdam_options::print;
use cofferdam_policy::printable;
use cofferdam_state::state_directory;
use cofferdam_wire::Result;
use serde_json::{Value, json};

use crate::Status;

#[derive(Subcommand)]
pub enum Command {
    /// Store a guest kernel, make it the current one, and print its version
    Add {
        /// A Debian or Ubuntu kernel package, a bzImage or an ELF kernel [default: download one with apt, else take an installed one]
        #[arg(value_parser = path())]
        path: Option<PathBuf>,
        /// The kernel's modules: a directory, or a package of them [default: look beside PATH]
        #[arg(long, value_name = "DIR", requires = "path", value_parser = path())]
        modules: Option<PathBuf>,
    },
    /// List the guest kernels, starting with the current one
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a guest kernel
    Rm {
        /// A version, as `kernel ls` prints it
        #[arg(id = "kernel", value_name = "VERSION")]
        version: String,
    },
}

pub fn run(command: Command) -> Status {
    let store = Store::open(&state_directory("kernels")?)?;
    let result = match command {
        Command::Add { path, modules } => add(&store, path.as_deref(), modules.as_deref()),
        Command::Ls { json } => list(&store, json),
        Command::Rm { version } => store.remove(&version),
    };
    // A failure can quote a damaged file.
    result.map_err(|failure| printable(failure.to_string().as_bytes(), 2000))?;
    Ok(0)
}

fn add(store: &Store, path: Option<&Path>, modules: Option<&Path>) -> Result<()> {
    let prepared = match path {
        Some(path) => Prepared::from_path(path, modules)?,
        None => fetch(&cofferdam_blueprint::untrusted(&Default::default(), None))?,
    };
    print::line(store.add(&prepared)?.version)
}

/// From apt, or else from this host's own files.
pub fn fetch(untrusted: &[PathBuf]) -> Result<Prepared> {
    download(&|name| cofferdam_blueprint::installation::trusted_command(name, untrusted)).or_else(|failure| {
        let prepared = Prepared::installed().map_err(|other| failure.detail(&format!("\ncofferdam: {other}")))?;
        print::note("apt gave no kernel, so this takes one that is installed here; guests will share more of the host's bugs");
        Ok(prepared)
    })
}

fn download(find: cofferdam_kernel::apt::Find<'_>) -> Result<Prepared> {
    let offer = Offer::choose(find)?;
    if offer.shares_host_branch {
        print::note("apt offers only the host's kernel branch, so guests will share more of its bugs");
    }
    print::note(format_args!("downloading Linux {}", offer.version));
    let bar = crate::progress::Bar::new();
    cofferdam_image::Progress::begin(&bar, "kernel", None);
    offer.download(find, |bytes| bar.set(bytes))
}

fn list(store: &Store, json: bool) -> Result<()> {
    let kernels = store.list()?;
    if json {
        let reports = kernels.iter().enumerate().map(|(index, kernel)| {
            json!({
                "version": kernel.version,
                "current": index == 0,
                "image": kernel.image.to_string_lossy(),
                "initramfs": kernel.initramfs.to_string_lossy(),
            })
        });
        return print::line(json!({ "kernels": reports.collect::<Value>() }));
    }
    if kernels.is_empty() {
        print::note("there is no guest kernel; run `cofferdam kernel add`");
    }
    for (index, kernel) in kernels.iter().enumerate() {
        print::line(format_args!("{}{}", kernel.version, if index == 0 { " (current)" } else { "" }))?;
    }
    Ok(())
}
