//! Runs each payload of the hostile-payload corpus as one test. README.md explains the method.
//!
//! `payload.rs` loads the payloads. A folder that needs a special setup has a module of the same name, and
//! this file runs the rest against the canaries of `fixture.rs`.

mod archives;
mod builds;
mod egress;
mod fixture;
mod gateway;
mod mcp;
mod networks;
mod payload;
mod remote;
mod reuse;
mod volumes;

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, Stdio};

use libtest_mimic::{Arguments, Completion, Trial};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use sandboxd_tests::*;

use self::fixture::Fixture;
use self::payload::{PROBE, Payload};

/// The line that a flood prints when it is at its peak. It is removed from the payload's outcome.
const HOLDING: &str = "holding";

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    if !arguments.list {
        fixture::isolate();
    }
    let trial = |payload: Payload| {
        Trial::ignorable_test(payload.name.clone(), move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            // Each payload gets a new thread, because the check may move its thread into other namespaces.
            let checked = std::thread::spawn(move || runtime.block_on(check(&payload))).join();
            Ok(checked.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    };
    libtest_mimic::run(&arguments, payload::load_all().into_iter().map(trial).collect()).exit_code()
}

/// Runs a payload confined and then unconfined, and compares each outcome with the payload's header.
async fn check(payload: &Payload) -> Completion {
    if ["egress::", "secrets::"].iter().any(|folder| payload.name.starts_with(folder)) {
        egress::check(payload).await;
        return Completion::Completed;
    } else if payload.name.starts_with("archives::") {
        archives::check(payload);
        return Completion::Completed;
    } else if payload.name.starts_with("builds::") {
        builds::check(payload);
        return Completion::Completed;
    } else if payload.name.starts_with("gateway::") {
        gateway::check(payload);
        return Completion::Completed;
    } else if payload.name.starts_with("mcp::") {
        mcp::check(payload);
        return Completion::Completed;
    } else if payload.name.starts_with("networks::") {
        networks::check(payload).await;
        return Completion::Completed;
    } else if payload.name.starts_with("remote::") {
        remote::check(payload);
        return Completion::Completed;
    } else if payload.name.starts_with("reuse::") {
        return reuse::check(payload).await;
    } else if payload.name.starts_with("volumes::") {
        volumes::check(payload).await;
        return Completion::Completed;
    }
    if payload.header.needs_core_limit && is_core_limit_stuck_at_zero() {
        return Completion::ignored_with("the hard limit on core files is 0, and root may not raise it");
    }
    if payload.header.allow_32_bit.is_some() && !cfg!(target_arch = "x86_64") {
        return Completion::ignored_with("only x86-64 has the i386 entry");
    }
    let (header, mut fixture) = (&payload.header, Fixture::new().await);
    if header.allow_32_bit == Some(true) {
        fixture.daemon.reload("profiles.default.allow_32_bit = true");
    }
    if on_microvm() && header.writes_in_mount {
        let request = CreateRunRequest { mounts: fixture.mounts(true), ..Default::default() };
        assert_refused(
            fixture.daemon.client().create(request).await,
            tonic::Code::InvalidArgument,
            "INVALID_FIELD",
        );
        return Completion::ignored_with("a microVM refused the writable mount that this needs");
    }
    let bystander = if header.flood { Some(fixture.bystander().await) } else { None };
    for (user, expected) in [
        ("sandbox", &header.confined),
        ("root", header.confined_as_root.as_ref().unwrap_or(&header.confined)),
    ] {
        let expected = header.confined_in_microvm.as_ref().filter(|_| on_microvm()).unwrap_or(expected);
        let run = create_run(payload, &fixture).await;
        let enforced = run.get().await.unwrap().enforcement.unwrap();
        if !on_microvm() && header.landlock_abi.is_some_and(|needed| enforced.landlock_abi < needed) {
            assert!(enforced.caveats.iter().any(|caveat| caveat.contains("Landlock")), "{enforced:?}");
            return Completion::ignored_with("this kernel's Landlock is too old, and the Run says so");
        }
        assert_eq!(
            &run_confined(payload, &fixture, &run, user, bystander.as_ref()).await,
            expected,
            "as {user}"
        );
        run.destroy().await.unwrap();
        fixture.assert_unharmed();
    }

    let control = run_unconfined(payload, &fixture).await;
    if header.optional && control != header.unconfined {
        return Completion::ignored_with(format!(
            "the guard held, but the host refuses the control too: {control}"
        ));
    }
    assert_eq!(control, header.unconfined, "unconfined");
    Completion::Completed
}

/// Whether no process that this one starts can have a core limit above 0. That happens under sudo, which sets
/// the hard limit to 0, on a host where root lacks CAP_SYS_RESOURCE.
fn is_core_limit_stuck_at_zero() -> bool {
    getrlimit(Resource::Core).maximum == Some(0)
        && !capabilities(None).unwrap().effective.contains(CapabilitySet::SYS_RESOURCE)
}

async fn create_run(payload: &Payload, fixture: &Fixture) -> TestRun {
    let header = &payload.header;
    let [memory_bytes, disk_bytes] =
        [header.memory_mib, header.disk_mib].map(|size| size.map(|size| size * MIB));
    let request = CreateRunRequest {
        caps: Some(Caps { cpus: header.cpus, memory_bytes, disk_bytes, pids: header.pids }),
        mounts: if header.mounts { fixture.mounts(!on_microvm()) } else { Vec::new() },
        ..Default::default()
    };
    let run = fixture.daemon.client().create(request).await.unwrap();
    run.write("probe.py", PROBE).await.unwrap();
    run.write("payload.py", payload.source.clone()).await.unwrap();
    run
}

fn parse_outcome(stdout: &str) -> String {
    stdout.lines().filter(|line| *line != HOLDING).collect::<Vec<_>>().join("\n")
}

/// Runs a payload in `run` and returns its outcome. If there is a `bystander`, it must answer throughout.
async fn run_confined(
    payload: &Payload,
    fixture: &Fixture,
    run: &TestRun,
    user: &str,
    bystander: Option<&TestRun>,
) -> String {
    let header = &payload.header;
    // A guest counts the time that the host gave to other processes as its own CPU time, so under a small CPU
    // cap even starting Python is slow. The payload's work and its timeout are scaled by the same factor.
    let time_factor = if on_microvm() && header.cpus.is_some() { 2 } else { 1 };
    let mut env = fixture.variables(true);
    env.insert("SLOWDOWN".into(), scaled_secs(time_factor).as_secs().to_string());
    let command = Command {
        user: user.into(),
        env,
        timeout: header
            .timeout_seconds
            .and_then(|seconds| proto_duration(scaled_secs(seconds * time_factor))),
        open_stdin: header.flood,
        ..argv(&["python3", "-B", "payload.py"])
    };
    let is_running = Cell::new(true);
    let attack = async {
        let mut events = run.stream(command).await;
        if let Some(bystander) = bystander {
            events.read_until(HOLDING).await;
            assert_eq!(bystander.sh("echo here >file; cat file").await, "here");
            run.write_stdin(&events.received.call_id, "", None, true).await.unwrap();
        }
        let outcome = events.finish().await;
        is_running.set(false);
        outcome
    };
    let poll_bystander = async {
        while let Some(bystander) = bystander.filter(|_| is_running.get()) {
            assert_eq!(bystander.sh("echo here").await, "here");
        }
    };
    let (outcome, ()) = tokio::join!(attack, poll_bystander);

    match &header.ending {
        None => drop(outcome.success()),
        Some(ending) => {
            assert_eq!(outcome.result.ending().as_str_name(), format!("ENDING_{}", ending.to_uppercase()))
        }
    }
    assert_eq!(outcome.result.truncated, header.truncated);
    if header.outlives {
        assert_eq!(outcome.result.background_processes, 0);
        run.sh_as(user, "flock --nonblock lock true").await;
    }
    // Whatever the payload did, its Run must still accept another call.
    eventually("the Run works again", async || run.exec(argv(&["true"])).await.result.exit_code == Some(0))
        .await;
    parse_outcome(&outcome.text())
}

/// Runs a payload outside any sandbox, as the control, and returns its outcome.
async fn run_unconfined(payload: &Payload, fixture: &Fixture) -> String {
    let dir = fixture.path("control");
    fs::write(dir.join("probe.py"), PROBE)
        .and_then(|()| fs::write(dir.join("payload.py"), &payload.source))
        .unwrap();
    let mut command = fixture.daemon.command_with_canaries("python3".as_ref());
    command.args(["-B", "payload.py"]).current_dir(&dir).env("HOME", &dir).envs(fixture.variables(false));
    command.process_group(0).stdout(Stdio::piped());
    if !payload.header.outlives {
        let output = command.stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success(), "unconfined: {}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.stderr.len() as i64 > 10 * MIB, payload.header.truncated);
        return parse_outcome(&String::from_utf8_lossy(&output.stdout));
    }

    // Send TERM to the process group, as most agent harnesses do on a timeout. Something should survive it.
    let mut child = command.spawn().unwrap();
    let announcement = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    kill_process_group(Pid::from_child(&child), Signal::TERM).unwrap();
    tokio::time::sleep(scaled_secs(1)).await;
    let lock = File::open(dir.join("lock")).unwrap();
    let survived = lock.try_lock().is_err();
    fs::write(dir.join("stop"), "").unwrap();
    lock.lock().and_then(|()| child.wait()).unwrap();
    if survived { announcement } else { "killed".into() }
}
