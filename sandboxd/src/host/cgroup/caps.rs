//! Writes caps, and reads each one back: a cap that did not stick must fail the Run.

use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;

use super::{Cgroup, read};
use crate::model::Caps;

/// The kernel's default, which a new cgroup has.
const CPU_PERIOD_MICROS: f64 = 100_000.0;

impl Cgroup {
    /// Applies all but the disk cap. Returns a caveat for the Run, if there is one.
    pub fn set_caps(&self, caps: &Caps) -> Result<Option<String>> {
        let quota = (caps.cpus * CPU_PERIOD_MICROS).round() as i64;
        self.cpu().set_cfs_quota_and_period(Some(quota), None).context("cap CPU")?;
        ensure!(self.cpu().cfs_quota()? == quota, "the CPU cap did not stick");

        let pids = PidController::new(self.dir("pids").into(), self.dir("pids").into(), self.is_v2());
        pids.set_pid_max(MaxValue::Value(caps.pids as i64)).context("cap processes")?;
        self.expect("pids", "pids.max", caps.pids)?;

        self.cap_memory(caps.memory - caps.memory % rustix::param::page_size() as u64).context("cap memory")
    }

    /// Killed processes need CPU time to die.
    pub fn lift_cpu_cap(&self) {
        let _ = self.cpu().set_cfs_quota_and_period(Some(-1), None);
    }

    fn cpu(&self) -> CpuController {
        CpuController::new(self.dir("cpu").into(), self.dir("cpu").into(), self.is_v2())
    }

    fn cap_memory(&self, bytes: u64) -> Result<Option<String>> {
        let dir = self.dir("memory");
        let memory = MemController::new(dir.into(), dir.into(), self.is_v2());
        memory.set_limit(bytes as i64)?;
        // v2 caps swap by itself, and v1 the sum of memory and swap.
        let (memory_file, swap_file, swap_bytes) = match self.is_v2() {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
        };
        self.expect("memory", memory_file, bytes)?;
        // v1 counts socket buffers apart from the rest, and only once they have a limit.
        memory.set_tcp_limit(bytes as i64 / 4)?;

        if !dir.join(swap_file).exists() {
            let has_swap = rustix::system::sysinfo().totalswap > 0;
            ensure!(!has_swap, "this kernel cannot cap swap; boot it with swapaccount=1, or turn swap off");
            return Ok(Some("this kernel cannot cap swap, so the host must stay without it".into()));
        }
        memory.set_memswap_limit(swap_bytes as i64)?;
        self.expect("memory", swap_file, swap_bytes).map(|()| None)
    }

    fn expect(&self, controller: &str, file: &str, value: u64) -> Result<()> {
        let found = read(self.dir(controller), file);
        ensure!(found.trim().parse() == Ok(value), "{file} was set to {value}, but reads {:?}", found.trim());
        Ok(())
    }
}
