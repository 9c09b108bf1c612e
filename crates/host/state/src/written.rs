//! The directories that have been a sandbox's workspace. The host takes no program, profile or link from one.

use std::path::Path;

use cofferdam_wire::{Result, Step};

use crate::directory::State;
use crate::files::digest;

pub const PARENT: &str = "written";

fn name(directory: &Path) -> String {
    digest(directory.as_os_str().as_encoded_bytes(), 16)
}

/// Its mark is a link to it, so that a person can find the one to remove.
pub fn mark(state: &State, directory: &Path) -> Result<()> {
    let mark = state.path.join(PARENT).join(name(directory));
    if !mark.is_symlink() {
        state.directory(PARENT)?;
        let made = std::os::unix::fs::symlink(directory, &mark);
        made.or_else(|error| if mark.is_symlink() { Ok(()) } else { Err(error) })
            .step("note the workspace")?;
    }
    Ok(())
}

pub fn holds(path: &Path) -> bool {
    crate::state_path()
        .is_ok_and(|state| path.ancestors().any(|above| state.join(PARENT).join(name(above)).is_symlink()))
}
