//! System calls that a workload is refused. `programs/syscalls.py` makes them, harmlessly.

use std::collections::BTreeMap;

use crate::support::{Case, Finish, Ran};

crate::cases![dangerous_calls_are_refused, other_abis_are_fatal[Container], init_is_out_of_reach[Linux]];

fn results(ran: Ran) -> BTreeMap<String, String> {
    serde_json::from_str(&ran.succeeds().out).unwrap()
}

fn dangerous_calls_are_refused(case: &Case) {
    let probe = include_str!("programs/syscalls.py");
    let inside = results(case.python("", probe));
    // The control has every capability in namespaces of its own, so only a filter would answer EPERM.
    let control = results(case.command(&[], "unshare").args(["-Urnm", "python3", "-c", probe]).finish());
    assert!(inside.len() > 40);
    for (name, result) in &inside {
        let expected = match name.as_str() {
            "clone3" => "ENOSYS",
            name if name.starts_with("allowed") => control[name].as_str(),
            _ => "EPERM",
        };
        assert_eq!(result, expected, "{name}");
        // A host may forbid these to its ordinary users altogether.
        let host_may_refuse =
            ["userfaultfd", "bpf", "perf_event_open", "io_uring_setup"].contains(&name.as_str());
        assert!(
            name.starts_with("allowed") || host_may_refuse || control[name] != expected,
            "the control was refused {name}"
        );
    }
}

fn other_abis_are_fatal(case: &Case) {
    let x32_getpid = "import ctypes; ctypes.CDLL(None).syscall(0x40000000 | 39)";
    case.command(&[], "python3").args(["-c", x32_getpid]).finish().succeeds();
    case.python("", x32_getpid).exits(128 + 31);
}

fn init_is_out_of_reach(case: &Case) {
    for path in ["environ", "mem", "exe", "fd/3"] {
        case.sh("", &format!("exec 3< /dev/null; : < /proc/$$/{path}")).succeeds();
        case.sh("", &format!(": < /proc/1/{path}")).fails();
    }
    case.sh("", "prlimit --pid $$ --nofile=9; prlimit --pid 1 --nofile=0")
        .fails()
        .says("Operation not permitted");
    case.sh("", "for signal in TERM STOP KILL; do kill -$signal 1 || :; done; sleep 0.1; exit 3").exits(3);
}
