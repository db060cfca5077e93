//! The kernel's entries for system calls. Each has its own numbers, so the rules are written by name and are
//! compiled once for each entry. [`Syscall`] translates in the other direction, for the seccomp listener.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use syscalls::{Sysno, x86};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    Native,
    /// The entry that 32-bit programs use on x86-64. A 64-bit program can use it too, with `int 0x80`.
    I386,
}

impl Architecture {
    /// The entries that a Run can use. A system call through any other kills the process.
    pub const ALL: &[Self] =
        if cfg!(target_arch = "x86_64") { &[Self::Native, Self::I386] } else { &[Self::Native] };

    /// Returns the entries that a filter must cover.
    pub fn covered(with_32_bit: bool) -> &'static [Self] {
        if with_32_bit { Self::ALL } else { &[Self::Native] }
    }

    /// Returns the `AUDIT_ARCH_*` value by which seccomp identifies the entry.
    pub fn id(self) -> u32 {
        match self {
            Self::Native if cfg!(target_arch = "x86_64") => 0xc000_003e,
            Self::Native => 0xc000_00b7,
            Self::I386 => 0x4000_0003,
        }
    }

    /// Returns the numbers of the system calls that a name stands for. There are none if this entry lacks
    /// the system call.
    pub fn numbers(self, name: &str) -> impl Iterator<Item = u32> + use<> {
        // A `HashMap` would choose its random keys in the fork server, and all its agents would inherit them.
        static NATIVE: LazyLock<BTreeMap<&str, i32>> =
            LazyLock::new(|| Sysno::iter().map(|syscall| (syscall.name(), syscall.id())).collect());
        static I386: LazyLock<BTreeMap<&str, i32>> =
            LazyLock::new(|| x86::Sysno::iter().map(|syscall| (syscall.name(), syscall.id())).collect());
        let table = if self == Self::Native { &NATIVE } else { &I386 };
        // Of the system calls that have rules, only `fcntl` has a second form on i386.
        let second_form = table.get("fcntl64").filter(|_| name == "fcntl");
        table.get(name).into_iter().chain(second_form).map(|number| number.cast_unsigned())
    }
}

/// A suspended system call, with the name and the arguments that it would have in a 64-bit program.
#[derive(Debug, PartialEq)]
pub struct Syscall {
    /// The name, which is empty if the number is unknown.
    pub name: &'static str,
    pub args: [u64; 6],
}

impl Syscall {
    pub fn of(data: &libc::seccomp_data) -> Self {
        let number = data.nr as usize;
        if data.arch != Architecture::I386.id() {
            return Self { name: Sysno::new(number).map_or("", |syscall| syscall.name()), args: data.args };
        }
        // Seccomp reports whole registers, but the i386 entry ignores their upper halves.
        let args = data.args.map(|register| u64::from(register as u32));
        match x86::Sysno::new(number).map_or("", |syscall| syscall.name()) {
            "fcntl64" => Self { name: "fcntl", args },
            name @ "fallocate" => {
                let joined = |low: usize| args[low] | args[low + 1] << 32;
                Self { name, args: [args[0], args[1], joined(2), joined(4), 0, 0] }
            }
            name => Self { name, args },
        }
    }
}
