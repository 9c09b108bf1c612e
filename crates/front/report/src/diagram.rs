//! The tier's walls, one inside another, with each layer marked by its probes' results.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::probes;
use crate::probes::{Position, Probe, Selftest, Tally, Tier};
use crate::status::{Tone, icon, left_out};

const MAX_LAYERS: usize = 24;

/// The known layers and their labels, in the order drawn.
const LAYERS: [(&str, &str); 15] = [
    ("mounts", "Mounts"),
    ("landlock", "Landlock"),
    ("seccomp", "Seccomp"),
    ("network-namespace", "Net namespace"),
    ("pid-namespace", "PID namespace"),
    ("ipc-namespace", "IPC namespace"),
    ("namespace-quota", "Namespace quota"),
    ("capabilities", "Capabilities"),
    ("no-new-privs", "No new privs"),
    ("user", "User"),
    ("limits", "Limits"),
    ("launcher", "Launcher"),
    ("device-model", "Device model"),
    ("proxy", "Egress rules"),
    ("watch", "Watch rules"),
];

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Jail,
    Monitor,
    Guest,
    Proxy,
    Supervisor,
}

/// Where a probe met a layer. From inside a guest it meets the guest's own, and proves nothing about the jail's.
fn place(tier: Tier, probe: &Probe, layer: &str) -> Place {
    let has_guest = matches!(tier, Tier::Gvisor | Tier::Microvm);
    match layer {
        "proxy" => Place::Proxy,
        "watch" => Place::Supervisor,
        "device-model" if has_guest => Place::Monitor,
        _ if has_guest && probe.position != Position::Escaped => Place::Guest,
        _ => Place::Jail,
    }
}

/// The layers at one place. Each takes the worst result of the probes that it should guard.
fn layers(selftest: &Selftest, at: Place) -> Markup {
    let mut tallies = BTreeMap::<_, Tally>::new();
    for probe in &selftest.probes {
        for layer in probe.layers.iter().filter(|layer| place(selftest.tier, probe, layer) == at) {
            let known = LAYERS.iter().position(|(name, _)| name == layer);
            let key = known.map_or((LAYERS.len(), layer.as_str()), |index| (index, LAYERS[index].1));
            tallies.entry(key).or_default().add(probe);
        }
    }
    let total = tallies.len();
    let mut shown: Vec<_> = tallies.into_iter().collect();
    shown.sort_by_key(|(_, tally)| Reverse(tally.worst()));
    shown.truncate(MAX_LAYERS);
    shown.sort_by_key(|(key, _)| *key);
    html! {
        @if total > 0 {
            ul.layers {
                @for ((_, label), tally) in &shown {
                    li class=(tally.worst().class()) {
                        (tally.worst().icon()) b { (label) } small { (tally.headline()) }
                    }
                }
            }
            (left_out(total - shown.len(), "layer"))
        } @else if at != Place::Monitor {
            p { (Tone::Unknown.badge("not probed")) }
        }
    }
}

fn heading(title: &str, about: &str) -> Markup {
    html! { h3 { (title) " " small { (about) } } }
}

fn workload(about: &str) -> Markup {
    html! { div.workload { (icon("M2.5 4l4 4-4 4M8.5 12.5h5")) (heading("Workload", about)) } }
}

/// What the jail holds.
fn contents(selftest: &Selftest) -> Markup {
    let (monitor, about, guest) = match selftest.tier {
        Tier::Container => return workload("its system calls go to the host's kernel, through the filter"),
        Tier::Unknown => return workload("in a tier that this report does not know"),
        Tier::Gvisor => ("runsc", "gVisor answers the system calls", "Guest"),
        Tier::Microvm if selftest.is_emulated => ("VMM", "emulated: no security boundary", "Guest kernel"),
        Tier::Microvm => ("VMM", "a virtual machine on KVM", "Guest kernel"),
    };
    html! {
        div.wall.monitor.emulated[selftest.is_emulated] {
            div.beside { (heading(monitor, about)) (layers(selftest, Place::Monitor)) }
            div.wall.guest {
                (heading(guest, "probed from inside"))
                (layers(selftest, Place::Guest))
                (workload("assumed hostile"))
            }
        }
    }
}

pub fn diagram(selftest: &Selftest, kernel: &str) -> Markup {
    let (probed, stream) = match selftest.tier {
        Tier::Gvisor => ("probed as if runsc had been taken over", "streams, via the shim"),
        Tier::Microvm => ("probed as if the VMM had been taken over", "streams, via the shim"),
        Tier::Container | Tier::Unknown => ("probed from inside", "byte streams"),
    };
    html! {
        figure {
            div.diagram {
                div.host {
                    (heading("Host", kernel))
                    div.wall.jail {
                        (heading("Jail", probed))
                        (layers(selftest, Place::Jail))
                        (contents(selftest))
                    }
                    div.wire.cut { span { "packets" } (Tone::Bad.icon()) }
                    div.side.nic {
                        h3 { "No network card" }
                        p { "No TAP, veth or bridge: no packet crosses to the host's network." }
                    }
                    div.wire.stream { span { (stream) } }
                    div.wall.proxy {
                        (heading("Proxy", "in its own jail"))
                        p { "The only way out to the network." }
                        (layers(selftest, Place::Proxy))
                    }
                    div.wire.events { span { "events" } }
                    div.side.supervisor {
                        (heading("Supervisor", "keeps the log"))
                        (layers(selftest, Place::Supervisor))
                    }
                }
                div.wire {}
                div.outside {
                    (icon("M1 8a7 7 0 1 0 14 0A7 7 0 1 0 1 8h14M8 1c-4 4-4 10 0 14c4-4 4-10 0-14"))
                    "Allowed hosts only"
                }
            }
            figcaption {
                span {
                    @for tone in [Tone::Good, Tone::Warning, Tone::Bad, Tone::Neutral] {
                        (tone.badge(probes::word(tone))) " "
                    }
                }
                span {
                    "Each layer shows its worst probe. "
                    "No wall stops an attacker who takes over the host's kernel."
                }
            }
        }
    }
}
