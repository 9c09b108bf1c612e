//! `--debugger`: what it opens, and what stays closed.

use crate::support::{Case, Finish};

crate::cases![
    a_debugger_reaches_only_the_workload_and_passes_no_filter,
    without_it_the_flag_is_named[Container]
];

fn a_debugger_reaches_only_the_workload_and_passes_no_filter(case: &Case) {
    let program = include_str!("programs/tracer.py");
    case.command(&[], "python3")
        .args(["-c", program, "outside"])
        .finish()
        .prints("child ok\nchanged call EFAULT");
    // gVisor would not filter a changed call, so there no tracer may see one.
    let changed = if case.tier.is_gvisor() { "not traced" } else { "EPERM" };
    case.python("--debugger", program)
        .prints(&format!("child ok\nothers EPERM\nchanged call {changed}"))
        .never_says("blocked");
    assert_eq!(case.alerts(), [""; 0]);
    case.python("", program).fails().says("add --debugger");
}

fn without_it_the_flag_is_named(case: &Case) {
    case.sh("", "strace true").fails().says("add --debugger");
    case.write("../policy.toml", "version = 1\ndebugger = true");
    case.sh("--policy ../policy.toml", "strace true").succeeds().says("exit_group(0)").never_says("alert");
    case.write("../closed.toml", "version = 1\nextends = ['policy.toml']\ndebugger = false");
    case.sh("--policy ../closed.toml", "strace true").fails();
}
