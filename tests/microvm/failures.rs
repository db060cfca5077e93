//! Tests that a failing microVM ends only its own Run, and that the error gives whatever is known of the
//! cause.

use std::fs;

use futures_util::future::join_all;
use rustix::process::{Signal, kill_process};
use sandboxd_proto::agent::{Reply, reply};
use sandboxd_proto::frame;
use sandboxd_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinHandle, JoinSet};

use crate::{daemon, vmm_proc_path};

/// Waits until a call and its Run are both lost, asserts that they give the same reason, and returns the
/// call's message.
async fn wait_until_lost(run: &TestRun, call: &str) -> String {
    let result = run.wait(call).await.result;
    assert_eq!(result.ending(), Ending::Lost, "{}", result.message);
    eventually("it is lost", async || run.get().await.unwrap().state() == RunState::Lost).await;
    assert!(result.message.contains(&run.get().await.unwrap().end_reason), "{}", result.message);
    result.message
}

#[tokio::test]
async fn a_guest_panic_loses_the_run_with_the_consoles_last_lines() {
    let daemon = daemon("microvm.kernel_args = 'sysctl.vm.panic_on_oom=2'");
    let run = daemon.run_with(Caps { memory_bytes: Some(16 * MIB), ..Default::default() }).await;
    let call = run.start(shell("head -c 64M /dev/zero | tail -c 64M >/dev/null")).await;
    let message = wait_until_lost(&run, &call).await;
    assert!(message.contains("Kernel panic - not syncing: Out of memory"), "{message}");
    daemon.assert_no_leftovers();
}

#[tokio::test]
async fn a_killed_vmm_or_keeper_loses_the_run() {
    let daemon = daemon("");
    for (cgroup, expected) in [("vmm", "the VMM ended with signal: 9"), ("agent", "its microVM stopped")] {
        let run = daemon.run().await;
        let call = run.start(argv(&["sleep", "3000"])).await;
        let pid = rustix::process::Pid::from_raw(daemon.host_pids(&run, cgroup)[0]).unwrap();
        kill_process(pid, Signal::KILL).unwrap();
        let message = wait_until_lost(&run, &call).await;
        assert!(message.contains(expected), "{message}");
        daemon.assert_no_leftovers();
    }
}

#[tokio::test]
async fn a_silent_guest_loses_the_run_even_under_a_call_with_no_timeout() {
    let daemon = daemon("");
    let run = daemon.run_with(Caps { memory_bytes: Some(16 * MIB), ..Default::default() }).await;
    // The OOM kill writes a line to the guest's console, which the error must include.
    assert_eq!(
        run.exec(shell("head -c 64M /dev/zero | tail -c 64M")).await.result.ending(),
        Ending::OutOfMemory
    );
    let before = run.start(argv(&["sleep", "3000"])).await;
    kill_process(daemon.agent_or_vmm_pid(&run), Signal::STOP).unwrap();
    let after = run.start(argv(&["true"])).await;
    for call in [before, after] {
        let message = wait_until_lost(&run, &call).await;
        assert!(message.contains("stopped answering") && message.contains("Killed process"), "{message}");
    }
    daemon.assert_no_leftovers();
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Garbage,
    HugeFrame,
    Flood,
    Stall,
}

/// Completes Firecracker's vsock handshake, waits for a request, and then answers it with the given fault.
async fn misbehave(mut daemon: UnixStream, fault: Fault) -> std::io::Result<()> {
    while daemon.read_u8().await? != b'\n' {}
    daemon.write_all(b"OK 1\n").await?;
    daemon.read_u8().await?;
    let chunk = OutputChunk { data: vec![b'x'; 512 << 10].into(), ..Default::default() };
    let bytes = match fault {
        Fault::Garbage => [&[0, 0, 0, 9][..], &[0xff; 9]].concat(),
        Fault::HugeFrame => vec![0xff; 64 << 10],
        Fault::Flood => frame::encode(&Reply { kind: Some(reply::Kind::Output(chunk)) }),
        Fault::Stall => vec![0, 0],
    };
    loop {
        daemon.write_all(&bytes).await?;
        if matches!(fault, Fault::Garbage | Fault::Stall) {
            return tokio::io::copy(&mut daemon, &mut tokio::io::sink()).await.map(drop);
        }
    }
}

/// A mock agent replaces the vsock socket through which the daemon reaches each Run's agent.
#[tokio::test]
async fn an_agent_that_sends_garbage_floods_or_stalls_harms_only_its_run() {
    let daemon = daemon("");
    let neighbour = daemon.run().await;
    let mut runs = Vec::new();
    for fault in [Fault::Garbage, Fault::HugeFrame, Fault::Flood, Fault::Stall] {
        let run = daemon.run().await;
        let socket = vmm_proc_path(&daemon, &run, "root/vsock.sock");
        let listener = fs::remove_file(&socket).and_then(|()| UnixListener::bind(&socket)).unwrap();
        let mock = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                connections.spawn(misbehave(connection, fault));
            }
        });
        runs.push((run, mock));
    }
    let before = daemon.peak_memory_bytes();

    let use_until_lost = async |(run, mock): &(TestRun, JoinHandle<()>)| {
        let call = async {
            wait_until_lost(run, &run.start(argv(&["true"])).await).await;
            // The Run's real VMM is gone at this point, so the mock stops too.
            mock.abort();
        };
        assert!(tokio::join!(call, run.read("/etc/passwd")).1.is_err());
    };
    let poll_neighbour = async {
        loop {
            assert_eq!(neighbour.sh("echo here").await, "here");
        }
    };
    tokio::select! {
        _ = join_all(runs.iter().map(use_until_lost)) => {}
        () = poll_neighbour => {}
    }
    assert!(daemon.peak_memory_bytes() - before < 32 * MIB);
    neighbour.destroy().await.unwrap();
    daemon.assert_no_leftovers();
}
