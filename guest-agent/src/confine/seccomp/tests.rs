//! Runs the compiled filters in a small interpreter, and checks their answers on each architecture.

use libc::{BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_RET, SECCOMP_RET_KILL_PROCESS};

use super::*;

fn interpret(program: &BpfProgram, architecture: u32, number: u32, args: [u64; 6]) -> Action {
    let halves = args.into_iter().flat_map(|argument| [argument as u32, (argument >> 32) as u32]);
    let data: Vec<_> = [number, architecture, 0, 0].into_iter().chain(halves).collect();
    let (mut at, mut value) = (0, 0);
    loop {
        let (instruction, k) = (&program[at], program[at].k);
        let branch = |holds| usize::from(if holds { instruction.jt } else { instruction.jf });
        at += 1;
        match u32::from(instruction.code) {
            BPF_RET => return k,
            libc::BPF_ABS => value = data[k as usize / 4],
            code if code == BPF_ALU | BPF_AND => value &= k,
            code if code == BPF_JMP | BPF_JA => at += k as usize,
            code if code == BPF_JMP | BPF_JEQ => at += branch(value == k),
            code if code == BPF_JMP | BPF_JGE => at += branch(value >= k),
            code if code == BPF_JMP | BPF_JGT => at += branch(value > k),
            code => panic!("unknown instruction {code}"),
        }
    }
}

/// Returns the three filters of a Run that has a writable mount and allows 32-bit programs.
fn filters(has_listener: bool) -> [BpfProgram; 3] {
    let programs = Programs::compile(true, true).unwrap();
    let listener = if has_listener { programs.listener } else { programs.without_listener };
    [programs.main, listener, programs.for_calls.0]
}

/// Returns the action that the kernel would take, which is the one with the lowest signed value.
fn answer(filters: &[BpfProgram], architecture: Architecture, number: u32, given: &[u64]) -> Action {
    let args = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    let actions = filters.iter().map(|filter| interpret(filter, architecture.id(), number, args));
    actions.min_by_key(|action| action.cast_signed()).unwrap()
}

fn names_with_rules() -> Vec<&'static str> {
    let steps = main_steps(true).into_iter().chain(listener_steps(true, true));
    let rules = steps.flat_map(|step| if let Step::Rules(rules, _) = step { rules } else { Vec::new() });
    rules.map(|rule| rule.0).collect()
}

