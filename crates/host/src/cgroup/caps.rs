//! Applies a Run's caps (its limits on CPU, memory and processes) to a cgroup. The backends call this while
//! they build a sandbox.
//!
//! Each cap is read back after it is written, because a Run must not start with a cap that is not in force.

use std::fmt::Display;
use std::fs;

use anyhow::{Context, Result, bail, ensure};

use super::{Cgroup, children, read};
use sandboxd_model::Caps;

/// The kernel's default CPU period, which every new cgroup has.
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// The quota that means "no limit" in cgroup v1. Cgroup v2 spells it `max`.
const NO_CPU_QUOTA: i64 = -1;

impl Cgroup {
    /// Applies the CPU, process and memory caps. If the kernel cannot cap swap, this fails on a host that has
    /// swap, and otherwise returns a caveat for the Run.
    pub fn set_caps(&self, caps: &Caps) -> Result<Option<String>> {
        let quota = (caps.cpus * CPU_PERIOD_MICROS).round() as i64;
        self.set_cpu_quota(quota).context("cap CPU")?;
        ensure!(self.cpu_quota()? == quota, "the kernel did not apply the CPU cap");

        self.write("pids", "pids.max", caps.pids).context("cap processes")?;
        self.verify("pids", "pids.max", caps.pids)?;

        self.cap_memory(caps.memory - caps.memory % rustix::param::page_size() as u64).context("cap memory")
    }

    /// Removes the CPU cap after a kill, because killed processes need CPU time to exit.
    pub fn lift_cpu_cap(&self) {
        let _ = self.set_cpu_quota(NO_CPU_QUOTA);
        // On v2, the agent repeats the cap in each call's cgroup.
        if self.is_v2() {
            children(&self.unified).iter().for_each(|call| _ = fs::write(call.join("cpu.max"), "max"));
        }
    }

    /// Sets how many microseconds of CPU time the cgroup gets in each period. The period stays as it is.
    fn set_cpu_quota(&self, quota: i64) -> Result<()> {
        if !self.is_v2() {
            return self.write("cpu", "cpu.cfs_quota_us", quota);
        }
        let (_, period) = self.cpu_max()?;
        let quota = if quota > 0 { quota.to_string() } else { "max".into() };
        self.write("cpu", "cpu.max", format!("{quota} {period}"))
    }

    fn cpu_quota(&self) -> Result<i64> {
        if self.is_v2() {
            return Ok(self.cpu_max()?.0);
        }
        let found = read(self.dir("cpu"), "cpu.cfs_quota_us");
        found.trim().parse().with_context(|| format!("cpu.cfs_quota_us reads {:?}", found.trim()))
    }

    /// Reads the quota and the period of a v2 cgroup.
    fn cpu_max(&self) -> Result<(i64, u64)> {
        let path = self.dir("cpu").join("cpu.max");
        let found = fs::read_to_string(&path).with_context(|| format!("read {}", path.display()))?;
        match found.trim().split_once(' ') {
            Some(("max", period)) => Ok((NO_CPU_QUOTA, period.parse()?)),
            Some((quota, period)) => Ok((quota.parse()?, period.parse()?)),
            None => bail!("cpu.max reads {:?}", found.trim()),
        }
    }

    fn cap_memory(&self, bytes: u64) -> Result<Option<String>> {
        // Cgroup v2 limits swap separately, and v1 limits the sum of memory and swap. Either way,
        // `swap_bytes` allows no swap.
        let (memory_file, swap_file, swap_bytes) = match self.is_v2() {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
        };
        self.write("memory", memory_file, bytes)?;
        self.verify("memory", memory_file, bytes)?;
        // Cgroup v1 counts socket buffers separately from other memory, and only once they have a limit.
        if !self.is_v2() {
            self.write(
                "memory",
                "memory.kmem.tcp.limit_in_bytes",
                sandboxd_proto::v1_socket_buffer_bytes(bytes),
            )?;
        }

        if !self.dir("memory").join(swap_file).exists() {
            let has_swap = rustix::system::sysinfo().totalswap > 0;
            ensure!(!has_swap, "this kernel cannot cap swap; boot it with swapaccount=1, or turn swap off");
            return Ok(Some("this kernel cannot cap swap, so the host must stay without it".into()));
        }
        self.write("memory", swap_file, swap_bytes)?;
        self.verify("memory", swap_file, swap_bytes).map(|()| None)
    }

