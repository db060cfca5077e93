//! Manages the cgroup of each call, which is `workload/call-N` beneath the Run's outer cgroup. A cgroup lets
//! the agent kill and measure a call's whole process tree.
//!
//! On every host, the v2 hierarchy is used to kill a call, to check that it has no processes, and to read its
//! CPU time. Where the controllers are v1, a call also has a v1 memory cgroup, which shows whether an OOM
//! kill hit one of its processes. A memory cgroup is expensive, so one call uses that of `workload` itself.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};
use sandboxd_proto::agent::{Measures, OuterCgroup};
use sandboxd_proto::v1_socket_buffer_bytes;

/// How many empty cgroups are kept for reuse. Creating a cgroup is slow, and the kernel is slow to free a
/// removed one.
const MAX_IDLE: usize = 8;

/// The Run's `workload` cgroup and the pool of call cgroups beneath it.
pub struct Cgroups {
    workload: OwnedFd,
    v1: Option<V1Workload>,
    memory_bytes: u64,
    /// The OOM kills in call cgroups that have been removed. v1 counts a kill only in the victim's own
    /// cgroup, so the count would otherwise be lost with that cgroup.
    removed_cgroup_oom_kills: Cell<u64>,
    next_number: Cell<u64>,
    /// When each cgroup that is in use or lingering was acquired, by its number.
    acquire_times: RefCell<BTreeMap<u64, Instant>>,
    /// How many times a cgroup has been acquired.
    acquisitions: Cell<u64>,
    /// The empty cgroups that are ready for reuse.
    idle: RefCell<Vec<CallCgroup>>,
    /// The cgroups that still contain background processes of a call that has ended, oldest first.
    lingering: RefCell<VecDeque<CallCgroup>>,
}

/// The `workload` cgroup in each v1 hierarchy.
struct V1Workload {
    cpu: OwnedFd,
    memory: OwnedFd,
    pids: OwnedFd,
    /// The number of the call cgroup that uses `memory` itself instead of a child, if there is one.
    memory_user: Cell<Option<u64>>,
}

impl V1Workload {
    fn open_memory_of(&self, number: u64) -> io::Result<OwnedFd> {
        match self.memory_user.get() == Some(number) {
            true => self.memory.try_clone(),
            false => open_child(&self.memory, number),
        }
    }

    /// Returns a memory cgroup for a new call cgroup.
    fn create_memory_for(&self, number: u64, memory_bytes: u64) -> io::Result<OwnedFd> {
        if self.memory_user.get().is_none() {
            return self.memory.try_clone().inspect(|_| self.memory_user.set(Some(number)));
        }
        let memory = create_child(&self.memory, number)?;
        write(&memory, "memory.limit_in_bytes", &memory_bytes.to_string())?;
        // The kernel counts a socket's buffers only if the cgroup that made the socket has this limit itself.
        write(&memory, "memory.kmem.tcp.limit_in_bytes", &v1_socket_buffer_bytes(memory_bytes).to_string())?;
        Ok(memory)
    }
}

/// The cgroup of one call or file helper.
pub struct CallCgroup {
    /// The N in the cgroup's name, `call-N`.
    pub number: u64,
    /// The id of the call that last used the cgroup. It is empty for a file helper.
    call_id: String,
    dir: OwnedFd,
    v1_memory: Option<OwnedFd>,
    /// Whether the cgroup must not be reused. See [`Self::retire`].
    retired: Cell<bool>,
}

impl Cgroups {
    /// Opens the `workload` cgroup in each hierarchy. This must happen before the pivot, while the host's
    /// paths can still be resolved.
    pub fn open(cgroup: &OuterCgroup, memory_bytes: u64) -> Result<Self> {
        let OuterCgroup { dir: outer, legacy_dirs: v1 } = cgroup;
        let workload = |outer: &str| -> Result<OwnedFd> {
            Ok(File::open(Path::new(outer).join("workload")).with_context(|| format!("open {outer}"))?.into())
        };
        let tree = |name| workload(v1.get(name).with_context(|| format!("no {name} cgroup"))?);
        let v1 = match v1.is_empty() {
            true => None,
            false => Some(V1Workload {
                cpu: tree("cpu")?,
                memory: tree("memory")?,
                pids: tree("pids")?,
                memory_user: Cell::new(None),
            }),
        };
        Ok(Self {
            workload: workload(outer)?,
            v1,
            memory_bytes,
            removed_cgroup_oom_kills: Cell::new(0),
            next_number: Cell::new(1),
            acquire_times: RefCell::default(),
            acquisitions: Cell::new(0),
            idle: RefCell::default(),
            lingering: RefCell::default(),
        })
    }

