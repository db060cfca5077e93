//! Measures what layers save and cost: the disk space of images and forks, and the time of starts, pulls and
//! builds. `layer_data.py` makes the data.
//!
//! `SANDBOXD_BENCH_DIVISOR` divides the sizes, for a quick check that these benchmarks work.

use std::fs;
use std::time::Duration;

use sandboxd_tests::images::*;
use sandboxd_tests::*;

use crate::report::Target::AtMost;
use crate::report::{Times, show, show_target};

const START_ROUNDS: usize = 100;
const PULL_ROUNDS: usize = 3;
const BUILD_ROUNDS: usize = 5;
const PAUSE: Duration = Duration::from_millis(20);
const BUILDAH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/dockerfiles/buildah");
/// The nine steps that follow an ENV, which differs in each round so that nothing is cached.
const BUILD_STEPS: &str = r#"WORKDIR /app
COPY requirements.txt .
RUN cat requirements.txt >/installed && busybox mkdir -p /var/cache/app
ADD packages.tgz /var/cache/app/
RUN busybox cp -a /var/cache/app/packages /opt && busybox rm -r /var/cache/app
COPY src src
RUN busybox find src -type f | busybox xargs busybox md5sum >sums
RUN busybox chown -R 1000:1000 src/0 && echo done >ready
CMD ["cat", "ready"]
"#;

pub async fn shared_base() {
    let (count, base, own) = (20, size(500), size(10));
    let (_workspace, _registry, names) = publish(&format!("sharing_a_base({base}, {own}, {count})"));
    let daemon = crate::daemon("");
    let before = used_mebibytes(&daemon);
    names.iter().for_each(|name| drop(daemon.image(&["pull", name])));
    let (used, unique) = (used_mebibytes(&daemon) - before, (base + count * own) as f64 / MIB as f64);
    show("disk for 20 images that share a base", format!("{used:.1} MiB"));
    show("the content of their different files", format!("{unique:.1} MiB"));
    show_target("ratio", used / unique, AtMost(1.2));
}

pub async fn forks() {
    let daemon = crate::daemon("capacity = { disk_overcommit = 1000, memory_overcommit = 1000 }");
    for (name, bytes) in [("large", size(1024)), ("small", size(1))] {
        let run = daemon.run_with(Caps { disk_bytes: Some(2048 * MIB), ..Default::default() }).await;
        let write = |bytes, each| format!("head -c {bytes} /dev/urandom | split -a4 -b{each} - {each}-");
        run.sh(&format!("{}; {}", write(bytes / 8, "8K"), write(bytes / 8 * 7, "16M"))).await;
        run.snapshot(name).await.unwrap();
        run.destroy().await.unwrap();
    }
    let fork = |name: &str| CreateRunRequest { snapshot: name.into(), ..Default::default() };
    let [large, small] = time_starts(&daemon, ["large", "small"].map(fork), &["/bin/true"]).await;
    show("fork a snapshot of 1 GiB, to a first result", &large);
    show("a snapshot of 1 MiB", &small);
    show_target("ratio", large.median() / small.median(), AtMost(1.2));

    let runs = daemon.path("state/runs");
    eventually("the Runs' disks are removed", async || fs::read_dir(&runs).unwrap().next().is_none()).await;
    let before = used_mebibytes(&daemon);
    for _ in 0..32 {
        daemon.client().create(fork("large")).await.unwrap().exec(argv(&["/bin/true"])).await.success();
    }
    show_target("MiB of disk for 32 forks of 1 GiB", used_mebibytes(&daemon) - before, AtMost(64.0));
}

pub async fn depth() {
    let (_workspace, _registry, names) = publish("shallow_and_deep(50)");
    let daemon = crate::daemon("");
    names.iter().for_each(|name| drop(daemon.image(&["pull", name])));
    let requests = [0, 1].map(|index| request_for_image(&names[index]));
    let [shallow, deep] = time_starts(&daemon, requests, &["/bin/busybox", "true"]).await;
    show("create and a first result on 50 layers", &deep);
    show("the same files in one layer", &shallow);
    show_target("ratio", deep.median() / shallow.median(), AtMost(1.5));
}

