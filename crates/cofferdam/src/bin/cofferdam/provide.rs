//! Gets the image and the guest kernel that a sandbox needs, if the stores lack them.

use cofferdam_blueprint::Spec;
use cofferdam_blueprint::installation::trusted_command;
use cofferdam_image::{Image, Limits, Options, Platform, Store};
use cofferdam_options::print;
use cofferdam_policy::Policy;
use cofferdam_state::state_directory;
use cofferdam_wire::Result;

use crate::progress::Bar;

/// Debian's stable release, with curl, git and ssh. `COFFERDAM_IMAGE` names another.
const DEFAULT_IMAGE: &str = "buildpack-deps:stable-scm";

/// Nothing is fetched for a tier that this host cannot run.
pub fn provide(policy: &mut Policy, emulate: bool) -> Result<()> {
    let tier = cofferdam_tiers::capabilities(policy.isolation);
    if tier.needs_image {
        let chosen = std::env::var("COFFERDAM_IMAGE").ok().filter(|name| !name.is_empty());
        policy.image.get_or_insert(chosen.unwrap_or(DEFAULT_IMAGE.into()));
    }
    let Some(name) = &policy.image else { return Ok(()) };
    let (images, kernels) =
        (crate::image::store()?, || cofferdam_kernel::Store::open(&state_directory("kernels")?));
    let (lacks_image, lacks_kernel) = (!images.has(name)?, tier.needs_kvm && kernels()?.list()?.is_empty());
    if !lacks_image && !lacks_kernel {
        return Ok(());
    }
    cofferdam_tiers::check_tier(&Spec { policy: policy.clone(), emulate, ..Spec::default() })?;
    let untrusted = cofferdam_blueprint::untrusted(policy, None);
    let add_kernel = || {
        let kernel = kernels()?.add(&crate::kernel::fetch(&untrusted)?)?;
        print::note(format_args!("stored Linux {} as the guest kernel", kernel.version));
        Ok(())
    };
    let kernel = if lacks_kernel { add_kernel() } else { Ok(()) };
    let image = if lacks_image { pull(&images, name, &untrusted) } else { Ok(()) };
    match (kernel, image) {
        (Err(one), Err(other)) => Err(cofferdam_wire::Failure::detail(one, &format!("\ncofferdam: {other}"))),
        (kernel, image) => kernel.and(image),
    }
}

fn pull(store: &Store, name: &str, untrusted: &[std::path::PathBuf]) -> Result<()> {
    print::note(format_args!("the image {name} is not in the store; pulling it"));
    let (bar, platform, helpers) =
        (Bar::new(), Platform::host(), |name: &str| trusted_command(name, untrusted));
    let options = Options { platform: &platform, limits: Limits::DEFAULT, progress: &bar, helpers: &helpers };
    let others = format!(
        "\ncofferdam: `cofferdam image ls` lists your images, and `cofferdam image import {name} PATH` adds one"
    );
    let image = store.pull(name, name, options).map_err(|failure| failure.detail(&others))?;
    drop(bar);
    print::note(format_args!("pulled {name}, {}, as {:.19}", print::size(image.bytes), image.digest));
    Ok(())
}

/// The policy's image, once it has been provided.
pub fn image(policy: &Policy) -> Result<Option<Image>> {
    policy.image.as_ref().map(|name| crate::image::store()?.get(name)).transpose()
}
