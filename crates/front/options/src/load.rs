//! Reads a policy file, and those that it extends.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::paths::absolute;
use cofferdam_policy::{Layers, MAX_FILE_BYTES, ParseError, Policy};
use cofferdam_state::caller_home;
use cofferdam_wire::{Failure, Step};

const MAX_FILES: usize = 32;

#[derive(Default)]
pub struct Loaded {
    pub policy: Policy,
    /// Every file that went into it.
    pub files: Vec<PathBuf>,
}

/// A fault in what a file says.
#[derive(Debug)]
pub struct Fault {
    pub file: PathBuf,
    pub error: ParseError,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.file.display(), self.error)
    }
}

impl Error for Fault {}

#[derive(Default)]
struct Loader {
    layers: Layers,
    files: Vec<PathBuf>,
    /// Without links: the files that are being read, outermost first, and those that are done.
    open: Vec<PathBuf>,
    done: Vec<PathBuf>,
}

pub fn load(path: &Path) -> Result<Loaded, Box<dyn Error>> {
    load_over(Layers::default(), path)
}

/// The file adds to `layers`, and overrides them.
pub(crate) fn load_over(layers: Layers, path: &Path) -> Result<Loaded, Box<dyn Error>> {
    let mut loader = Loader { layers, ..Loader::default() };
    let own = loader.add(path)?;
    let policy = if loader.layers.is_empty() {
        own
    } else {
        loader.layers.finish().step(format_args!("combine {} with what it extends", path.display()))?
    };
    cofferdam_blueprint::check_hidden(&policy)?;
    cofferdam_supervisor::effective_rules(&policy.watch)?;
    cofferdam_jail::Narrowed::new(policy.syscalls.allow.as_deref())?;
    Ok(Loaded { policy, files: loader.files })
}

/// Stops just past the size at which the parsers refuse a file.
pub fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read_policy(path: &Path) -> Result<Vec<u8>, Failure> {
    read(path)
        .step(format_args!("read the policy {}", path.display()))
        .map_err(|error| error.remedy("check the path, or write a policy with `cofferdam policy init`"))
}

impl Loader {
    fn add(&mut self, path: &Path) -> Result<Policy, Box<dyn Error>> {
        let (bytes, whole) = (read_policy(path)?, absolute(path)?);
        let mut policy = Policy::parse(&bytes).map_err(|error| Fault { file: path.into(), error })?;
        policy.anchor(whole.parent().unwrap_or(Path::new("/")), caller_home().as_deref())?;
        if policy.profile.is_some() {
            return Err(Failure::new(
                format_args!("read {}", path.display()),
                "only a profile can have `[profile]`",
            )
            .remedy("move the file to your profiles, and name it with --profile; docs/profiles.md says where")
            .into());
        }
        self.open.push(whole.canonicalize().unwrap_or_else(|_| whole.clone()));
        self.files.push(whole);
        for parent in &policy.extends {
            let (step, real) = (
                format_args!("extend {}", path.display()),
                parent.0.canonicalize().unwrap_or_else(|_| parent.0.clone()),
            );
            if let Some(start) = self.open.iter().position(|open| *open == real) {
                let names: Vec<_> =
                    self.open[start..].iter().chain([&real]).map(|file| file.display().to_string()).collect();
                return Err(Failure::new(
                    step,
                    format_args!("there is a cycle: {}", names.join(" extends ")),
                )
                .remedy("remove one link")
                .into());
            } else if self.files.len() >= MAX_FILES {
                return Err(Failure::new(step, format_args!("that makes over {MAX_FILES} files"))
                    .remedy("merge some")
                    .into());
            } else if self.done.contains(&real) {
                // Read again, it would undo what a file between had overridden.
                self.files.push(parent.0.clone());
            } else {
                self.add(&parent.0)?;
            }
        }
        self.done.extend(self.open.pop());
        if !policy.extends.is_empty() || !self.open.is_empty() || !self.layers.is_empty() {
            self.layers.add(&bytes, &policy).step(format_args!("read {}", path.display()))?;
        }
        Ok(policy)
    }
}
