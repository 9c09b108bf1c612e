//! Runs our programs through a BPF interpreter.

#[cfg(feature = "libseccomp")]
mod reference;

use cofferdam_sys::confine::Instruction;
use syscalls::Sysno;

use super::bpf::{ARCHITECTURE, X32_BIT, compile, verdict};
use super::rules::{Action, Rules};
use super::{Profile, bpf, sources};
use crate::seccomp::Filter;

fn rules_of(filter: Filter, strict: bool) -> Rules {
    let refuse_root = strict && filter == Filter::Workload;
    Rules::parse(&sources(Profile { refuse_set_id: strict, refuse_root, ..Profile::of(filter) })).unwrap()
}

const ALL: [(Filter, bool); 12] = [
    (Filter::FrontEnd, false),
    (Filter::Gateway, false),
    (Filter::Workload, false),
    (Filter::Workload, true),
    (Filter::Proxy, false),
    (Filter::Unpacker, true),
    (Filter::Shim, false),
    (Filter::Qemu, true),
    (Filter::Firecracker, true),
    (Filter::Runsc, true),
    (Filter::Mke2fs, true),
    (Filter::Tree, false),
];

fn interpret(program: &[Instruction], architecture: u32, number: u32, arguments: [u64; 6]) -> u32 {
    let mut data = [number.to_le_bytes(), architecture.to_le_bytes(), [0; 4], [0; 4]].concat();
    data.extend(arguments.iter().flat_map(|argument| argument.to_le_bytes()));
    let (mut next, mut accumulator) = (0, 0);
    loop {
        let Instruction { code, if_true, if_false, operand } = program[next];
        let branch = |taken| usize::from(if taken { if_true } else { if_false });
        next += 1;
        match code {
            bpf::LOAD => accumulator = u32::from_le_bytes(*data[operand as usize..].first_chunk().unwrap()),
            bpf::AND => accumulator &= operand,
            bpf::JUMP => next += operand as usize,
            bpf::JUMP_IF_EQUAL => next += branch(accumulator == operand),
            bpf::JUMP_IF_AT_LEAST => next += branch(accumulator >= operand),
            bpf::RETURN => return operand,
            other => panic!("unknown opcode {other:#x}"),
        }
    }
}

#[test]
fn other_architectures_and_x32_are_killed() {
    const I386: u32 = 0x4000_0003;
    let read = Sysno::read.id().unsigned_abs();
    for (filter, refuse_set_id) in ALL {
        let program = compile(&rules_of(filter, refuse_set_id)).unwrap();
        assert_eq!(interpret(&program, ARCHITECTURE, read, [0; 6]), verdict(Action::Allow));
        assert_eq!(interpret(&program, I386, read, [0; 6]), verdict(Action::Kill));
        assert_eq!(interpret(&program, ARCHITECTURE, read | X32_BIT, [0; 6]), verdict(Action::Kill));
    }
}

#[test]
fn a_branch_too_long_for_one_jump_still_lands() {
    let calls: Vec<_> = Sysno::iter().collect();
    let text: String =
        calls.iter().map(|call| format!("allow {call} if arg0 == {:#x}\n", call.id())).collect();
    let program = compile(&Rules::parse(&[&text]).unwrap()).unwrap();
    assert!(program.iter().any(|instruction| instruction.code == bpf::JUMP));
    for number in calls.iter().map(|call| call.id().unsigned_abs()) {
        assert_eq!(interpret(&program, ARCHITECTURE, number, [number.into(); 6]), verdict(Action::Allow));
        assert_eq!(interpret(&program, ARCHITECTURE, number, [9999; 6]), verdict(Action::Kill));
    }
}

#[test]
fn a_misspelt_rule_is_an_error() {
    for line in [
        "permit read",
        "allow raed",
        "allow read if arg6 == 0",
        "allow read if arg0 == NOPE",
        "allow",
        "allow read as probe",
        "EPERM read as nope",
    ] {
        assert!(Rules::parse(&[line]).is_err(), "{line}");
    }
}

#[test]
fn no_vmm_may_trace_mount_fork_or_open_an_ip_socket() {
    let inet = [libc::AF_INET.unsigned_abs().into(), 1, 0, 0, 0, 0];
    for filter in [Filter::Qemu, Filter::Firecracker] {
        let program = compile(&rules_of(filter, true)).unwrap();
        let run =
            |call: Sysno, arguments| interpret(&program, ARCHITECTURE, call.id().unsigned_abs(), arguments);
        assert_eq!(run(Sysno::ioctl, inet), verdict(Action::Allow));
        for call in
            [Sysno::ptrace, Sysno::mount, Sysno::clone, Sysno::execveat, Sysno::unshare, Sysno::socket]
        {
            assert_eq!(run(call, inet), verdict(Action::Kill), "{call}");
        }
    }
}

#[test]
fn neither_front_door_may_start_a_program_or_write_a_file() {
    let flags = |flags: i32| [0, 0, flags.unsigned_abs().into(), 0, 0, 0];
    let allows = |filter, call: Sysno, arguments| {
        rules_of(filter, false).decide(call.id().unsigned_abs(), arguments) == Action::Allow
    };
    for filter in [Filter::FrontEnd, Filter::Gateway] {
        for call in
            [Sysno::execve, Sysno::execveat, Sysno::clone, Sysno::ptrace, Sysno::unlinkat, Sysno::kill]
        {
            assert!(!allows(filter, call, [0; 6]), "{call}");
        }
        for mode in [libc::O_WRONLY, libc::O_RDWR, libc::O_CREAT, libc::O_TRUNC] {
            assert!(!allows(filter, Sysno::openat, flags(mode)));
        }
        for call in [Sysno::openat, Sysno::connect] {
            assert_eq!(allows(filter, call, flags(libc::O_RDONLY)), filter == Filter::Gateway);
        }
    }
}

/// A name that its table lacks is left out there, in silence.
#[test]
#[cfg(target_arch = "x86_64")]
fn aarch64_lacks_only_the_older_calls() {
    let older = "access alarm arch_prctl chmod chown creat dup2 epoll_create epoll_wait eventfd fork futimesat getdents \
        getpgrp inotify_init ioperm iopl lchown link lstat mkdir mknod modify_ldt open pause pipe poll readlink rename \
        rmdir select signalfd stat symlink time unlink utime utimes vfork";
    let rules = [Filter::Workload, Filter::Proxy, Filter::Unpacker]
        .into_iter()
        .flat_map(|filter| rules_of(filter, true).rules);
    let names: std::collections::BTreeSet<_> =
        rules.flat_map(|rule| rule.calls).map(|call| call.name()).collect();
    let is_lacking =
        |name: &&str| super::rules::on_aarch64(name).parse::<syscalls::aarch64::Sysno>().is_err();
    assert_eq!(names.into_iter().filter(is_lacking).collect::<Vec<_>>().join(" "), older);
}
