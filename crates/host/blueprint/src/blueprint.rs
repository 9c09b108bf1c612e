//! A spec, resolved against the host: all that a tier needs to build a sandbox.

use std::path::{Path, PathBuf};

use cofferdam_image::Image;
use cofferdam_jail::{Access, Debugging, Entry, Kind};
use cofferdam_proxy::Configuration;
use cofferdam_state::homes::Home;
use cofferdam_state::snapshot::Restoring;
use cofferdam_state::{Marks, State, state_directory};
use cofferdam_wire::Result;
use rustix::fs::OFlags;

use crate::account::{Account, open_in};
use crate::capabilities::{Capabilities, OwnBinary};
use crate::inside::Inside;
use crate::owners::Owners;
use crate::packaged::Packaged;
use crate::program::{host_file, portable_program};
use crate::spec::Spec;
use crate::surroundings::Surroundings;
use crate::view::View;
use crate::{decoys, secrets, served};

pub const HOSTNAME: &str = "cofferdam";

/// What a sandbox starts with.
pub enum Origin {
    Fresh,
    Snapshot(Restoring),
    /// The layer that the sandbox had when it stopped or was killed.
    KeptLayer,
}

impl Origin {
    pub fn snapshot(&self) -> Option<&Restoring> {
        if let Self::Snapshot(snapshot) = self { Some(snapshot) } else { None }
    }

    /// Once the sandbox has started, lets its snapshot be removed.
    pub fn release(&mut self) {
        if let Self::Snapshot(_) = self {
            *self = Self::Fresh;
        }
    }

    /// A snapshot in which init is running already.
    pub fn memory(&self) -> Option<&Restoring> {
        self.snapshot().filter(|snapshot| snapshot.engine.is_some())
    }
}

pub struct Blueprint {
    pub id: String,
    pub spec: Spec,
    pub tier: &'static Capabilities,
    pub state: State,
    /// Its tree stays in the store while this lives.
    pub image: Option<Image>,
    pub account: Account,
    pub owners: Owners,
    pub view: View,
    /// If it is a lasting one.
    pub home: Option<Home>,
    pub(crate) caches: Vec<(PathBuf, Kind)>,
    pub(crate) surroundings: Surroundings,
    /// Where the sandbox has the host's programs.
    pub(crate) packaged: Option<Packaged>,
    /// Their paths inside.
    pub decoys: Vec<String>,
    pub marks: Marks,
    /// It holds the secrets, and no backend reads it.
    pub proxy: Configuration,
    pub inside: Inside,
    pub masks: crate::git::credentials::Masks,
    /// Whether the supervisor hears of Landlock's denials.
    pub audits_files: bool,
    /// The directory for what the sandbox writes and the host keeps. Each boot has its own.
    pub layer: Option<PathBuf>,
    pub origin: Origin,
}

impl Blueprint {
    /// The masked files of one share, relative to it, and what the sandbox sees in each.
    pub(crate) fn masks_in(&self, share: &Path) -> Vec<(std::ffi::OsString, Vec<u8>)> {
        let own = self.masks.files.iter().filter(|(file, _)| self.view.share_of(file) == Some(share));
        own.filter_map(|(file, content)| Some((file.strip_prefix(share).ok()?.into(), content.clone())))
            .collect()
    }

    pub fn debugging(&self) -> Debugging {
        if self.spec.policy.debugger { self.tier.debugging } else { Debugging::Refused }
    }

