//! `cofferdam mcp`.

use clap::Args;
use cofferdam_options::print;
use cofferdam_policy::WorkspaceMode;
use cofferdam_supervisor::Handle;

use crate::Status;
use crate::run::LaunchOptions;

#[derive(Args)]
#[command(mut_arg("workspace_mode", |argument| argument.help("How the sandbox sees the workspace: write, review, read-only or none [default: review]")))]
pub struct Arguments {
    /// Use this sandbox from `create`, and leave it running
    #[arg(long, exclusive = true)]
    sandbox: Option<String>,
    #[command(flatten)]
    launch: LaunchOptions,
}

pub fn run(Arguments { sandbox, launch }: Arguments) -> Status {
    if let Some(name) = sandbox {
        cofferdam_mcp::serve(&name)?;
        return Ok(0);
    }
    let (quiet, is_mode_chosen) = (launch.quiet, launch.options.workspace_mode.is_some());
    let mut spec = launch.into_spec(Vec::new())?;
    // Snapshots and `diff` need it.
    if !is_mode_chosen && spec.policy.workspace.mode == WorkspaceMode::Write {
        spec.policy.workspace.mode = WorkspaceMode::Review;
    }
    let (sandbox, notices) = Handle::create(&spec)?;
    notices.iter().filter(|_| !quiet).for_each(print::note);
    let served = cofferdam_mcp::serve(sandbox.id());
    sandbox.stop()?.1.iter().for_each(print::note);
    if !sandbox.may_hold_changes() {
        sandbox.remove(false)?;
    }
    Ok(served.map(|()| 0)?)
}