/// A misspelled name would be skipped silently, like a name from another architecture, and its rule would be
/// lost.
#[test]
fn every_name_is_a_system_call_and_is_in_one_list() {
    let mut listed = ["[allowed]", "[EPERM]"].map(names_under).concat();
    for name in listed.iter().chain(&names_with_rules()) {
        let known = name.parse::<syscalls::x86_64::Sysno>().is_ok()
            || name.parse::<syscalls::aarch64::Sysno>().is_ok()
            || name.parse::<syscalls::x86::Sysno>().is_ok();
        assert!(known, "{name}");
    }
    listed.sort_unstable();
    assert_eq!(listed.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn the_allowlist_allows_exactly_its_numbers() {
    const X32: u32 = 1 << 30;
    let [main, ..] = filters(true);
    for &architecture in Architecture::ALL {
        let allowed: Vec<_> =
            names_under("[allowed]").iter().flat_map(|name| architecture.numbers(name)).collect();
        for number in (0..1024).chain(X32..X32 + 1024).chain([u32::MAX]) {
            // No rule matches these arguments, with which `socket` creates a Unix socket.
            let action = interpret(&main, architecture.id(), number, [1, 0, 0, 0, 0, 0]);
            assert_eq!(action == SECCOMP_RET_ALLOW, allowed.contains(&number), "{architecture:?} {number}");
        }
    }
}

/// On i386 many system calls have a second form, whose name has a suffix. It must not escape the rules.
#[test]
fn a_rule_covers_each_form_of_its_system_call() {
    for name in names_with_rules() {
        let covered: Vec<_> = Architecture::I386.numbers(name).collect();
        for form in ["32", "64", "_64", "_time64"].map(|suffix| format!("{name}{suffix}")) {
            assert!(Architecture::I386.numbers(&form).all(|number| covered.contains(&number)), "{form}");
        }
    }
}

#[test]
fn the_rules_give_the_same_answers_on_each_architecture() {
    let (allowed, denied, unsupported) = (SECCOMP_RET_ALLOW, fail_with(EPERM), fail_with(EAFNOSUPPORT));
    let suspended = SECCOMP_RET_USER_NOTIF;
    // Each row has a system call, its arguments, and the actions with and without a listener.
    let rows: &[(&str, &[u64], Action, Action)] = &[
        ("clone", &[libc::CLONE_NEWUSER as u64], denied, denied),
        ("clone3", &[], fail_with(ENOSYS), fail_with(ENOSYS)),
        ("openat2", &[], fail_with(ENOSYS), fail_with(ENOSYS)),
        ("pidfd_getfd", &[], denied, denied),
        ("mount", &[], denied, denied),
        ("sync", &[], suspended, FAKE_SUCCESS),
        ("ioctl", &[0, 1 << 32 | libc::TIOCSTI], denied, denied),
        ("ioctl", &[0, 0x402c_5828], fail_with(EOPNOTSUPP), fail_with(EOPNOTSUPP)),
        ("mknodat", &[0, 0, libc::S_IFCHR as u64], denied, denied),
        ("fchmod", &[0, 0o4755], suspended, denied),
        ("fcntl", &[0, libc::F_OFD_SETLK as u64], suspended, fail_with(EINVAL)),
        ("fallocate", &[], suspended, fail_with(EOPNOTSUPP)),
        ("setrlimit", &[4, 8], FAKE_SUCCESS, FAKE_SUCCESS),
        ("prlimit64", &[0, 4, 8, 0], FAKE_SUCCESS, FAKE_SUCCESS),
        ("prlimit64", &[0, 4, 8, 8], suspended, FAKE_SUCCESS),
        ("prlimit64", &[0, 4, 0, 8], allowed, allowed),
        ("socket", &[libc::AF_INET as u64, 1], allowed, allowed),
        ("socket", &[libc::AF_INET as u64, 3, 255], denied, denied),
        ("socket", &[libc::AF_VSOCK as u64, 1], unsupported, unsupported),
        ("socket", &[libc::AF_NETLINK as u64, 3, libc::NETLINK_SOCK_DIAG as u64], allowed, allowed),
        ("socket", &[libc::AF_NETLINK as u64, 3, libc::NETLINK_AUDIT as u64], unsupported, unsupported),
        ("setsockopt", &[0, libc::IPPROTO_TCP as u64, libc::TCP_ULP as u64], denied, denied),
        ("socketcall", &[1 << 32 | 1], suspended, fail_with(ENOSYS)),
        ("socketcall", &[8], suspended, fail_with(ENOSYS)),
        ("socketcall", &[14], suspended, fail_with(ENOSYS)),
        ("socketcall", &[3], allowed, allowed),
    ];
    let both = [filters(true), filters(false)];
    for &architecture in Architecture::ALL {
        for &(name, args, with_listener, without) in rows {
            for number in architecture.numbers(name) {
                let actions = both.each_ref().map(|filters| answer(filters, architecture, number, args));
                assert_eq!(actions, [with_listener, without], "{architecture:?} {name} {args:?}");
            }
        }
    }
}

#[test]
fn other_architectures_are_killed() {
    const ARM: u32 = 0x4000_0028;
    for filter in filters(true) {
        assert_eq!(interpret(&filter, ARM, 1, [0; 6]), SECCOMP_RET_KILL_PROCESS);
    }
    let by_default = Programs::compile(false, false).unwrap().for_calls;
    assert_eq!(interpret(&by_default.0, Architecture::I386.id(), 1, [0; 6]), SECCOMP_RET_KILL_PROCESS);
}

#[test]
fn the_listener_sees_an_i386_system_call_in_its_native_form() {
    let of = |nr, args| {
        Syscall::of(&libc::seccomp_data { nr, arch: Architecture::I386.id(), instruction_pointer: 0, args })
    };
    assert_eq!(of(221, [1 << 32 | 3; 6]), Syscall { name: "fcntl", args: [3; 6] });
    let joined = [3, 0, 2 << 32 | 1, 8 << 32 | 4, 0, 0];
    assert_eq!(of(324, [3, 0, 1, 2, 4, 8]), Syscall { name: "fallocate", args: joined });
}
