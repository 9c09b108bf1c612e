//! Gets the image and the guest kernel that a sandbox needs, if the stores lack them.

use cofferdam_blueprint::Spec;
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
    let images = Store::open(&state_directory("images")?)?;
    let kernels =
        tier.needs_kvm.then(|| cofferdam_kernel::Store::open(&state_directory("kernels")?)).transpose()?;
    let kernels = kernels
        .map(|store| Ok((store.list()?.is_empty(), store)))
        .transpose()
        .map_err(|failure: cofferdam_wire::Failure| failure)?;
    let (lacks_image, lacks_kernel) = (!images.has(name)?, kernels.filter(|(is_empty, _)| *is_empty));
    if lacks_image || lacks_kernel.is_some() {
        cofferdam_tiers::check_tier(&Spec { policy: policy.clone(), emulate, ..Spec::default() })?;
    }
    let kernel = lacks_kernel.map_or(Ok(()), |(_, store)| {
        let kernel = store.add(&crate::kernel::fetch()?)?;
        print::note(format_args!("stored Linux {} as the guest kernel", kernel.version));
        Ok(())
    });
    let image = if lacks_image { pull(&images, name) } else { Ok(()) };
    match (kernel, image) {
        (Err(one), Err(other)) => Err(cofferdam_wire::Failure::detail(one, &format!("\ncofferdam: {other}"))),
        (kernel, image) => kernel.and(image),
    }
}

fn pull(store: &Store, name: &str) -> Result<()> {
    print::note(format_args!("the image {name} is not in the store; pulling it"));
    let (bar, platform, helpers) = (Bar::new(), Platform::host(), crate::image::helpers());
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
    policy.image.as_ref().map(|name| Store::open(&state_directory("images")?)?.get(name)).transpose()
}
