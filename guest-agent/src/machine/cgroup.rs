//! The guest's cgroups, in the shape that a jail has on a host. The guest's RAM stands in for the outer caps.

use std::fs;
use std::os::unix::fs::chown;

use anyhow::{Context, Result, ensure};
use sandboxd_proto::agent::OuterCgroup;

const ROOT: &str = "/sys/fs/cgroup";
const OUTER: &str = "/sys/fs/cgroup/run";
const WORKLOAD: &str = "/sys/fs/cgroup/run/workload";
const CPU_PERIOD_MICROS: f64 = 100_000.0;

pub fn create(agent_uid: u32) -> Result<OuterCgroup> {
    fs::write(format!("{ROOT}/cgroup.subtree_control"), "+cpu +memory +pids")?;
    fs::create_dir_all(WORKLOAD)?;
    fs::create_dir(format!("{OUTER}/agent"))?;
    // The agent may make cgroups in `workload` and start processes in them. Every cap stays root's.
    chown(format!("{OUTER}/cgroup.procs"), Some(agent_uid), None)?;
    chown(WORKLOAD, Some(agent_uid), None)?;
    Ok(OuterCgroup { dir: OUTER.into(), ..OuterCgroup::default() })
}

pub fn cap_memory(bytes: u64) -> Result<()> {
    set("memory.max", (bytes - bytes % rustix::param::page_size() as u64).to_string())
}

pub fn cap_cpus_and_pids(cpus: f64, pids: u64) -> Result<()> {
    set("cpu.max", format!("{} {CPU_PERIOD_MICROS}", (cpus * CPU_PERIOD_MICROS).round()))?;
    set("pids.max", pids.to_string())
}

fn set(name: &str, value: String) -> Result<()> {
    let path = format!("{WORKLOAD}/{name}");
    let found = fs::write(&path, &value).and_then(|()| fs::read_to_string(&path));
    let found = found.with_context(|| format!("set the guest's {name}"))?;
    ensure!(found.trim() == value, "the guest's {name} was set to {value}, but reads {:?}", found.trim());
    Ok(())
}