    /// Returns the cgroup folders to which the agent needs write access under Landlock.
    pub fn writable_dirs(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let v1 = self.v1.iter().flat_map(|v1| [&v1.cpu, &v1.memory, &v1.pids]);
        v1.chain([&self.workload]).map(AsFd::as_fd)
    }

    /// Reads the workload's usage. The caller must fill in `disk_used_bytes`.
    pub fn usage(&self) -> Measures {
        let number =
            |name| read(&self.workload, name).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        Measures {
            removed_cgroup_oom_kills: self.removed_cgroup_oom_kills.get(),
            memory_bytes: number("memory.current"),
            pids: number("pids.current"),
            oom_kills: counter(&self.workload, "memory.events", "oom_kill").unwrap_or(0),
            refused_forks: self.refused_forks(),
            ..Measures::default()
        }
    }

    /// Returns the CPU time that all calls together have spent in the kernel.
    pub fn kernel_time(&self) -> Duration {
        Duration::from_micros(counter(&self.workload, "cpu.stat", "system_usec").unwrap_or(0))
    }

    /// Returns how many new processes and threads the kernel has refused at the Run's cap. The count covers
    /// the whole Run, because calls have no pids cgroups of their own.
    pub fn refused_forks(&self) -> u64 {
        counter(self.pids_dir(), "pids.events", "max").unwrap_or(0)
    }

    /// Returns whether the Run has as many processes and threads as its cap allows.
    pub fn is_at_process_cap(&self) -> bool {
        let number = |name| read(self.pids_dir(), name).ok()?.trim().parse::<u64>().ok();
        number("pids.current").zip(number("pids.max")).is_some_and(|(current, max)| current >= max)
    }

    fn pids_dir(&self) -> &OwnedFd {
        self.v1.as_ref().map_or(&self.workload, |v1| &v1.pids)
    }

    /// Returns how many cgroups have been acquired so far, or `None` unless exactly one cgroup is in use or
    /// lingering. If a call gets the same number at its start and at its end, no other call or file helper
    /// ran meanwhile.
    pub fn running_alone_marker(&self) -> Option<u64> {
        (self.acquire_times.borrow().len() == 1).then_some(self.acquisitions.get())
    }

    /// Returns whether a call that started less than `age` ago still has a process.
    pub fn has_processes_younger_than(&self, age: Duration) -> bool {
        // `cgroup.procs` is exact, whereas `cgroup.events` can briefly count a process that has been reaped.
        let has_processes = |number| {
            read(&self.workload, &format!("call-{number}/cgroup.procs")).is_ok_and(|list| !list.is_empty())
        };
        self.acquire_times
            .borrow()
            .iter()
            .any(|(&number, time)| time.elapsed() < age && has_processes(number))
    }

    /// Returns an empty cgroup for a call, reusing an idle one if possible.
    pub fn acquire(&self, call_id: &str) -> io::Result<CallCgroup> {
        // Recheck two lingering cgroups for each one that is acquired, so that the queue shrinks once their
        // processes have exited.
        for _ in 0..2 {
            let oldest = self.lingering.borrow_mut().pop_front();
            oldest.into_iter().for_each(|cgroup| self.release(cgroup));
        }
        let idle = self.idle.borrow_mut().pop();
        let cgroup = idle.map_or_else(|| self.create(), Ok)?;
        self.acquire_times.borrow_mut().insert(cgroup.number, Instant::now());
        self.acquisitions.update(|count| count + 1);
        Ok(CallCgroup { call_id: call_id.into(), ..cgroup })
    }

