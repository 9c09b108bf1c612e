//! A spec, resolved against the host: all that a tier needs to build a sandbox.

use cofferdam_image::Image;
use cofferdam_policy::Isolation;
use cofferdam_proxy::Configuration;
use cofferdam_wire::Result;

use crate::account::Account;
use crate::egress::{self, Inside};
use crate::state::State;
use crate::view::View;
use crate::watch::{AuditFeed, decoys};
use crate::{Spec, random_hex, state_directory};

pub(crate) const HOSTNAME: &str = "cofferdam";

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
    /// What the decoys hold, by which the proxy knows them.
    pub decoy_mark: String,
    /// It holds the secrets, and no backend reads it.
    pub proxy: Configuration,
    pub inside: Inside,
    /// Where Landlock's denials arrive, if they do.
    pub audit_feed: Option<AuditFeed>,
}

impl Blueprint {
    pub fn resolve(spec: Spec, state: State) -> Result<Self> {
        let open = |name: &str| cofferdam_image::Store::open(&state_directory("images")?)?.get(name);
        let image = spec.policy.image.as_deref().map(open).transpose()?;
        let account = Account::resolve(spec.policy.user.as_deref(), image.as_ref())?;
        let image_directory = image.as_ref().and_then(|image| image.config.working_directory.as_deref());
        let view = View::resolve(
            &spec,
            &state,
            account.image_home.as_deref(),
            image_directory.filter(|path| path.starts_with('/')),
        )?;
        let decoys = if spec.policy.watch.decoys { decoys::place(&view, image.as_ref()) } else { Vec::new() };
        // runsc's jail has no Landlock.
        let audit_feed = (spec.policy.isolation != Isolation::Gvisor).then(AuditFeed::open).flatten();
        let (id, decoy_mark) = (random_hex(6)?, random_hex(8)?);
        let (proxy, inside) = egress::prepare(&spec, &id, image.as_ref(), &decoy_mark)?;
        Ok(Self { id, spec, state, image, account, view, decoys, audit_feed, decoy_mark, proxy, inside })
    }
}
