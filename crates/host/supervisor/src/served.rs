//! What a sandbox needs for a service of Cofferdam's to run in it.

use std::path::Path;

use cofferdam_jail::{Access, Entry, Kind};
use cofferdam_policy::Isolation;
use cofferdam_wire::Result;
use rustix::fs::OFlags;

use crate::Spec;
use crate::account::open_in;
use crate::backend::program::{host_file, portable_program};

/// The sandbox's way out, which is no port of the workload's.
pub const PROXY_PORT: u16 = cofferdam_wire::init::PROXY_PORT;
pub const USER: &str = "user";
pub(crate) const HOME: &str = "/home/user";
/// Where the binary is.
pub const PROGRAM: &str = "/.cofferdam";
/// A directory that the service can write programs to.
pub const TOOLS: &str = "/run/cofferdam";

pub(crate) fn entries(spec: &Spec, image: Option<&cofferdam_image::Image>) -> Result<Vec<Entry>> {
    let mut entries = vec![Entry::new(TOOLS, Kind::Scratch { mode: 0o755 })];
    if image.and_then(|image| open_in(image, Path::new(HOME), OFlags::PATH)).is_none() {
        entries.push(Entry::new(HOME, Kind::Scratch { mode: 0o755 }));
    }
    match spec.policy.isolation {
        Isolation::Container => {
            for (place, source) in portable_program(PROGRAM)?.0 {
                entries.push(host_file(place, &source, Access::Read)?);
            }
        }
        // As with a device, the guest shows its own.
        Isolation::Microvm => entries.push(Entry::new(
            PROGRAM,
            Kind::Host { source: PROGRAM.into(), access: Access::Device, as_owner: false },
        )),
        Isolation::Gvisor => {}
    }
    Ok(entries)
}