    /// Removes and returns the cgroup that holds an ended call's background processes, if there is one.
    pub fn take_lingering(&self, call_id: &str) -> Option<CallCgroup> {
        let mut lingering = self.lingering.borrow_mut();
        let position = lingering.iter().position(|cgroup| cgroup.call_id == call_id)?;
        lingering.remove(position)
    }

    /// Returns the ids of the ended calls that may still have background processes.
    pub fn call_ids_with_background_processes(&self) -> Vec<String> {
        self.lingering.borrow().iter().map(|cgroup| cgroup.call_id.clone()).collect()
    }

    /// Returns the number of the call cgroup that contains `thread`.
    pub fn number_of(thread: u32) -> io::Result<u64> {
        let paths = std::fs::read_to_string(format!("/proc/{thread}/cgroup"))?;
        let number =
            paths.lines().find_map(|line| line.strip_prefix("0::")?.rsplit_once("/call-")?.1.parse().ok());
        number.ok_or_else(|| io::Error::other("the thread is not in a call"))
    }

    /// Opens the call cgroup that contains `thread`, so that a helper can join it. It must not be released.
    pub fn open_call_of(&self, thread: u32) -> io::Result<CallCgroup> {
        let number = Self::number_of(thread)?;
        let dir = open_child(&self.workload, number)?;
        let v1_memory = self.v1.as_ref().map(|v1| v1.open_memory_of(number)).transpose()?;
        Ok(CallCgroup { number, call_id: String::new(), dir, v1_memory, retired: Cell::new(false) })
    }

    /// Returns whether the whole workload is frozen, or is being frozen.
    pub fn is_freezing(&self) -> bool {
        read(&self.workload, "cgroup.freeze").is_ok_and(|flag| flag.trim() == "1")
    }

