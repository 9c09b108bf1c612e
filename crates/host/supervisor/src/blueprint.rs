//! A spec, resolved against the host: all that a tier needs to build a sandbox.

use std::path::{Path, PathBuf};

use cofferdam_image::Image;
use cofferdam_policy::Isolation;
use cofferdam_proxy::Configuration;
use cofferdam_wire::Result;

use crate::account::Account;
use crate::egress::{self, Inside, Marks};
use crate::snapshot::Restoring;
use crate::state::State;
use crate::view::View;
use crate::watch::{AuditFeed, decoys};
use crate::{Spec, served, state_directory};

pub(crate) const HOSTNAME: &str = "cofferdam";

/// What a sandbox starts with.
pub(crate) enum Origin {
    Fresh,
    Snapshot(Restoring),
    /// The layer that a microVM left when it was killed.
    Remains,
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

    /// A snapshot in which the agent is running already.
    pub fn memory(&self) -> Option<&Restoring> {
        self.snapshot().filter(|snapshot| snapshot.engine.is_some())
    }
}

pub(crate) struct Blueprint {
    pub id: String,
    pub spec: Spec,
    pub state: State,
    /// Its tree stays in the store while this lives.
    pub image: Option<Image>,
    pub account: Account,
    pub view: View,
    /// Their paths inside.
    pub decoys: Vec<String>,
    pub marks: Marks,
    /// It holds the secrets, and no backend reads it.
    pub proxy: Configuration,
    pub inside: Inside,
    /// Where Landlock's denials arrive, if they do.
    pub audit_feed: Option<AuditFeed>,
    pub audits_files: bool,
    /// The directory for what the sandbox writes and the host keeps. Each boot has its own.
    pub layer: Option<PathBuf>,
    pub origin: Origin,
}

impl Blueprint {
    /// Says why not, with the remedy.
    pub fn check_snapshots(&self) -> std::result::Result<(), &'static str> {
        match () {
            () if !self.spec.is_long_lived() => {
                Err("only a long-lived sandbox has snapshots; start one with `cofferdam create`")
            }
            () if self.view.has_writable_share() => Err(
                "the sandbox writes to the host's own files, which a rollback must never rewrite; create it with \
                 `--workspace-mode review`, `read-only` or `none`, and without --write",
            ),
            () => Ok(()),
        }
    }

    pub fn resolve(id: String, spec: Spec, state: State, mut marks: Marks) -> Result<Self> {
        let open = |name: &str| cofferdam_image::Store::open(&state_directory("images")?)?.get(name);
        let image = spec.policy.image.as_deref().map(open).transpose()?;
        let account = Account::resolve(spec.policy.user.as_deref(), image.as_ref(), spec.is_served)?;
        let served_home =
            spec.is_served.then(|| Path::new(if account.uid == 0 { "/root" } else { served::HOME }));
        let image_directory = image.as_ref().and_then(|image| image.config.working_directory.as_deref());
        let view = View::resolve(
            &spec,
            &state,
            account.image_home.as_deref().or(served_home),
            image_directory.filter(|path| path.starts_with('/')),
        )?;
        let decoys = if spec.policy.watch.decoys { decoys::place(&view, image.as_ref()) } else { Vec::new() };
        // runsc's jail has no Landlock.
        let audit_feed = (spec.policy.isolation != Isolation::Gvisor).then(AuditFeed::open).flatten();
        let (proxy, mut inside) = egress::prepare(&spec, &id, image.as_ref(), &mut marks)?;
        if spec.is_served {
            inside.files.extend(served::entries(&spec, image.as_ref())?);
        }
        let (audits_files, layer, origin) = (audit_feed.is_some(), None, Origin::Fresh);
        Ok(Self {
            id,
            spec,
            state,
            image,
            account,
            view,
            decoys,
            audit_feed,
            audits_files,
            marks,
            proxy,
            inside,
            layer,
            origin,
        })
    }
}
