//! Applies a Run's caps to a cgroup. The backends call this while they build a sandbox.
//!
//! Each cap is read back after it is written, because a Run must not start with a cap that is not in force.

use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;

use super::{Cgroup, read};
use sandboxd_model::Caps;

/// The kernel's default CPU period, which every new cgroup has.
const CPU_PERIOD_MICROS: f64 = 100_000.0;

impl Cgroup {
    /// Applies the CPU, process and memory caps. Returns a caveat for the Run if swap cannot be capped.
    pub fn set_caps(&self, caps: &Caps) -> Result<Option<String>> {
        let quota = (caps.cpus * CPU_PERIOD_MICROS).round() as i64;
        self.cpu().set_cfs_quota_and_period(Some(quota), None).context("cap CPU")?;
        ensure!(self.cpu().cfs_quota()? == quota, "the kernel did not apply the CPU cap");

        let pids = PidController::new(self.dir("pids").into(), self.dir("pids").into(), self.is_v2());
        pids.set_pid_max(MaxValue::Value(caps.pids as i64)).context("cap processes")?;
        self.verify("pids", "pids.max", caps.pids)?;

        self.cap_memory(caps.memory - caps.memory % rustix::param::page_size() as u64).context("cap memory")
    }

    /// Removes the CPU cap after a kill, because killed processes need CPU time to exit.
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
        // Cgroup v2 limits swap separately, and v1 limits the sum of memory and swap. Both values allow no
        // swap.
        let (memory_file, swap_file, swap_bytes) = match self.is_v2() {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
        };
        self.verify("memory", memory_file, bytes)?;
        // Cgroup v1 counts socket buffers separately from other memory, and only once they have a limit.
        memory.set_tcp_limit(bytes as i64 / 4)?;

        if !dir.join(swap_file).exists() {
            let has_swap = rustix::system::sysinfo().totalswap > 0;
            ensure!(!has_swap, "this kernel cannot cap swap; boot it with swapaccount=1, or turn swap off");
            return Ok(Some("this kernel cannot cap swap, so the host must stay without it".into()));
        }
        memory.set_memswap_limit(swap_bytes as i64)?;
        self.verify("memory", swap_file, swap_bytes).map(|()| None)
    }

    /// Fails unless `file` of `controller` holds `value`.
    fn verify(&self, controller: &str, file: &str, value: u64) -> Result<()> {
        let found = read(self.dir(controller), file);
        ensure!(found.trim().parse() == Ok(value), "{file} was set to {value}, but reads {:?}", found.trim());
        Ok(())
    }
}
