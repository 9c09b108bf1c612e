//! How a boot, a save or a restore fails.

use cofferdam_jail::Ending;
use cofferdam_wire::Failure;

/// A process that faces the guest has broken its filter.
pub struct Escape {
    pub who: &'static str,
    /// The end of what the VMM or runsc printed.
    pub console: Vec<u8>,
}

/// A failure, with any attack that was seen on the way to it.
pub struct BootError(Box<(Failure, Option<Escape>, Option<String>)>);

pub type BootResult<T> = std::result::Result<T, BootError>;

impl BootError {
    /// The last is how the guest broke its channel's protocol.
    pub fn new(failure: Failure, escape: Option<Escape>, malformed: Option<String>) -> Self {
        Self(Box::new((failure, escape, malformed)))
    }

    pub fn into_parts(self) -> (Failure, Option<Escape>, Option<String>) {
        *self.0
    }
}

impl From<Failure> for BootError {
    fn from(failure: Failure) -> Self {
        Self::new(failure, None, None)
    }
}

pub fn is_breach(ending: Option<Ending>, own_breach: Option<Ending>) -> bool {
    ending.is_some_and(|ending| ending == Ending::BROKE_FILTER || Some(ending) == own_breach)
}