pub async fn pull() {
    let (workspace, _registry, names) = publish(&format!("large({})", size(1024)));
    let (daemon, name, [mut ours, mut peers]) = (crate::daemon(""), &names[0], <[Times; 2]>::default());
    for round in 0..PULL_ROUNDS {
        rustix::fs::sync();
        ours.time(async { daemon.image(&["pull", name]) }).await;
        daemon.image(&["prune"]);
        // The files are kept until the end, because ext4 is slow to create files just after others were
        // deleted. Unlike `umoci unpack`, `umoci raw unpack` does not hash them all again.
        let script = format!(
            "skopeo copy --quiet --src-tls-verify=false docker://{name} oci:layout-{round}:image
             umoci raw unpack --image layout-{round}:image root-{round}"
        );
        rustix::fs::sync();
        peers.time(async { workspace.sh(&script) }).await;
    }
    show("pull and unpack 1 GiB", &ours);
    show("skopeo and umoci", &peers);
    show_target("ratio", ours.median() / peers.median(), AtMost(0.7));
}

pub async fn build() {
    if std::process::Command::new("buildah").arg("--version").output().is_err() {
        return println!("  Not run, because neither buildah nor micromamba to fetch it is on PATH.");
    }
    let (workspace, _registry, names) = publish(&format!("base_and_context({})", size(10)));
    // The steps run as root, for which the example policy asks for a scope.
    let daemon = crate::daemon("users.0.scopes = ['any-user']");
    let (base, context) = (&names[0], workspace.path("context"));
    let buildah =
        |arguments: &str| workspace.sh(&format!("'{BUILDAH}' --storage-driver=overlay {arguments}"));
    daemon.image(&["pull", base]);
    buildah(&format!("pull --tls-verify=false {base}"));

    let [mut ours, mut peers] = <[[Times; 2]; 2]>::default();
    for round in 0..BUILD_ROUNDS {
        fs::write(context.join("Dockerfile"), format!("FROM {base}\nENV ROUND={round}\n{BUILD_STEPS}"))
            .unwrap();
        rustix::fs::sync();
        for times in &mut ours {
            times.time(async { daemon.image(&["build", "-t", "built", context.to_str().unwrap()]) }).await;
        }
        rustix::fs::sync();
        for times in &mut peers {
            // With `--layers`, buildah caches each step, as sandboxd and Docker do.
            times.time(async { buildah("build --layers --pull=never -t built context") }).await;
        }
    }
    show("a build of ten steps", &ours[0]);
    show("buildah", &peers[0]);
    show_target("ratio", ours[0].median() / peers[0].median(), AtMost(1.0));
    show("the same build again", &ours[1]);
    show("buildah", &peers[1]);
    show_target("ratio to the first build", ours[1].median() / ours[0].median(), AtMost(0.1));
}

/// Converts a size in MiB to bytes, divided by `SANDBOXD_BENCH_DIVISOR`.
fn size(mebibytes: i64) -> i64 {
    mebibytes * MIB / std::env::var("SANDBOXD_BENCH_DIVISOR").map_or(1, |divisor| divisor.parse().unwrap())
}

/// Makes a call to a function of `layer_data.py`, and serves its images from the mock registry. Returns their
/// names too.
fn publish(call: &str) -> (ImageWorkspace, RegistryProcess, Vec<String>) {
    let workspace = ImageWorkspace::create();
    fs::write(workspace.path("layer_data.py"), include_str!("layer_data.py")).unwrap();
    let (registry, _) = workspace.mock_registry(&format!("*__import__('layer_data').{call}"));
    let digests: Vec<String> = serde_json::from_slice(&fs::read(workspace.path("digests")).unwrap()).unwrap();
    let names = digests.iter().map(|digest| format!("{REGISTRY}/bench@{digest}")).collect();
    (workspace, registry, names)
}

/// Times each of two kinds of Run in turn, from its creation to the result of `command`.
async fn time_starts(daemon: &Daemon, requests: [CreateRunRequest; 2], command: &[&str]) -> [Times; 2] {
    let (client, mut times) = (daemon.client(), <[Times; 2]>::default());
    rustix::fs::sync();
    for _ in 0..START_ROUNDS {
        for (request, times) in requests.iter().zip(&mut times) {
            tokio::time::sleep(PAUSE).await;
            let start = async {
                let run = client.create(request.clone()).await.unwrap();
                run.exec(argv(command)).await.success();
                run
            };
            times.time(start).await.destroy().await.unwrap();
        }
    }
    times
}

/// Returns the space that the daemon's state directory takes, once everything has been written back.
fn used_mebibytes(daemon: &Daemon) -> f64 {
    rustix::fs::sync();
    let mut du = std::process::Command::new("du");
    let output =
        assert_success(du.args(["-sx", "--block-size=1"]).arg(daemon.path("state")).output().unwrap());
    output.split_whitespace().next().unwrap().parse::<f64>().unwrap() / MIB as f64
}
