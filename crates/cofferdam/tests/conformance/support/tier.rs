//! The ways of running a sandbox that the suite covers.

use std::fmt;

use super::Need;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Container,
    /// Debian 13's runsc, and Debian 12's.
    Gvisor,
    OldGvisor,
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
        use Engine::{Container, Emulated, Firecracker, Gvisor, OldGvisor, Qemu};
        let rows = [
            (Some("debian"), &[Emulated, Container, Gvisor][..]),
            (None, &[Container, Gvisor]),
            (Some("busybox"), &[Emulated, Container, Gvisor, OldGvisor, Qemu, Firecracker]),
        ];
        rows.into_iter()
            .flat_map(|(image, engines)| engines.iter().map(move |&engine| Self { engine, image }))
    }

    pub fn is_microvm(self) -> bool {
        matches!(self.engine, Engine::Emulated | Engine::Qemu | Engine::Firecracker)
    }

    pub fn is_gvisor(self) -> bool {
        matches!(self.engine, Engine::Gvisor | Engine::OldGvisor)
    }

    pub fn needs_kvm(self) -> bool {
        matches!(self.engine, Engine::Qemu | Engine::Firecracker)
    }

    pub fn runs(self, needs: &[Need]) -> bool {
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
        // Emulation is slow, so a case that busybox can run is not run again there with Debian.
        let is_repeat = self.engine == Engine::Emulated && !is_busybox && needs.contains(&Need::Shell);
        needs.iter().all(suits) && (!is_busybox || needs.contains(&Need::Shell)) && !is_repeat
    }

    pub fn flags(self) -> Vec<String> {
        let engine = match self.engine {
            Engine::Container => "container",
            Engine::Gvisor | Engine::OldGvisor => "gvisor",
            Engine::Emulated => "microvm --emulate",
            Engine::Qemu => "microvm --vmm qemu",
            Engine::Firecracker => "microvm --vmm firecracker",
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
            Engine::OldGvisor => "gvisor2022",
            Engine::Emulated => "emulated",
            Engine::Qemu => "qemu",
            Engine::Firecracker => "firecracker",
        })?;
        self.image.map_or(Ok(()), |image| write!(formatter, "+{image}"))
    }
}
