//! Describes a sandbox, and starts it.

use std::path::PathBuf;

use cofferdam_blueprint::Spec;
use cofferdam_policy::Policy;
use cofferdam_state::{caller_home, check_name};
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, Step};

use crate::{Error, Sandbox, check_ready};

/// A sandbox to be. Left alone, it is what `cofferdam create` starts: the container tier, no network, and the
/// current directory writable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    policy: Option<String>,
    workspace: Option<PathBuf>,
    name: Option<String>,
    emulate: bool,
}

impl Builder {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The text of a policy, in TOML. Its relative paths start at the current directory, and it extends no other.
    pub fn policy(self, toml: impl Into<String>) -> Self {
        Self { policy: Some(toml.into()), ..self }
    }

    /// The task's directory, which is at the same path inside.
    pub fn workspace(self, directory: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(directory.into()), ..self }
    }

    /// A name for [`Sandbox::open`] and the command line.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Lets a microVM run without KVM, which is slow and no security boundary.
    pub fn emulate(self, emulate: bool) -> Self {
        Self { emulate, ..self }
    }

    /// Returns once every layer is in force. Secrets are read from this process's environment.
    pub fn create(self) -> std::result::Result<Sandbox, Error> {
        check_ready()?;
        self.into_spec()
            .and_then(|spec| Handle::create(&spec))
            .map(|(handle, _)| Sandbox(handle))
            .map_err(Error)
    }

    fn into_spec(self) -> Result<Spec> {
        let step = "read the policy";
        let mut policy = self
            .policy
            .map(|text| Policy::parse(text.as_bytes()))
            .transpose()
            .step(step)?
            .unwrap_or_default();
        if !policy.extends.is_empty() {
            return Err(Failure::new(step, "only a file can extend another")
                .remedy("pass the output of `cofferdam policy show`"));
        }
        policy
            .anchor(&std::env::current_dir().unwrap_or_else(|_| "/".into()), caller_home().as_deref())
            .step(step)?;
        cofferdam_blueprint::check_hidden(&policy)?;
        Ok(Spec {
            policy,
            workspace: self.workspace.map(std::path::absolute).transpose().step("find the workspace")?,
            name: self.name.as_deref().map(check_name).transpose().step("name the sandbox")?,
            emulate: self.emulate,
            ..Spec::default()
        })
    }
}