    /// Says why not, with the remedy.
    pub fn check_snapshots(&self) -> std::result::Result<(), &'static str> {
        match () {
            () if !self.spec.is_long_lived() => {
                Err("only a long-lived sandbox has snapshots; start one with `cofferdam create`")
            }
            () if self.view.has_lasting_home => {
                Err("a rollback cannot take back what is in a lasting home; create it without --home")
            }
            () if self.view.has_writable_share() => Err(
                "the sandbox writes to the host's own files, which a rollback must never rewrite; create it with \
                 `--workspace-mode review`, `read-only` or `none`, and without --write",
            ),
            () => Ok(()),
        }
    }

    pub fn resolve(
        id: String,
        tier: &'static Capabilities,
        spec: Spec,
        state: State,
        mut marks: Marks,
    ) -> Result<Self> {
        let network = &spec.policy.network;
        let is_personal =
            spec.policy.home.name.is_some() || !network.ssh.is_empty() || !network.logins.is_empty();
        if spec.is_served && (is_personal || network.on_deny == cofferdam_policy::OnDeny::Ask) {
            return Err(cofferdam_wire::Failure::new(
                "start a tenant's sandbox",
                "a lasting home, a login, --ssh and --on-deny ask are one user's own",
            )
            .remedy("take them out of the server's policy"));
        }
        let open = |name: &str| {
            let store = cofferdam_image::Store::open(&state_directory("images")?)?;
            spec.image_digest
                .as_ref()
                .and_then(|digest| store.by_digest(digest))
                .map_or_else(|| store.get(name), Ok)
        };
        let image = spec.policy.image.as_deref().map(open).transpose()?;
        // As in Docker, for an image that is to start as it was built to, or that has an engine to run.
        let is_for_root = spec.is_entry_point || spec.policy.nested;
        let usual = (is_for_root && image.as_ref().is_some_and(|image| image.config.user.is_none()))
            .then_some("root");
        let account =
            Account::resolve(spec.policy.user.as_deref().or(usual), image.as_ref(), spec.is_served)?;
        let served_home =
            spec.is_served.then(|| Path::new(if account.uid == 0 { "/root" } else { served::HOME }));
        let image_directory = image.as_ref().and_then(|image| image.config.working_directory.as_deref());
        let mut view = View::resolve(
            &spec,
            &state,
            account.image_home.as_deref().or(served_home),
            image_directory.filter(|path| path.starts_with('/')),
        )?;
        if spec.is_entry_point {
            view.directory = Path::new("/").join(image_directory.unwrap_or_default());
        }
        let home = crate::home::open(&spec, &view)?;
        // A guest's changes come back by their paths on the host.
        if let Some(home) = home.as_ref().filter(|_| tier.copies_shares) {
            view.home = home.files();
            view.directory =
                if view.workspace.is_some() || spec.is_entry_point { view.directory } else { home.files() };
        }
        let decoys = if spec.policy.watch.decoys { decoys::place(&view, image.as_ref()) } else { Vec::new() };
        let repositories = crate::git::repositories(&view);
        view.unseen_worktrees = crate::git::unseen_worktrees(&repositories, &view);
        let (proxy, mut inside, masks) =
            secrets::prepare(&spec, &id, (image.as_ref(), &view, home.as_ref()), &mut marks, &repositories)?;
        if spec.is_served {
            inside.files.extend(service_entries(tier, image.as_ref())?);
        }
        inside.home_files = crate::home::files(&spec, &view, &account, &inside);
        home.iter().try_for_each(|home| crate::home::furnish(home, &view, &inside))?;
        let (audits_files, layer, origin) = (false, None, Origin::Fresh);
        Ok(Self {
            caches: crate::home::caches(&spec, &view, home.as_ref().filter(|_| !tier.copies_shares))?,
            home,
            owners: Owners::resolve(image.as_ref(), &account, tier.owners)?,
            surroundings: Surroundings::find(image.as_ref()),
            packaged: image.is_none().then(Packaged::open).flatten(),
            id,
            spec,
            state,
            image,
            account,
            view,
            decoys,
            tier,
            audits_files,
            marks,
            proxy,
            inside,
            masks,
            layer,
            origin,
        })
    }
}

/// The files that a service of Cofferdam's needs.
fn service_entries(tier: &Capabilities, image: Option<&Image>) -> Result<Vec<Entry>> {
    let mut entries = vec![Entry::new(served::TOOLS, Kind::Scratch { mode: 0o755 })];
    if image.and_then(|image| open_in(image, Path::new(served::HOME), OFlags::PATH)).is_none() {
        entries.push(Entry::new(served::HOME, Kind::Scratch { mode: 0o755 }));
    }
    match tier.own_binary {
        OwnBinary::Absent => {
            for (place, source) in portable_program(served::PROGRAM)?.0 {
                entries.push(host_file(place, &source, Access::Read)?);
            }
        }
        // As with a device, the guest shows its own.
        OwnBinary::InGuest => {
            let kind = Kind::Host { source: served::PROGRAM.into(), access: Access::Device, as_owner: false };
            entries.push(Entry::new(served::PROGRAM, kind));
        }
        OwnBinary::InSandbox => {}
    }
    Ok(entries)
}
