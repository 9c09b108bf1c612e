//! Compiles rules to classic BPF: a binary search over runs of system calls that are treated alike.
//!
//! The kernel's cost to install a filter grows with its length, and every launch pays it. A linear filter,
//! as libraries emit, is several times longer. `tests/reference.rs` holds this one to libseccomp's.

use std::collections::BTreeMap;
use std::num::TryFromIntError;

use cofferdam_sys::confine::Instruction;

use super::rules::{Action, Condition, Rule, Rules};

#[cfg(target_arch = "x86_64")]
pub(super) const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub(super) const ARCHITECTURE: u32 = 0xc000_00b7;

/// Set in the numbers of x32 calls, which share x86-64's architecture value.
pub(super) const X32_BIT: u32 = 0x4000_0000;

// Offsets in `struct seccomp_data`. Both architectures are little-endian, so an argument's low half is first.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

pub(super) const LOAD: u16 = 0x20;
pub(super) const AND: u16 = 0x54;
pub(super) const JUMP: u16 = 0x05;
pub(super) const JUMP_IF_EQUAL: u16 = 0x15;
pub(super) const JUMP_IF_AT_LEAST: u16 = 0x35;
pub(super) const RETURN: u16 = 0x06;

type Code = Vec<Instruction>;

fn plain(code: u16, operand: u32) -> Instruction {
    Instruction { code, if_true: 0, if_false: 0, operand }
}

pub(super) fn verdict(action: Action) -> u32 {
    match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno.unsigned_abs(),
        Action::Report(..) | Action::Gate => libc::SECCOMP_RET_USER_NOTIF,
        Action::Kill => libc::SECCOMP_RET_KILL_PROCESS,
    }
}

pub(super) fn compile(rules: &Rules) -> Result<Code, TryFromIntError> {
    let mut by_call = BTreeMap::<u32, Vec<&Rule>>::new();
    for rule in &rules.rules {
        for call in &rule.calls {
            by_call.entry(call.id().unsigned_abs()).or_default().push(rule);
        }
    }

    // Each run reaches from its number to the next run's.
    let mut runs = Vec::<(u32, Code)>::new();
    for number in 0..=by_call.last_key_value().map_or(0, |(last, _)| last + 1) {
        let code = decide(by_call.get(&number).map_or(&[], Vec::as_slice), rules.default)?;
        if runs.last().is_none_or(|(_, previous)| *previous != code) {
            runs.push((number, code));
        }
    }
    let kill = plain(RETURN, verdict(Action::Kill));
    runs.push((X32_BIT, vec![kill]));

    let native = Instruction { if_true: 1, ..plain(JUMP_IF_EQUAL, ARCHITECTURE) };
    Ok([vec![plain(LOAD, ARCH), native, kill, plain(LOAD, NUMBER)], search(&runs)?].concat())
}

/// Sends to a tracer what `code` would send to a listener.
pub(super) fn for_tracer(code: Code) -> Code {
    let (notify, trace) =
        (plain(RETURN, libc::SECCOMP_RET_USER_NOTIF), plain(RETURN, libc::SECCOMP_RET_TRACE));
    code.into_iter().map(|instruction| if instruction == notify { trace } else { instruction }).collect()
}

fn search(runs: &[(u32, Code)]) -> Result<Code, TryFromIntError> {
    if let [(_, only)] = runs {
        return Ok(only.clone());
    }
    let (low, high) = runs.split_at(runs.len() / 2);
    let (test, low, high) = (plain(JUMP_IF_AT_LEAST, high[0].0), search(low)?, search(high)?);
    let branch = match u8::try_from(low.len()) {
        Ok(if_true) => vec![Instruction { if_true, ..test }],
        Err(_) => vec![Instruction { if_false: 1, ..test }, plain(JUMP, low.len().try_into()?)],
    };
    Ok([branch, low, high].concat())
}

/// The code for one system call: its rules in order, and then the default.
fn decide(rules: &[&Rule], default: Action) -> Result<Code, TryFromIntError> {
    let mut code = Code::new();
    for rule in rules {
        let mut block = vec![plain(RETURN, verdict(rule.action))];
        for Condition { argument, mask, value } in rule.conditions.iter().rev() {
            let test = Instruction { if_false: block.len().try_into()?, ..plain(JUMP_IF_EQUAL, *value) };
            let masked = (*mask != u32::MAX).then(|| plain(AND, *mask));
            block
                .splice(..0, [plain(LOAD, ARGUMENTS + 8 * argument)].into_iter().chain(masked).chain([test]));
        }
        code.extend(block);
        if rule.conditions.is_empty() {
            return Ok(code);
        }
    }
    code.push(plain(RETURN, verdict(default)));
    Ok(code)
}
