//! What a policy takes from the command that init itself still needs.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;

use cofferdam_sys::confine::Instruction;
use cofferdam_wire::init::Command;
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError,
};

/// The kernel executes these on behalf of every dynamically linked program.
const LOADERS: [&str; 2] = if cfg!(target_arch = "aarch64") {
    ["/lib/ld-linux-aarch64.so.1", "/lib/ld-musl-aarch64.so.1"]
} else {
    ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"]
};

pub(crate) struct Narrowing {
    ruleset: Option<OwnedFd>,
    filter: Option<Vec<Instruction>>,
}

impl Narrowing {
    pub fn prepare(command: &Command) -> io::Result<Self> {
        let instruction =
            |&(code, if_true, if_false, operand): &_| Instruction { code, if_true, if_false, operand };
        Ok(Self {
            ruleset: command.programs.as_deref().map(only_executing).transpose()?,
            filter: command.filter.as_ref().map(|filter| filter.iter().map(instruction).collect()),
        })
    }

    pub fn apply_to(self, process: &mut std::process::Command) {
        cofferdam_sys::confine::narrow(process, self.ruleset, self.filter);
    }
}

/// A path that does not exist allows nothing.
fn only_executing(programs: &[OsString]) -> io::Result<OwnedFd> {
    let build = || -> Result<Option<OwnedFd>, RulesetError> {
        // Any ruleset forbids moving files between directories, unless it says otherwise.
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = ruleset.handle_access(AccessFs::Execute | AccessFs::Refer)?.create()?;
        let executable = programs.iter().map(OsString::as_os_str).chain(LOADERS.map(AsRef::as_ref));
        for (path, right) in
            executable.map(|path| (path, AccessFs::Execute)).chain([("/".as_ref(), AccessFs::Refer)])
        {
            if let Ok(place) = PathFd::new(path) {
                ruleset = ruleset.add_rule(PathBeneath::new(place, right))?;
            }
        }
        Ok(ruleset.into())
    };
    build().map_err(io::Error::other)?.ok_or_else(|| io::Error::other("this kernel has no Landlock"))
}
