//! What a jail's owner tells its gate once that runs.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use cofferdam_tree::Stamp;
use cofferdam_wire::{Channel, Message};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Briefing {
    /// For each share, the paths that links and git's configuration make protected. Finding those takes a walk of the whole
    /// tree, which only the first change has to wait for.
    Surveyed(BTreeMap<OsString, Vec<OsString>>),
    /// It comes with a guest's stream of changes, or else is for the shares' pending layers.
    Replay(Order),
}

/// Its paths are absolute.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    /// The host's files as they were when they were copied.
    pub stamps: std::collections::HashMap<OsString, Stamp>,
    /// The writable shares that are single files.
    pub files: Vec<OsString>,
    /// The other shares, and whether each one's changes are dealt with elsewhere.
    pub others: Vec<(OsString, bool)>,
    /// Where the content of a change that is not made goes, at its whole path.
    pub kept: OsString,
}

/// Why a guest's change was not made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Protected,
    /// The host changed the path too.
    Conflict,
    Failed(String),
}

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

#[derive(Serialize, Deserialize)]
pub struct Debriefing(pub Result<Report, String>);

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

    /// Carries out an order, if one has come.
    pub fn serve(&self, replay: impl FnOnce(Order, Option<File>) -> io::Result<Report>) {
        if cofferdam_sys::wait::readable([self.source()], Some(std::time::Duration::ZERO)).ok()
            != Some([true])
        {
            return;
        }
        match self.channel.receive_with().map(|(briefing, mut fds)| (briefing, fds.pop())) {
            Ok((Briefing::Replay(order), stream)) => {
                drop(self.channel.send(&Debriefing(
                    replay(order, stream.map(File::from)).map_err(|error| error.to_string()),
                )))
            }
            _ => self.has_gone.set(true),
        }
    }
}