    fn write(&self, controller: &str, file: &str, value: impl Display) -> Result<()> {
        let (path, value) = (self.dir(controller).join(file), value.to_string());
        fs::write(&path, &value).with_context(|| format!("write {value} to {}", path.display()))
    }

    /// Fails unless `file` of `controller` holds `value`.
    fn verify(&self, controller: &str, file: &str, value: u64) -> Result<()> {
        let found = read(self.dir(controller), file);
        ensure!(found.trim().parse() == Ok(value), "{file} was set to {value}, but reads {:?}", found.trim());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;
    use crate::cgroup::CONTROLLERS;

    const CAPS: Caps = Caps { cpus: 1.5, memory: (512 << 20) + 1, disk: 0, pids: 256 };

    /// Returns a cgroup that is made of ordinary files in one folder, with `files` as its initial content.
    fn fake_cgroup(is_v2: bool, files: &[(&str, &str)]) -> (TempDir, Cgroup) {
        let dir = tempfile::tempdir().unwrap();
        for (name, content) in files {
            fs::write(dir.path().join(name), content).unwrap();
        }
        let legacy = match is_v2 {
            true => BTreeMap::new(),
            false => CONTROLLERS.map(|name| (name.to_owned(), dir.path().to_owned())).into(),
        };
        let cgroup = Cgroup { unified: dir.path().into(), legacy };
        (dir, cgroup)
    }

    /// Lists each file as `NAME=CONTENT`, in the order of the names.
    fn contents(dir: &TempDir) -> Vec<String> {
        let names =
            dir.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut files = Vec::from_iter(names.map(|name| format!("{name}={}", read(dir.path(), &name))));
        files.sort();
        files
    }

    #[test]
    fn v2_caps_allow_no_swap_and_keep_the_cpu_period() {
        let (dir, cgroup) = fake_cgroup(true, &[("cpu.max", "max 100000\n"), ("memory.swap.max", "max\n")]);
        assert_eq!(cgroup.set_caps(&CAPS).unwrap(), None);
        assert_eq!(
            contents(&dir),
            ["cpu.max=150000 100000", "memory.max=536870912", "memory.swap.max=0", "pids.max=256"]
        );
        fs::create_dir(dir.path().join("call-1")).unwrap();
        cgroup.lift_cpu_cap();
        assert_eq!(read(dir.path(), "cpu.max"), "max 100000");
        assert_eq!(read(dir.path(), "call-1/cpu.max"), "max");
    }

    #[test]
    fn v1_caps_allow_no_swap_and_limit_socket_buffers() {
        let (dir, cgroup) = fake_cgroup(false, &[("memory.memsw.limit_in_bytes", "")]);
        assert_eq!(cgroup.set_caps(&CAPS).unwrap(), None);
        assert_eq!(
            contents(&dir),
            [
                "cpu.cfs_quota_us=150000",
                "memory.kmem.tcp.limit_in_bytes=134217728",
                "memory.limit_in_bytes=536870912",
                "memory.memsw.limit_in_bytes=536870912",
                "pids.max=256",
            ]
        );
        cgroup.lift_cpu_cap();
        assert_eq!(read(dir.path(), "cpu.cfs_quota_us"), "-1");
    }

    #[test]
    fn a_cap_that_does_not_read_back_is_an_error() {
        for file in ["cpu.cfs_quota_us", "pids.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"] {
            let (dir, cgroup) = fake_cgroup(false, &[]);
            symlink("/dev/null", dir.path().join(file)).unwrap();
            let error = format!("{:#}", cgroup.set_caps(&CAPS).unwrap_err());
            assert!(error.contains(file), "{error}");
        }
    }

    #[test]
    fn a_missing_swap_file_is_tolerated_only_on_a_host_without_swap() {
        let (_dir, cgroup) = fake_cgroup(true, &[("cpu.max", "max 100000\n")]);
        let has_caveat = cgroup.set_caps(&CAPS).ok().map(|caveat| caveat.is_some());
        assert_eq!(has_caveat, (rustix::system::sysinfo().totalswap == 0).then_some(true));
    }
}
