//! From what the user names to the two files that a VMM boots.

use std::fs;
use std::path::{Path, PathBuf};

use cofferdam_wire::{Failure, Result, Step};

use crate::image::Image;
use crate::modules::{BUILT_IN_LIST, Modules};
use crate::package::{Contents, is_package};
use crate::{compression, image};

/// A kernel that has passed every check, ready to be stored.
pub struct Prepared {
    pub(crate) image: Image,
    pub(crate) initramfs: [Vec<u8>; 2],
}

impl Prepared {
    /// Reads a package or a kernel file. `modules` is a directory, or a package of modules.
    pub fn from_path(path: &Path, modules: Option<&Path>) -> Result<Self> {
        let step = format!("read the kernel {}", path.display());
        let file = compression::read_file(path, image::SIZE_LIMIT).step(&step)?;
        let mut contents = Contents::new().step("make a temporary directory")?;
        let kernel = if is_package(&file) {
            contents.unpack(&file).step(&step)?;
            contents.kernel.take().ok_or_else(|| {
                Failure::new(&step, "the package holds no kernel")
                    .remedy("pass the one with a version in its name, not a metapackage")
            })?
        } else {
            file
        };
        let image = Image::parse(kernel).step(&step)?;
        match modules {
            Some(modules) => Self::with_modules_at(image, modules),
            None if !contents.modules.built_in.is_empty() => Self::new(image, &contents.modules),
            None => {
                let found = beside(path, &image.version).ok_or_else(|| {
                    Failure::new(
                        format_args!("find the modules of {}", image.version),
                        "they are not beside it",
                    )
                    .remedy("name their directory or package with --modules")
                })?;
                Self::with_modules_at(image, &found)
            }
        }
    }

    /// The newest kernel that is installed on this host and will do, unless there is none. One of another version than the
    /// running one shares fewer of its bugs.
    pub fn installed() -> Result<Self> {
        let running = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let tops = ["/lib/modules", "/run/booted-system/kernel-modules/lib/modules"]
            .into_iter()
            .flat_map(fs::read_dir);
        let mut found: Vec<_> = tops.flatten().flatten().map(|entry| entry.path()).collect();
        found.sort_by_cached_key(|modules| {
            (!modules.ends_with(running.trim()), modules.metadata().and_then(|it| it.modified()).ok())
        });
        let mut failure = Failure::new("find a kernel on this host", "none is installed with its modules");
        for modules in found.iter().rev() {
            let name = format!("/boot/vmlinuz-{}", modules.file_name().unwrap_or_default().display());
            let files = [modules.join("vmlinuz"), name.into(), "/run/booted-system/kernel".into()];
            match files.iter().find(|file| file.exists()).map(|file| Self::from_path(file, Some(modules))) {
                Some(Ok(prepared)) => return Ok(prepared),
                Some(Err(cause)) => failure = cause,
                None => {}
            }
        }
        Err(failure)
    }

    /// Reads packages that hold one kernel and its modules between them.
    pub(crate) fn from_packages(packages: &[PathBuf]) -> Result<Self> {
        let step = "read the downloaded kernel";
        let mut contents = unpack(packages)?;
        let kernel = contents.kernel.take().ok_or("no package holds one").step(step)?;
        Self::new(Image::parse(kernel).step(step)?, &contents.modules)
    }

    fn with_modules_at(image: Image, path: &Path) -> Result<Self> {
        if path.is_file() {
            return Self::new(image, &unpack(&[path.to_owned()])?.modules);
        }
        let step = format!("read the modules in {}", path.display());
        fs::metadata(path).step(&step)?;
        let directory = module_directory(path, &image.version).ok_or_else(|| {
            Failure::new(&step, format_args!("there is no {BUILT_IN_LIST}"))
                .remedy(format!("name a directory like /lib/modules/{}", image.version))
        })?;
        Self::new(image, &Modules::in_directory(&directory).step(&step)?)
    }

    fn new(image: Image, modules: &Modules) -> Result<Self> {
        Ok(Self { initramfs: modules.initramfs(&image.version)?, image })
    }
}

fn unpack(packages: &[PathBuf]) -> Result<Contents> {
    let mut contents = Contents::new().step("make a temporary directory")?;
    for path in packages {
        compression::read_file(path, image::SIZE_LIMIT)
            .and_then(|package| contents.unpack(&package))
            .step(format_args!("read the package {}", path.display()))?;
    }
    Ok(contents)
}

fn module_directory(top: &Path, version: &str) -> Option<PathBuf> {
    let below = ["", "lib/modules", "usr/lib/modules"].map(|parent| top.join(parent).join(version));
    below.into_iter().chain([top.to_owned()]).find(|directory| directory.join(BUILT_IN_LIST).is_file())
}

/// Looks where an installed or unpacked kernel has its modules, then for Ubuntu's package of them.
fn beside(kernel: &Path, version: &str) -> Option<PathBuf> {
    let kernel = kernel.canonicalize().ok()?;
    let prefix = format!("linux-modules-{version}_");
    kernel.ancestors().skip(1).take(2).find_map(|top| module_directory(top, version)).or_else(|| {
        let names = fs::read_dir(kernel.parent()?).ok()?.flatten().map(|entry| entry.file_name());
        let is_wanted = |name: &String| name.starts_with(&prefix) && name.ends_with(".deb");
        let name = names.filter_map(|name| name.into_string().ok()).filter(is_wanted).max()?;
        Some(kernel.with_file_name(name))
    })
}
