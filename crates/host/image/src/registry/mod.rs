//! Pulling from a registry.

mod auth;
mod client;
mod download;
mod reference;

use std::fs::File;
use std::io;
use std::io::Read;

use client::Registry;
use cofferdam_wire::{Result, Step};
use reference::Reference;

use crate::digest::Digest;
use crate::manifest::{Chosen, Source, parse};
use crate::store::{Name, Origin};
use crate::{Options, Store, Summary, shown};

impl Store {
    /// Stores the image that `reference` names as `name`, replacing any image of that name.
    pub fn pull(&self, name: &str, reference: &str, options: Options<'_>) -> Result<Summary> {
        let step = format!("pull {}", shown(reference));
        let reference = Reference::parse(reference).step(&step)?;
        let name = Name::new(name)?;
        let mut registry =
            Registry::connect(&reference, auth::Logins::read(options.helpers)?, options.progress)
                .step(&step)?;

        let (bytes, expected) = registry.top_manifest(&reference).step(&step)?;
        let manifest = parse(&bytes, expected.as_ref()).step(format_args!("{step}'s manifest"))?;
        let chosen = Chosen::find(&mut registry, manifest, Digest::of(&bytes), options.platform)?;
        if let Some(summary) = self.reuse(&name, &chosen.digest)? {
            return Ok(summary);
        }
        let (work, _layers) = (self.begin()?, self.hold_layers()?);
        download::layers(self, &registry, &chosen.layers, options)?;
        let layers = chosen.layers.iter().map(|layer| layer.digest.clone()).collect();
        let origin = Origin { manifest: Some(chosen.digest.clone()), layers };
        let unpacked = chosen.unpack(&mut Downloaded(self), &work.root(), options)?;
        self.commit(work, &name, unpacked, origin, options.limits)
    }
}

struct Downloaded<'a>(&'a Store);

impl Source for Downloaded<'_> {
    fn manifest(&mut self, _: &Digest) -> io::Result<Box<dyn Read>> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn blob(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(File::open(self.0.layer_path(digest))?))
    }
}
