//! What a jail's owner tells its gate once that runs.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use cofferdam_mirror::{Begin, Refusal};
use cofferdam_tree::Stamp;
use cofferdam_wire::{Channel, Message};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Briefing {
    /// For each share, the paths that links and git's configuration make protected. Finding those takes a walk of the whole
    /// tree, which only the first change has to wait for.
    Surveyed(BTreeMap<OsString, Vec<OsString>>),
    /// For the shares' pending layers.
    Replay(Order),
    /// It comes with the stream to a microVM.
    Mirror(MirrorOrder),
}

/// Its directories are paths in the jail.
#[derive(Serialize, Deserialize)]
pub struct MirrorOrder {
    /// The directory that has each share under its number.
    pub tree: OsString,
    /// By number: the host's path, and whether the guest may change it.
    pub shares: Vec<(OsString, bool)>,
    /// The host's paths that are in a share and not for the guest.
    pub hidden: Vec<OsString>,
    pub begin: Begin,
    /// The directory for the index.
    pub state: OsString,
    /// As [`Order::kept`].
    pub kept: OsString,
    pub disk_bytes: u64,
}

/// Its paths are absolute.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    /// The host's files as they were when they were copied.
    pub stamps: std::collections::HashMap<OsString, Stamp>,

    /// Where the content of a change that is not made goes, at its whole path.
    pub kept: OsString,
}

/// The changes that were not made.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The first of them.
    pub refused: Vec<(OsString, Refusal)>,
    pub refused_count: u64,
    /// Whether any was for another reason than protection.
    pub has_failures: bool,
    /// Whether any content was kept.
    pub kept_any: bool,
}

impl Report {
    pub fn add(&mut self, other: Self) {
        self.refused.extend(other.refused);
        self.refused_count += other.refused_count;
        (self.has_failures, self.kept_any) =
            (self.has_failures || other.has_failures, self.kept_any || other.kept_any);
    }
}

#[derive(Serialize, Deserialize)]
pub enum Debriefing {
    Replayed(Result<Report, String>),
    /// While it mirrors: what has been refused since the last of these.
    Refused(Report),
    /// The host has all of the guest's changes. It says whether the guest's disk can be used again.
    Mirrored(Result<bool, String>),
}

impl Message for Briefing {
    const MAX_BYTES: usize = 1 << 30;
}

impl Message for Debriefing {
    const MAX_BYTES: usize = 32 << 20;
}

pub(crate) struct Owner {
    channel: Channel<Debriefing, Briefing>,
    has_gone: Cell<bool>,
    surveyed: OnceCell<Option<BTreeMap<PathBuf, Vec<OsString>>>>,
}

impl Owner {
    pub fn new(socket: OwnedFd) -> Self {
        Self { channel: Channel::new(socket), has_gone: false.into(), surveyed: OnceCell::new() }
    }

    /// Waits for the survey. `None` if it will never come.
    pub fn surveyed(&self, share: &Path) -> Option<&[OsString]> {
        let receive = || match self.channel.receive() {
            Ok(Briefing::Surveyed(all)) => {
                Some(all.into_iter().map(|(top, paths)| (top.into(), paths)).collect())
            }
            _ => None,
        };
        self.surveyed.get_or_init(receive).as_ref()?.get(share).map(Vec::as_slice)
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        (!self.has_gone.get()).then(|| self.channel.as_fd())
    }

    /// An order, if one has come, and its descriptor.
    pub fn take_order(&self) -> Option<(Briefing, Option<OwnedFd>)> {
        let [has_come] =
            cofferdam_sys::wait::readable([self.source()], Some(std::time::Duration::ZERO)).ok()?;
        let received = has_come.then(|| self.channel.receive_with())?;
        self.has_gone.set(received.is_err());
        received.ok().map(|(briefing, mut fds)| (briefing, fds.pop()))
    }

    /// An owner that has gone needs no answer.
    pub fn answer(&self, answer: &Debriefing) {
        let _ = self.channel.send(answer);
    }
}
