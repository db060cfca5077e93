//! Compiles rules and lists of names into the BPF program of a seccomp filter.
//!
//! A program has one part for each [`Architecture`]. A part is a binary search for the system call's number,
//! which ends in the code for that system call. While the kernel loads a filter, it runs the filter once for
//! every number, so a short search makes a Run start sooner.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, sock_filter};

use super::architecture::Architecture;
use super::rule::Rule;

/// One of the kernel's `SECCOMP_RET_*` values.
pub type Action = u32;

pub const fn fail_with(errno: libc::c_int) -> Action {
    libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

pub enum Step {
    /// Takes the action if any of the rules matches.
    Rules(Vec<Rule>, Action),
    /// Takes the action for these system calls, whatever their arguments are.
    Names(Vec<&'static str>, Action),
}

/// Compiles a filter in which the first step that matches decides, and that takes the action `otherwise` if none
/// does. It kills a process that uses an entry other than `architectures`.
pub fn compile(architectures: &[Architecture], steps: &[Step], otherwise: Action) -> Result<BpfProgram> {
    let mut program = vec![load(std::mem::offset_of!(libc::seccomp_data, arch))];
    for &architecture in architectures {
        let part = search(&ranges(architecture, steps, otherwise)?);
        program.extend([jump_if(BPF_JEQ, architecture.id(), 1, 0), skip(1 + part.len())]);
        program.push(load(std::mem::offset_of!(libc::seccomp_data, nr)));
        program.extend(part);
    }
    program.push(answer(libc::SECCOMP_RET_KILL_PROCESS));
    Ok(program)
}

/// Divides all numbers into ranges that get the same answer. Returns the first number and the code of each.
fn ranges(architecture: Architecture, steps: &[Step], otherwise: Action) -> Result<Vec<(u32, BpfProgram)>> {
    let mut by_number: BTreeMap<u32, BpfProgram> = BTreeMap::new();
    // The steps are taken last to first. So a list replaces the code that it makes unreachable, and a rule goes
    // before the code that applies if it does not match.
    for step in steps.iter().rev() {
        match step {
            Step::Names(names, action) => {
                let numbers = names.iter().flat_map(|name| architecture.numbers(name));
                by_number.extend(numbers.map(|number| (number, vec![answer(*action)])));
            }
            Step::Rules(rules, action) => {
                for (number, alternatives) in rules_by_number(architecture, rules)? {
                    let code = by_number.entry(number).or_insert_with(|| vec![answer(otherwise)]);
                    code.splice(..0, match_rules(number, alternatives, *action)?);
                }
            }
        }
    }
    let after_last = by_number.last_key_value().map_or(0, |(number, _)| number + 1);
    let code = |number| by_number.remove(&number).unwrap_or_else(|| vec![answer(otherwise)]);
    let mut ranges = Vec::from_iter((0..).zip((0..=after_last).map(code)));
    ranges.dedup_by(|(_, later), (_, earlier)| later == earlier);
    Ok(ranges)
}

/// Returns code that finds the range of the loaded number, and continues with that range's code.
fn search(ranges: &[(u32, BpfProgram)]) -> BpfProgram {
    if let [(_, code)] = ranges {
        return code.clone();
    }
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    let (middle, lower) = (upper[0].0, search(lower));
    // A conditional jump can skip at most 255 instructions.
    let branch = match u8::try_from(lower.len()) {
        Ok(length) => vec![jump_if(BPF_JGE, middle, length, 0)],
        Err(_) => vec![jump_if(BPF_JGE, middle, 0, 1), skip(lower.len())],
    };
    [branch, lower, search(upper)].concat()
}

/// Groups the rules by system call. For seccompiler, an empty list of rules matches any arguments.
fn rules_by_number(architecture: Architecture, rules: &[Rule]) -> Result<BTreeMap<u32, Vec<SeccompRule>>> {
    let mut by_number: BTreeMap<u32, Vec<SeccompRule>> = BTreeMap::new();
    for (name, conditions) in rules {
        for number in architecture.numbers(name) {
            let alternatives = by_number.entry(number).or_default();
            if !conditions.is_empty() {
                let conditions = conditions
                    .iter()
                    .cloned()
                    .map(|(index, width, op, value)| SeccompCondition::new(index, width, op, value));
                alternatives.push(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?);
            }
        }
    }
    Ok(by_number)
}

/// Returns code that takes the action if any of a system call's rules matches, and otherwise continues after its
/// own end. It is cut from a filter of seccompiler, which itself supports neither i386, nor a listener, nor
/// several actions in one filter.
fn match_rules(number: u32, alternatives: Vec<SeccompRule>, action: Action) -> Result<BpfProgram> {
    /// The length of the check of the architecture with which each of seccompiler's filters begins.
    const ARCHITECTURE_CHECK: usize = 3;

    let (rules, otherwise, matched) =
        ([(number.into(), alternatives)], SeccompAction::Allow, SeccompAction::Trap);
    let filter = SeccompFilter::new(rules.into(), otherwise, matched, std::env::consts::ARCH.try_into()?)?;
    let mut step = BpfProgram::try_from(filter)?.split_off(ARCHITECTURE_CHECK);
    for (remaining, instruction) in step.iter_mut().rev().enumerate() {
        if u32::from(instruction.code) == BPF_RET {
            let is_match = instruction.k == libc::SECCOMP_RET_TRAP;
            *instruction = if is_match { answer(action) } else { skip(remaining) };
        }
    }
    Ok(step)
}

fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

/// Compares the loaded value with `k`, and skips `jt` instructions if the comparison holds, or else `jf`.
fn jump_if(comparison: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | comparison) as u16, jt, jf, k }
}

fn skip(instructions: usize) -> sock_filter {
    sock_filter { code: (BPF_JMP | BPF_JA) as u16, jt: 0, jf: 0, k: instructions as u32 }
}

fn answer(action: Action) -> sock_filter {
    sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: action }
}
