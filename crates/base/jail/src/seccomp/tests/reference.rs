//! Compares our programs' verdicts with libseccomp's.

use std::io::{Read, Seek};

use cofferdam_sys::confine::Instruction;
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{ALL, interpret, rules_of};
use crate::seccomp::bpf::{ARCHITECTURE, compile, verdict};
use crate::seccomp::rules::{Action, Condition, Rule};

/// libseccomp's program that allows exactly the calls that `rule` matches.
fn reference(rule: &Rule) -> Vec<Instruction> {
    let mut context = ScmpFilterContext::new(ScmpAction::KillProcess).unwrap();
    let compare = |condition: &Condition| {
        let operation = ScmpCompareOp::MaskedEqual(condition.mask.into());
        ScmpArgCompare::new(condition.argument, operation, condition.value.into())
    };
    let conditions: Vec<_> = rule.conditions.iter().map(compare).collect();
    for call in &rule.calls {
        let call = ScmpSyscall::from_name(call.name()).unwrap_or_else(|_| call.id().into());
        context.add_rule_conditional(ScmpAction::Allow, call, &conditions).unwrap();
    }
    let (mut file, mut bytes) = (tempfile::tempfile().unwrap(), Vec::new());
    context.export_bpf(&file).unwrap();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    let decode = |&[a, b, if_true, if_false, c, d, e, f]: &[u8; 8]| Instruction {
        code: u16::from_ne_bytes([a, b]),
        if_true,
        if_false,
        operand: u32::from_ne_bytes([c, d, e, f]),
    };
    bytes.as_chunks().0.iter().map(decode).collect()
}

#[test]
fn verdicts_agree_with_libseccomp() {
    for (filter, refuse_set_id) in ALL {
        let rules = rules_of(filter, refuse_set_id);
        let ours = compile(&rules).unwrap();
        let references: Vec<_> = rules.rules.iter().map(|rule| (rule.action, reference(rule))).collect();
        let agree = |number, arguments| {
            let matches =
                |program| interpret(program, ARCHITECTURE, number, arguments) == verdict(Action::Allow);
            let first = references.iter().find(|(_, program)| matches(program));
            let action = first.map_or(rules.default, |(action, _)| *action);
            assert_eq!(rules.decide(number, arguments), action);
            let expected = verdict(action);
            assert_eq!(
                interpret(&ours, ARCHITECTURE, number, arguments),
                expected,
                "{number} {arguments:x?}"
            );
        };
        (0..600).for_each(|number| agree(number, [0; 6]));

        // Start from arguments that satisfy a rule, with noise in the bits it ignores, and maybe flip one bit.
        let conditional: Vec<_> = rules.rules.iter().filter(|rule| !rule.conditions.is_empty()).collect();
        let cases = (0..conditional.len(), any::<[u64; 6]>(), prop::option::of((0..4usize, 0..32u32)));
        let config = Config { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Config::default() };
        let check = |(index, mut arguments, flip): (usize, [u64; 6], Option<(usize, u32)>)| {
            for condition in &conditional[index].conditions {
                let argument = &mut arguments[condition.argument as usize];
                *argument = *argument & !u64::from(condition.mask) | u64::from(condition.value);
            }
            if let Some((argument, bit)) = flip {
                arguments[argument] ^= 1 << bit;
            }
            conditional[index].calls.iter().for_each(|call| agree(call.id().unsigned_abs(), arguments));
            Ok(())
        };
        TestRunner::new(config).run(&cases, check).unwrap();
    }
}
