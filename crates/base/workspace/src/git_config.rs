//! Git's configuration files: which keys are inert, and how those pass from one file to another.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gix_config::file::Metadata;

/// The section and the name are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
}

impl Key {
    /// `SECTION.NAME`, whatever the subsection.
    pub fn family(&self) -> String {
        format!("{}.{}", self.section, self.name)
    }
}

/// A person's preferences. None names a program, a file or a host.
pub const PREFERENCES: &str = "user.name user.email author.name author.email committer.name committer.email \
    init.defaultbranch core.autocrlf core.eol core.safecrlf core.whitespace core.quotepath core.commentchar core.abbrev \
    color.ui advice.detachedhead branch.autosetupmerge branch.autosetuprebase branch.sort tag.sort commit.verbose \
    diff.algorithm diff.renames diff.colormoved fetch.prune log.date log.decorate merge.conflictstyle merge.ff pull.ff \
    pull.rebase push.default push.autosetupremote push.followtags rebase.autostash rebase.autosquash rebase.updaterefs \
    rerere.enabled rerere.autoupdate status.short status.branch";

/// What git itself records about a repository.
const FACTS: &str = "core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase \
    core.precomposeunicode core.symlinks core.sparsecheckout core.sparsecheckoutcone index.sparse extensions.objectformat \
    extensions.refstorage extensions.worktreeconfig gc.auto maintenance.auto lfs.repositoryformatversion remote.fetch \
    remote.tagopt remote.prune branch.merge branch.rebase submodule.active \
    submodule.branch";

pub fn is_listed(list: &str, key: &Key) -> bool {
    let family = key.family();
    list.split_whitespace().any(|listed| listed == family)
}

/// Any other scheme, and `TRANSPORT::ADDRESS`, name a helper to run. A leading dash would be an option to ssh.
fn is_safe_url(url: &str) -> bool {
    let rest = match url.split_once("://") {
        Some(("https" | "http" | "ssh" | "git" | "file", rest)) => rest,
        None if !url.contains("::") => url,
        _ => return false,
    };
    !rest.starts_with('-') && !rest.contains("@-") && !rest.contains(['`', '$', '%'])
}

/// Whether git runs nothing, and writes nowhere else, on account of this setting. `core.worktree` is left to the caller.
pub fn is_inert(key: &Key, value: &[u8]) -> bool {
    let Some(value) =
        str::from_utf8(value).ok().filter(|text| !text.is_empty() && !text.contains(char::is_control))
    else {
        return false;
    };
    match key.family().as_str() {
        "remote.url" | "remote.pushurl" | "submodule.url" | "branch.remote" | "branch.pushremote"
        | "remote.pushdefault" => is_safe_url(value),
        _ => is_listed(PREFERENCES, key) || is_listed(FACTS, key),
    }
}

pub type Settings = BTreeMap<Key, Vec<Vec<u8>>>;

/// One file, with its comments and its layout. Its includes are not followed.
#[derive(Clone, Default)]
pub struct Config(gix_config::File);

/// Whether the host may have `after` as it is, in the place of `before`.
pub fn is_inert_change(before: &[u8], after: &[u8]) -> bool {
    Config::parse(before).zip(Config::parse(after)).is_some_and(|(mut host, written)| {
        host.take_changes(&written, is_inert);
        host.settings() == written.settings() && is_plain(after, before)
    })
}

/// Whether each line is one that no two parsers would read differently: a comment, a header or a setting, alone and unbroken.
/// A setting with quotes or escapes must be one of those in `known`.
pub fn is_plain(text: &[u8], known: &[u8]) -> bool {
    let (Ok(text), Ok(known)) = (str::from_utf8(text), str::from_utf8(known)) else { return false };
    let known: std::collections::HashSet<_> = known.split('\n').collect();
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-')
    };
    let is_literal = |text: &str| !text.contains(['"', '\\']);
    text.split('\n').all(|whole| {
        let line = whole.trim_matches([' ', '\t']);
        let is_understood = match line.strip_prefix('[') {
            Some(header) => match header.strip_suffix("\"]").and_then(|header| header.split_once(" \"")) {
                Some((section, subsection)) => is_name(section) && is_literal(subsection),
                None => header.strip_suffix(']').is_some_and(is_name),
            },
            None if line.is_empty() || line.starts_with(['#', ';']) => true,
            None => line.split_once('=').is_some_and(|(name, value)| {
                is_name(name.trim_end_matches([' ', '\t'])) && (is_literal(value) || known.contains(whole))
            }),
        };
        is_understood
            && !line.ends_with('\\')
            && !line.contains(|letter: char| letter.is_control() && letter != '\t')
    })
}

