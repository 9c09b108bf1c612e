//! Profiles: policies that are added by name, and that first look around the machine.

mod discover;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use cofferdam_blueprint::installation::{Installation, find, is_trusted, outermost, trusted_path};
use cofferdam_policy::{Policy, PolicyPath, Profile, Secret, Source, Variable};
use cofferdam_state::{caller_home, check_name, quoted};
use cofferdam_wire::{Failure, Step};
pub use discover::secret;

use crate::load::{Fault, read_policy};

macro_rules! built_in {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*] };
}

const BUILT_IN: &[(&str, &str)] =
    built_in!("claude" "codex" "gemini" "opencode" "github" "go" "java" "node" "python" "rust");

/// These may hold a registry's password.
const SETTINGS: [&str; 6] = ["pip.conf", ".condarc", "condarc", "condarc.d", "etc/npmrc", "credentials.toml"];

/// A profile as it is written.
pub struct Written {
    pub name: String,
    /// A built-in one has none.
    pub file: Option<PathBuf>,
    pub(crate) bytes: Vec<u8>,
    pub(crate) policy: Policy,
    pub about: Profile,
}

/// Where the caller's own profiles are.
pub fn directory() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(caller_home()?.join(".config")))?.join("cofferdam/profiles"))
}

/// Each name, with its file if the caller has one, which then takes the place of a built-in one.
pub fn names() -> BTreeMap<String, Option<PathBuf>> {
    let files = directory().into_iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
    let own = files.filter_map(|file| {
        Some((check_name(file.file_name().to_str()?.strip_suffix(".toml")?).ok()?, Some(file.path())))
    });
    BUILT_IN.iter().map(|(name, _)| (name.to_string(), None)).chain(own).collect()
}

impl Written {
    pub fn read(name: &str) -> Result<Self, Box<dyn Error>> {
        let mut all = names();
        let Some(file) = all.remove(name) else {
            let place = directory()
                .map(|place| format!(", or write your own in {}", place.display()))
                .unwrap_or_default();
            let step = format!("use the profile `{}`", cofferdam_policy::printable(name.as_bytes(), 80));
            let known: Vec<_> = all.into_keys().collect();
            return Err(Failure::new(step, "there is none of that name")
                .remedy(format!("name one of {}{place}", known.join(", ")))
                .into());
        };
        let untrusted = cofferdam_blueprint::untrusted(&Policy::default(), None);
        if let Some(file) = file.as_deref().filter(|file| !is_trusted(file, &untrusted)) {
            let failure = Failure::new(
                format_args!("use the profile {}", quoted(file)),
                "it leads into a directory that sandboxes write",
            );
            return Err(failure.remedy("read it, and put a copy in place of the link").into());
        }
        let built_in = BUILT_IN.iter().find(|(known, _)| *known == name).map_or("", |(_, text)| text);
        let bytes = file.as_deref().map_or_else(|| Ok(built_in.into()), read_policy)?;
        let mut policy = Policy::parse(&bytes)
            .map_err(|error| Fault { file: file.clone().unwrap_or(name.into()), error })?;
        policy.anchor(
            file.as_deref().and_then(Path::parent).unwrap_or("/".as_ref()),
            caller_home().as_deref(),
        )?;
        let about = policy.profile.take().unwrap_or_default();
        Ok(Self { name: name.into(), file, bytes, policy, about })
    }

