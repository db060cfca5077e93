//! The guest's cgroups, in the shape that a jail has on a host. The guest's RAM stands in for the outer caps.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, chown};
use std::path::Path;
use std::time::Duration;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sandboxd_proto::FREEZE_PATIENCE;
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

/// Takes the pages that have been read so far off the workload's account, and caps its memory anew.
///
/// All Runs share them, as jails share the host's. Charged to a workload at its cap, they would be dropped and read
/// again without end, and it would crawl where it should be killed.
pub fn disown_pages(memory_bytes: u64) -> Result<()> {
    // A page stays with the account that was charged for it, and this closes that account.
    for (dir, change) in
        [(WORKLOAD, "-memory"), (OUTER, "-memory"), (OUTER, "+memory"), (WORKLOAD, "+memory")]
    {
        fs::write(format!("{dir}/cgroup.subtree_control"), change)?;
    }
    let cap = (memory_bytes - memory_bytes % rustix::param::page_size() as u64).to_string();
    let spare_calls =
        fs::read_dir(WORKLOAD)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    spare_calls.chain([WORKLOAD.into()]).try_for_each(|dir| Cap::open(&dir, "memory.max")?.set(cap.clone()))
}

/// The caps that a Run may have otherwise than its template.
pub struct Caps {
    cpus: Cap,
    pids: Cap,
}

impl Caps {
    pub fn open() -> Result<Self> {
        Ok(Self {
            cpus: Cap::open(WORKLOAD.as_ref(), "cpu.max")?,
            pids: Cap::open(WORKLOAD.as_ref(), "pids.max")?,
        })
    }

    pub fn set(&mut self, cpus: f64, pids: u64) -> Result<()> {
        self.cpus.set(format!("{} {CPU_PERIOD_MICROS}", (cpus * CPU_PERIOD_MICROS).round() as u64))?;
        self.pids.set(pids.to_string())
    }
}

pub struct Freezer {
    switch: Cap,
    events: File,
}

impl Freezer {
    pub fn open() -> Result<Self> {
        let events = File::open(format!("{WORKLOAD}/cgroup.events"))?;
        Ok(Self { switch: Cap::open(WORKLOAD.as_ref(), "cgroup.freeze")?, events })
    }

    /// Returns once every process of the workload has stopped, or has been let go.
    pub fn set(&mut self, is_frozen: bool) -> Result<()> {
        self.switch.set(u8::from(is_frozen).to_string())?;
        let (began, mut events) = (Instant::now(), [0; 256]);
        while is_frozen && {
            let length = self.events.read_at(&mut events, 0)?;
            !String::from_utf8_lossy(&events[..length]).contains("frozen 1")
        } {
            ensure!(began.elapsed() < FREEZE_PATIENCE, "some of its processes do not stop");
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

struct Cap {
    name: &'static str,
    file: File,
    /// As it was last read back.
    value: String,
}

impl Cap {
    fn open(dir: &Path, name: &'static str) -> Result<Self> {
        let file = File::options().read(true).write(true).open(dir.join(name));
        Ok(Self {
            name,
            file: file.with_context(|| format!("open the guest's {name}"))?,
            value: String::new(),
        })
    }

    fn set(&mut self, value: String) -> Result<()> {
        if value != self.value {
            let (name, mut found) = (self.name, [0; 64]);
            let length =
                self.file.write_all_at(value.as_bytes(), 0).and_then(|()| self.file.read_at(&mut found, 0));
            let length = length.with_context(|| format!("set the guest's {name}"))?;
            self.value = String::from_utf8_lossy(&found[..length]).trim().into();
            ensure!(self.value == value, "the guest's {name} was set to {value}, but reads {:?}", self.value);
        }
        Ok(())
    }
}