impl Config {
    /// The caller's own files, with all that they include for this git directory. One that cannot be read is left out.
    pub fn with_includes(paths: impl Iterator<Item = PathBuf>, home: &Path, git_dir: Option<&Path>) -> Self {
        use gix_config::file::{includes, init};
        let interpolate =
            gix_config::path::interpolate::Context { home_dir: Some(home), ..Default::default() };
        let includes = includes::Options::follow(
            interpolate,
            includes::conditional::Context { git_dir, branch_name: None },
        );
        let options = init::Options { includes, lossy: true, ignore_io_errors: true };
        let files =
            paths.filter(|path| path.is_file()).map(|path| Metadata::from(gix_config::Source::User).at(path));
        Self(gix_config::File::from_paths_metadata(files, options).ok().flatten().unwrap_or_default())
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        gix_config::File::from_bytes_no_includes(bytes, Metadata::api(), Default::default()).ok().map(Self)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bstring().into()
    }

    pub fn settings(&self) -> Settings {
        let mut all = Settings::new();
        for section in self.0.sections() {
            let header = section.header();
            for (name, value) in section.body() {
                let key = Key {
                    section: header.name().to_string().to_ascii_lowercase(),
                    subsection: header.subsection_name().map(|name| name.to_vec()),
                    name: name.to_ascii_lowercase(),
                };
                all.entry(key).or_default().push(value.into());
            }
        }
        all
    }

    /// Gives `key` exactly these values. A section that is left with none goes.
    pub fn set(&mut self, key: &Key, values: &[Vec<u8>]) -> Option<()> {
        let is_its = |section: &gix_config::file::SectionRef<'_>| {
            section.header().name().eq_ignore_ascii_case(key.section.as_bytes())
                && section.header().subsection_name().map(|name| name.to_vec()) == key.subsection
        };
        let ids: Vec<_> =
            self.0.sections_and_ids().filter(|(section, _)| is_its(section)).map(|(_, id)| id).collect();
        for id in &ids {
            let mut section = self.0.section_mut_by_id(*id)?;
            while section.remove(&key.name).is_some() {}
            if values.is_empty() && section.num_values() == 0 {
                self.0.remove_section_by_id(*id);
            }
        }
        if values.is_empty() {
            return Some(());
        }
        let mut section = match ids.last() {
            Some(id) => self.0.section_mut_by_id(*id)?,
            None => self.0.new_section(&key.section, key.subsection.clone().map(bstr::BString::from)).ok()?,
        };
        for value in values {
            section.push(&key.name, value.as_slice()).ok()?;
        }
        Some(())
    }

    /// Takes from `other` each key all of whose values pass `is_inert`, both here and there.
    pub fn take_inert(&mut self, other: &Self, is_inert: impl Fn(&Key, &[u8]) -> bool) {
        /// Each costs a pass over the file.
        const MAX_CHANGES: usize = 1000;
        let (ours, theirs) = (self.settings(), other.settings());
        let changes =
            theirs.keys().chain(ours.keys().filter(|key| !theirs.contains_key(key))).filter_map(|key| {
                let [old, new] =
                    [&ours, &theirs].map(|settings| settings.get(key).map_or(&[][..], Vec::as_slice));
                (old != new && old.iter().chain(new).all(|value| is_inert(key, value))).then_some((key, new))
            });
        for (key, values) in changes.take(MAX_CHANGES) {
            self.set(key, values);
        }
    }

    /// As [`Self::take_inert`], for the host's file and what a sandbox has made of it.
    pub fn take_changes(&mut self, written: &Self, is_inert: impl Fn(&Key, &[u8]) -> bool) {
        // Git sends such a header to any remote.
        let has_header =
            self.settings().keys().any(|key| key.family() == "http.extraheader" && key.subsection.is_none());
        // Nor may a placeholder take the place of the host's credential.
        let has_placeholder = |value: &[u8]| {
            [":cofferdam_", "//cofferdam_"].iter().any(|mark| bstr::ByteSlice::contains_str(value, mark))
        };
        self.take_inert(written, |key, value| {
            is_inert(key, value) && !has_placeholder(value) && !(has_header && value.starts_with(b"http"))
        });
    }

    /// Each replacement has a key's family, a whole value, and the value to put in its place.
    pub fn replace<'a>(&mut self, replacements: impl Iterator<Item = (&'a str, &'a [u8], &'a [u8])> + Clone) {
        for (key, old) in self.settings() {
            let replace = |value: &Vec<u8>| {
                let found =
                    replacements.clone().find(|(family, from, _)| *family == key.family() && from == value);
                found.map_or_else(|| value.clone(), |(.., to)| to.into())
            };
            let new: Vec<_> = old.iter().map(replace).collect();
            if new != old {
                self.set(&key, &new);
            }
        }
    }
}
