//! Tests of the confinement of the VMM, which protects the host if a guest takes the VMM over.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;

use sandboxd_tests::*;
use tonic::Code;

use crate::{daemon, vmm_proc_path};

#[tokio::test]
async fn the_vmm_has_no_privilege_no_device_but_its_tap_and_only_its_runs_files() {
    let daemon = daemon("");
    let run = daemon.run().await;
    let read = |name| fs::read_to_string(vmm_proc_path(&daemon, &run, name)).unwrap();
    let status = read("status");
    for line in [
        "\nCapEff:\t0000000000000000\n",
        "\nCapPrm:\t0000000000000000\n",
        "\nNoNewPrivs:\t1\n",
        "\nGroups:\t \n",
    ] {
        assert!(status.contains(line), "{line:?} {status}");
    }
    let caveats = run.get().await.unwrap().enforcement.unwrap().caveats;
    let filters =
        |status: &str| status.lines().find(|line| line.starts_with("Seccomp_filters")).unwrap().to_owned();
    let has_only_ours = filters(&status) == filters(&fs::read_to_string("/proc/self/status").unwrap());
    assert_eq!(caveats.iter().any(|caveat| caveat.contains("seccomp")), has_only_ours);
    let limits = read("limits");
    assert!(
        limits.lines().any(|line| line.starts_with("Max file size") && line.contains(" 1073741824 ")),
        "{limits}"
    );
    for kind in ["net", "pid", "ipc", "mnt"] {
        let own = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
        assert_ne!(fs::read_link(vmm_proc_path(&daemon, &run, &format!("ns/{kind}"))).unwrap(), own);
    }
    let devices = read("net/dev");
    let devices: Vec<_> = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())).collect();
    assert_eq!(devices, ["lo", "tap0"]);
    assert_eq!(read("environ"), "");

    let root = vmm_proc_path(&daemon, &run, "root");
    let mut names: Vec<_> =
        fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| !name.starts_with("firecracker"));
    names.sort();
    assert_eq!(names.join(" "), "api.sock copies dev disk image memory run state vsock.sock");
    // The shared files are read-only even for the host's root user, as which this test runs.
    for shared in ["copies", "image", "memory", "state"] {
        let opened = fs::File::options().append(true).open(root.join(shared));
        assert_eq!(opened.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem, "{shared}");
    }
    let own_files = rustix::fs::statvfs(&root).unwrap();
    assert_eq!(own_files.f_blocks * own_files.f_frsize, 64 << 20);
}

#[tokio::test]
async fn the_host_caps_the_vmm_at_the_documented_overhead() {
    let daemon = daemon("");
    let run = daemon.run_with(Caps { cpus: Some(0.5), ..Default::default() }).await;
    let read = |files: [&str; 2]| {
        let paths =
            daemon.cgroups().into_iter().flat_map(|root| files.map(|file| root.join(&run.id).join(file)));
        let text = paths.filter_map(|path| fs::read_to_string(path).ok()).next().unwrap();
        text.split_whitespace().next().unwrap().parse::<i64>().unwrap()
    };
    assert_eq!(read(["memory.max", "memory.limit_in_bytes"]) / MIB, 1047);
    assert_eq!(read(["cpu.max", "cpu.cfs_quota_us"]), 75_000);
    assert_eq!(read(["pids.max"; 2]), 17);
    assert_eq!(
        run.sh("cd /sys/fs/cgroup/workload; cat cpu.max memory.max pids.max").await,
        "50000 100000\n536870912\n256"
    );
}

#[tokio::test]
async fn a_guests_whole_ram_counts_against_the_hosts_capacity() {
    let host_mib = (rustix::system::sysinfo().totalram >> 20) as f64;
    let daemon = daemon(&format!("capacity.memory_overcommit = {}", (1500.0 / host_mib).max(0.01)));
    let mut admitted = 0.0;
    while daemon.client().create(Default::default()).await.is_ok() {
        admitted += 1.0;
    }
    assert_eq!(admitted, (1500f64.max(host_mib / 100.0) / 912.0).floor());
}

#[tokio::test]
async fn a_symlink_in_the_place_of_the_vmms_socket_leads_the_daemon_nowhere() {
    let daemon = daemon("");
    let run = daemon.run().await;
    let canary = UnixListener::bind(daemon.path("canary.sock")).unwrap();
    canary.set_nonblocking(true).unwrap();
    let socket = vmm_proc_path(&daemon, &run, "root/vsock.sock");
    fs::remove_file(&socket).and_then(|()| symlink(daemon.path("canary.sock"), &socket)).unwrap();
    assert_refused(run.read("/etc/passwd").await, Code::Unavailable, "RUN_UNRESPONSIVE");
    assert_eq!(canary.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}