    /// Returns whether a call cgroup contains any process. Returns true if the cgroup exists but cannot be
    /// read.
    pub fn has_processes(&self, number: u64) -> bool {
        match read(&self.workload, &format!("call-{number}/cgroup.events")) {
            Ok(events) => !events.contains("populated 0"),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// Returns the numbers of the call cgroups that are in use or lingering.
    pub fn numbers_in_use(&self) -> Vec<u64> {
        self.acquire_times.borrow().keys().copied().collect()
    }

    /// Starts to freeze or thaw a call cgroup, unless it has been removed. A pause of the Run freezes
    /// `workload`, and is not affected.
    pub fn set_frozen(&self, number: u64, is_frozen: bool) {
        let _ =
            write(&self.workload, &format!("call-{number}/cgroup.freeze"), if is_frozen { "1" } else { "0" });
    }

    pub fn has_unfrozen_processes(&self, number: u64) -> bool {
        read(&self.workload, &format!("call-{number}/cgroup.events"))
            .is_ok_and(|events| events.contains("populated 1") && events.contains("frozen 0"))
    }

    /// Takes back a cgroup whose call has ended. If it still has processes, it joins `lingering`. Otherwise
    /// it joins `idle` or is removed.
    pub fn release(&self, cgroup: CallCgroup) {
        if !cgroup.is_empty() {
            return self.lingering.borrow_mut().push_back(cgroup);
        }
        self.acquire_times.borrow_mut().remove(&cgroup.number);
        if !cgroup.retired.get() && self.idle.borrow().len() < MAX_IDLE {
            return self.idle.borrow_mut().push(cgroup);
        }
        match &self.v1 {
            Some(v1) if v1.memory_user.get() == Some(cgroup.number) => v1.memory_user.set(None),
            Some(v1) => {
                self.removed_cgroup_oom_kills.update(|kills| kills + cgroup.oom_kills());
                remove_child(&v1.memory, cgroup.number);
            }
            None => {}
        }
        remove_child(&self.workload, cgroup.number);
    }

    fn create(&self) -> io::Result<CallCgroup> {
        let number = self.next_number.replace(self.next_number.get() + 1);
        let dir = create_child(&self.workload, number)?;
        // The caps are enforced on an ancestor cgroup. The same limits are set for the call because language
        // runtimes size their heap and their thread pools from their own cgroup.
        let v1_memory =
            self.v1.as_ref().map(|v1| v1.create_memory_for(number, self.memory_bytes)).transpose()?;
        if v1_memory.is_none() {
            write(&dir, "memory.max", &self.memory_bytes.to_string())?;
            write(&dir, "cpu.max", &read(&self.workload, "cpu.max")?)?;
        }
        Ok(CallCgroup { number, call_id: String::new(), dir, v1_memory, retired: Cell::new(false) })
    }

    /// Moves the current process into the call's v1 memory cgroup, and into the workload's v1 cpu and pids
    /// cgroups. The move is needed because `clone3` can choose only a new process's v2 cgroup.
    pub fn join_v1(&self, cgroup: &CallCgroup) -> io::Result<()> {
        let (Some(v1), Some(memory)) = (&self.v1, &cgroup.v1_memory) else { return Ok(()) };
        for dir in [&v1.pids, &v1.cpu, memory] {
            // Writing to `tasks` lets a thread move itself without the host-wide lock that `cgroup.procs`
            // takes.
            write(dir, "tasks", "0")?;
        }
        // The kernel enforces `pids.max` on a fork but not on a move, so the cap is checked here.
        let number = |name| read(&v1.pids, name)?.trim().parse::<u64>().map_err(io::Error::other);
        if number("pids.current")? > number("pids.max")? {
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        Ok(())
    }
}

impl CallCgroup {
    /// Returns whether the cgroup has no processes. It returns false if that cannot be read.
    pub fn is_empty(&self) -> bool {
        counter(&self.dir, "cgroup.events", "populated") == Some(0)
    }

    pub fn processes(&self) -> Vec<i32> {
        let list = read(&self.dir, "cgroup.procs").unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 1).collect()
    }

    /// Prevents the cgroup from being reused. A killed cgroup is never reused, for two reasons. The daemon
    /// confirms the kill by checking that the cgroup is empty, so a new call in it would look like a failed
    /// kill. Also, some kernels kill a process that is created in a cgroup that was killed earlier.
    pub fn retire(&self) {
        self.retired.set(true);
    }

    pub fn kill(&self) -> io::Result<()> {
        write(&self.dir, "cgroup.kill", "1")
    }

    /// Returns the CPU time since the cgroup was created, which includes earlier calls that used it.
    pub fn cpu_micros(&self) -> u64 {
        counter(&self.dir, "cpu.stat", "usage_usec").unwrap_or(0)
    }

    /// Returns the number of OOM kills since the cgroup was created, which includes earlier calls that used
    /// it.
    pub fn oom_kills(&self) -> u64 {
        match &self.v1_memory {
            Some(memory) => counter(memory, "memory.oom_control", "oom_kill"),
            None => counter(&self.dir, "memory.events", "oom_kill"),
        }
        .unwrap_or(0)
    }
}

impl AsFd for CallCgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

fn open_child(parent: &OwnedFd, number: u64) -> io::Result<OwnedFd> {
    Ok(openat(parent, format!("call-{number}"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn create_child(parent: &OwnedFd, number: u64) -> io::Result<OwnedFd> {
    mkdirat(parent, format!("call-{number}"), Mode::from_raw_mode(0o755))?;
    open_child(parent, number)
}

fn remove_child(parent: &OwnedFd, number: u64) {
    // If the removal fails, the cgroup is removed with the Run.
    let _ = unlinkat(parent, format!("call-{number}"), AtFlags::REMOVEDIR);
}

fn read(dir: &OwnedFd, name: &str) -> io::Result<String> {
    let file = File::from(openat(dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
    // Reading through `take` skips the query for the file's size, which cgroup files do not have.
    let mut text = String::with_capacity(1024);
    file.take(u64::MAX).read_to_string(&mut text).map(|_| text)
}

fn write(dir: &OwnedFd, name: &str, value: &str) -> io::Result<()> {
    let file = openat(dir, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    // In v1, writing a memory limit fails with EINTR while any signal is pending, as SIGCHLD often is. The
    // kernel never restarts that write.
    rustix::io::retry_on_intr(|| rustix::io::write(&file, value.as_bytes()))?;
    Ok(())
}

/// Reads the value of `key` from a cgroup file that consists of `key value` lines.
fn counter(dir: &OwnedFd, name: &str, key: &str) -> Option<u64> {
    read(dir, name).ok()?.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
