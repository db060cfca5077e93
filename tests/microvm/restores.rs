//! Tests that Runs restored from one template are independent: each has its own time, name, disk and entropy.

use std::collections::HashSet;
use std::time::SystemTime;

use futures_util::future::join_all;
use sandboxd_tests::*;

use crate::{daemon, vmm_proc_path};

fn host_seconds() -> f64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64()
}

#[tokio::test]
async fn twenty_restores_in_a_row_each_have_the_hosts_time_their_own_name_a_clean_disk_and_egress() {
    let internet = internet::Internet::start();
    let daemon = daemon(&internet.config(""));
    for _ in 0..20 {
        let run = daemon.client().create(internet::request_allowing(&["open.test:22"])).await.unwrap();
        let before = host_seconds();
        let guest_seconds: f64 = run.exec(argv(&["date", "+%s.%N"])).await.success().parse().unwrap();
        assert!(
            (before - 1.0..host_seconds() + 1.0).contains(&guest_seconds),
            "{guest_seconds} after {before}"
        );
        let names = run
            .sh("ls -A /workspace /tmp | grep mark; touch mark /tmp/mark; hostname; cat /etc/hostname")
            .await;
        assert_eq!(names, format!("{0}\n{0}", run.id));
        assert_eq!(
            run.exec(argv(&["bash", "-c", "cat </dev/tcp/open.test/22"])).await.success(),
            "greetings"
        );
        run.destroy().await.unwrap();
    }
}

#[tokio::test]
async fn the_first_random_bytes_differ_across_eight_clones() {
    // Disabling VMGenID stops Firecracker from making the kernel reseed, so only the daemon's seed differs.
    let daemon =
        daemon("microvm.kernel_args = 'initcall_blacklist=vmgenid_plaform_driver_init random.trust_cpu=off'");
    let mut seen = HashSet::new();
    for _ in 0..8 {
        let run = daemon.run().await;
        let bytes = run.exec(argv(&["head", "-c", "32", "/dev/urandom"])).await.stdout;
        assert!(bytes.len() == 32 && seen.insert(bytes));
        assert!(seen.insert(run.read("/proc/sys/kernel/random/boot_id").await.unwrap()));
        run.destroy().await.unwrap();
    }
}

#[tokio::test]
async fn four_at_once_work_apart_and_share_their_templates_pages() {
    let daemon = daemon("");
    let runs = join_all([(); 4].map(|()| daemon.run())).await;
    join_all(runs.iter().map(|run| run.sh("hostname >>/tmp/names"))).await;
    for run in &runs {
        assert_eq!(run.sh("cat /tmp/names").await, run.id);
        let maps = std::fs::read_to_string(vmm_proc_path(&daemon, run, "smaps")).unwrap();
        let guest_memory = maps.split_once(" /memory\n").unwrap().1;
        let kib = |field| -> u64 {
            guest_memory.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        assert!(kib("Shared_Clean:") > 1024 && kib("Anonymous:") < 48 << 10, "{guest_memory}");
    }
}

/// Firecracker uses a different layout for RAM above 3 GiB, and for the state of several CPUs.
#[tokio::test]
async fn a_large_guest_is_restored_with_all_its_memory_and_cpus() {
    let daemon = daemon("");
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count().min(2);
    let run = daemon
        .run_with(Caps { cpus: Some(cpus.into()), memory_bytes: Some(3200 * MIB), ..Default::default() })
        .await;
    let script = "for cpu in $(seq 0 $(($(nproc) - 1))); do taskset -c $cpu python3 -c 'print(len(b\"x\" * 9999999))'; done";
    assert_eq!(run.sh(script).await, vec!["9999999"; cpus as usize].join("\n"));
    run.sh("test $(awk '/^MemAvailable/ { print $2 }' /proc/meminfo) -gt $((3200 * 1024))").await;
}
