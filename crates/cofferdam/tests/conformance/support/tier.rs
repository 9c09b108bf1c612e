//! The ways of running a sandbox that the suite covers.

use std::fmt;

use super::Need;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Container,
    Gvisor,
    Emulated,
    Qemu,
    Firecracker,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tier {
    pub engine: Engine,
    pub image: Option<&'static str>,
}

impl Tier {
    pub fn all() -> impl Iterator<Item = Self> {
        use Engine::{Container, Emulated, Firecracker, Gvisor, Qemu};
        let rows = [
            (Some("debian"), &[Emulated, Container, Gvisor][..]),
            (None, &[Container, Gvisor]),
            (Some("busybox"), &[Emulated, Container, Gvisor, Qemu, Firecracker]),
        ];
        rows.into_iter()
            .flat_map(|(image, engines)| engines.iter().map(move |&engine| Self { engine, image }))
    }

    pub fn is_microvm(self) -> bool {
        matches!(self.engine, Engine::Emulated | Engine::Qemu | Engine::Firecracker)
    }

    pub fn is_gvisor(self) -> bool {
        self.engine == Engine::Gvisor
    }

    pub fn needs_kvm(self) -> bool {
        matches!(self.engine, Engine::Qemu | Engine::Firecracker)
    }

    pub fn runs(self, group: &str, needs: &[Need]) -> bool {
        let is_busybox = self.image == Some("busybox");
        let suits = |need: &Need| match need {
            Need::Container => self.engine == Engine::Container && self.image.is_none(),
            Need::HostKernel => self.engine == Engine::Container,
            Need::Linux => !self.is_gvisor(),
            Need::HostDirectories => self.image.is_none(),
            Need::Image => self.image.is_some(),
            Need::Live => !self.is_microvm(),
            Need::Microvm => self.is_microvm(),
            Need::Guest => self.engine != Engine::Container,
            _ => true,
        };
        // A case that busybox can run is not run again with Debian. On gVisor, only cases about files are run both
        // with an image and without.
        let is_about_files =
            ["files", "git", "protected"].contains(&group) || needs.contains(&Need::HostDirectories);
        let is_repeat = match self.image {
            Some(_) => !is_busybox && needs.contains(&Need::Shell),
            None => self.is_gvisor() && !is_about_files,
        };
        needs.iter().all(suits) && (!is_busybox || needs.contains(&Need::Shell)) && !is_repeat
    }

    pub fn flags(self) -> Vec<String> {
        let engine = match self.engine {
            Engine::Container => "container",
            Engine::Gvisor => "gvisor",
            // A smaller machine boots sooner.
            Engine::Emulated => "microvm --emulate --memory 512m",
            Engine::Qemu => "microvm --vmm qemu --memory 128m",
            Engine::Firecracker => "microvm --vmm firecracker --memory 128m",
        };
        let image = self.image.map(|image| format!("--image {image}")).unwrap_or_default();
        format!("--isolation {engine} {image}").split_whitespace().map(String::from).collect()
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.engine {
            Engine::Container => "container",
            Engine::Gvisor => "gvisor",
            Engine::Emulated => "emulated",
            Engine::Qemu => "qemu",
            Engine::Firecracker => "firecracker",
        })?;
        self.image.map_or(Ok(()), |image| write!(formatter, "+{image}"))
    }
}