    /// Where a program of the profile's is, unless a sandbox could have put it there.
    pub fn find(&self, program: &str, untrusted: &[PathBuf]) -> Option<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let directories = std::env::split_paths(&path).filter(|directory| directory.is_absolute());
        let places = directories.chain(self.about.places.iter().map(|place| place.0.clone()));
        let found = places.filter_map(|place| find(program.as_ref(), place.as_os_str(), "/".as_ref()));
        found.into_iter().find(|path| is_trusted(path, untrusted))
    }

    /// Adds to `policy` what the profile finds on this machine. The policy's own settings win.
    pub(crate) fn add_found(&self, policy: &mut Policy, untrusted: &[PathBuf]) -> Result<(), Box<dyn Error>> {
        let (mut found, path) = (Found::default(), trusted_path(untrusted));
        // An image has its own toolchains.
        let tools = self.about.programs.iter().filter(|_| policy.image.is_none());
        for program in
            self.about.command.first().into_iter().chain(tools).filter_map(|name| self.find(name, untrusted))
        {
            found.add_program(&program, &path);
        }
        discover::add(self, policy, &mut found, untrusted)
            .step(format_args!("find what the profile {} needs", self.name))?;
        found.paths.retain(|path| path.exists() && is_trusted(path, untrusted));
        let is_new = |path: &&PathBuf| policy.files.read.iter().all(|known| known.0 != **path);
        let paths: Vec<_> = outermost(&found.paths).filter(is_new).cloned().map(PolicyPath).collect();
        policy.files.hide.extend(found.paths.iter().flat_map(|path| settings_in(path)).map(PolicyPath));
        policy.files.read.extend(paths);
        policy.env.set.splice(..0, found.variables);
        self.add_keys(policy)
    }

    fn add_keys(&self, policy: &mut Policy) -> Result<(), Box<dyn Error>> {
        for mut key in self.about.keys.clone() {
            let gateway =
                self.about.gateways.get(&key.name).and_then(|name| Some((name, std::env::var(name).ok()?)));
            if let Some((name, url)) = gateway.filter(|(_, url)| !url.is_empty()) {
                let secure = url.starts_with("https://").then(|| discover::destination(&url).ok()).flatten();
                let refusal = || {
                    Failure::new(
                        format_args!("use {name}"),
                        "a key goes only to an https URL with no password in it",
                    )
                    .remedy("change it, or unset it")
                };
                let destination = secure.ok_or_else(refusal)?;
                policy.network.allow.push(destination.rule().to_string().parse()?);
                policy.network.internal.push(destination.rule());
                policy.env.set.insert(0, name.parse()?);
                key.host = destination.host;
            }
            if has_value(&key, policy) && !policy.network.secrets.contains(&key) {
                policy.network.secrets.push(key);
            }
        }
        Ok(())
    }
}

/// The package managers' settings in an installation, and in each version that it manages.
fn settings_in(installation: &Path) -> Vec<PathBuf> {
    let list = |path: PathBuf| path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let versions = ["versions", "envs"]
        .map(|name| installation.join(name))
        .into_iter()
        .chain(list(installation.join("installs")));
    let prefixes = versions.flat_map(list).chain([installation.into()]);
    prefixes.flat_map(|prefix| SETTINGS.map(|name| prefix.join(name))).filter(|path| path.exists()).collect()
}

fn has_value(Secret { name, .. }: &Secret, policy: &Policy) -> bool {
    let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    match policy.network.secret_from.iter().rfind(|source| source.name == *name).map(|source| &source.source)
    {
        Some(Source::Variable(other)) => is_set(name) || is_set(other),
        Some(_) => true,
        None => is_set(name),
    }
}

#[derive(Default)]
struct Found {
    /// To show read-only.
    paths: BTreeSet<PathBuf>,
    variables: Vec<Variable>,
}

impl Found {
    /// A directory such as `~/.local/bin` has the caller's own scripts too, so of that only the program comes in.
    fn add_program(&mut self, program: &Path, path: &OsStr) {
        let home = caller_home().and_then(|home| home.canonicalize().ok());
        let installation = Installation::of(program, path, home.as_deref());
        self.paths.extend(
            installation.files.iter().map(|file| installation.prefix(file).unwrap_or(file).to_owned()),
        );
        if let Some((name, place)) = &installation.toolchains {
            self.paths.insert(place.clone());
            self.variables.push(Variable { name: name.to_string(), value: Some(place.into()) });
        }
    }
}
