//! Tests of a Run's root filesystem, and of what programs find in /sys, /proc, /dev and /etc: the Run's caps,
//! its devices, its names and its trust stores.

use std::path::Path;

use sandboxd_tests::images::*;
use sandboxd_tests::internet::*;
use sandboxd_tests::*;

async fn run_with_tools_and_caps(daemon: &Daemon) -> TestRun {
    let caps =
        Caps { cpus: Some(1.0), memory_bytes: Some(1024 * MIB), pids: Some(200), ..Default::default() };
    let request = CreateRunRequest { image: tools_image(), caps: Some(caps), ..Default::default() };
    daemon.client().create(request).await.unwrap()
}

#[tokio::test]
async fn java_and_node_see_the_caps() {
    let daemon = Daemon::start();
    let run = run_with_tools_and_caps(&daemon).await;
    let java = run.sh("java -XX:+PrintFlagsFinal -XshowSettings:system -version 2>&1").await;
    let lines = Vec::from_iter(java.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    for expected in ["size_t MaxHeapSize = 268435456 ", "Memory Limit: 1.00G", "CPU Quota: 100000us"] {
        assert!(lines.iter().any(|line| line.starts_with(expected)), "{expected}\n{java}");
    }
    assert_eq!(run.sh("node -p 'process.constrainedMemory()'").await, (1024 * MIB).to_string());
}

#[tokio::test]
async fn the_caps_are_in_the_calls_own_cgroup_and_at_the_top() {
    let daemon = Daemon::start();
    let run = daemon
        .run_with(Caps {
            cpus: Some(0.5),
            memory_bytes: Some(256 * MIB),
            pids: Some(99),
            ..Default::default()
        })
        .await;
    // Go and .NET join the path in /proc/self/cgroup to the matching mount in the mount table.
    let program = "
groups = dict(line.strip().split(':')[1:] for line in open('/proc/self/cgroup'))
mounts = [line.split() for line in open('/proc/self/mountinfo') if ' - cgroup' in line]
def read(controller, v1, v2):
    key = next((key for key in groups if controller in key.split(',')), '')
    matches = lambda mount: controller in mount[-1].split(',') if key else mount[-3] == 'cgroup2'
    [(root, point)] = [mount[3:5] for mount in mounts if matches(mount)]
    assert root == '/'
    top = '/sys/fs/cgroup/' + (controller if key else '')
    folders = [top] if controller == 'pids' else [top, point + groups[key]]
    print(*(open(f'{folder}/{v1 if key else v2}').read().split()[0] for folder in folders))
read('cpu', 'cpu.cfs_quota_us', 'cpu.max')
read('memory', 'memory.limit_in_bytes', 'memory.max')
read('pids', 'pids.max', 'pids.max')";
    assert_eq!(run.python(program).await, "50000 50000\n268435456 268435456\n99");
}

#[tokio::test]
async fn psutil_and_ss_describe_the_run() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    let program = "import os, psutil, socket, subprocess
print(psutil.sensors_battery(), psutil.sensors_temperatures(), psutil.Process(1).name())
assert psutil.cpu_count(logical=False) and psutil.disk_io_counters()
assert list(psutil.disk_io_counters(perdisk=True)) == os.listdir('/sys/block')
names = sorted(os.listdir('/sys/class/net'))
assert names == sorted(psutil.net_if_stats()), names
assert all(int(open(f'/sys/class/net/{name}/mtu').read()) for name in names)
server = socket.create_server(('127.0.0.1', 4321))
listed = subprocess.check_output(['ss', '-Hltnp', 'sport = 4321'], stderr=subprocess.STDOUT, text=True)
print(listed.split()[:4:3], f'pid={os.getpid()},' in listed)";
    assert_eq!(
        run.exec(argv(&["/usr/bin/python3", "-c", program])).await.success(),
        "None {} guest-agent\n['LISTEN', '127.0.0.1:4321'] True"
    );
}

#[tokio::test]
async fn sys_has_the_disk_the_cpus_and_the_memory_settings() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { disk_bytes: Some(64 * MIB), ..Default::default() }).await;
    let script = "set -e; ls /sys/devices/system/cpu/cpu0/topology /sys/kernel/mm >/dev/null
        cat /sys/dev/block/*/size /sys/block/*/size /sys/class/block/*/size | uniq";
    assert_eq!(run.sh(script).await, (64 * MIB / 512).to_string());
}

#[tokio::test]
async fn files_can_be_renamed_and_linked_between_the_writable_folders() {
    let daemon = Daemon::start();
    let program = "import itertools, os
folders = ['/tmp', '/var/tmp', '/workspace', os.environ['HOME']]
for one, other in itertools.permutations(folders, 2):
    open(f'{one}/a', 'w').close()
    os.link(f'{one}/a', f'{other}/b')
    os.rename(f'{one}/a', f'{other}/c')
    assert os.path.samefile(f'{other}/b', f'{other}/c')
    os.remove(f'{other}/b')
print(len({os.stat(path).st_dev for path in ['/', '/etc/passwd', '/etc/hosts', '/tmp/c', *folders]}))";
    assert_eq!(daemon.run().await.python(program).await, "1");
}

#[tokio::test]
async fn the_root_has_the_images_mode_and_the_writable_folders_work_on_any_image() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let folders = "symlink('tmp', 'bin'), file('var/tmp/kept'), folder('workspace', mode=0o550)";
    // A root that only its owner could enter gets the usual mode.
    for (mode, expected) in [("0o1771", "1771"), ("0o700", "755")] {
        let files = format!("layer(folder('.', mode={mode}, uid=7, gid=8), {folders})");
        workspace.import(&daemon, "own", &format!("layout(image(shell(), {files}))"));
        let run = daemon.client().create(request_for_image("own")).await.unwrap();
        let script = "busybox stat -c '%a %u %F' / /tmp /var/tmp /workspace; ls /var/tmp";
        let others = "1777 0 directory\n1777 0 directory\n750 1000 directory\nkept";
        assert_eq!(run.sh(script).await, format!("{expected} 7 directory\n{others}"));
    }
}

#[tokio::test]
async fn sync_writes_out_the_runs_own_files_and_its_writable_mounts() {
    let (daemon, folder) = (Daemon::start(), scratch_dir());
    let mut request = CreateRunRequest::default();
    if !on_microvm() {
        std::os::unix::fs::chown(&folder, Some(1234), Some(1234)).unwrap();
        let source = folder.path().display().to_string();
        request.mounts =
            vec![Mount { source, target: "/workspace".into(), writable: true, ..Default::default() }];
    }
    // FS_IOC_FIEMAP marks an extent as delayed until its data has been written out.
    let program = "import concurrent.futures, fcntl, os, struct
files = [os.open(f'{folder}/file', os.O_CREAT | os.O_RDWR) for folder in ['/tmp', '/workspace']]
for file in files:
    os.write(file, b'x' * 65536)
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: os.sync(), range(8)))
for file in files:
    answer = fcntl.ioctl(file, 0xc020660b, struct.pack('QQIIII', 0, 65536, 0, 0, 1, 0) + bytes(56))
    count, flags = struct.unpack_from('I', answer, 20)[0], struct.unpack_from('I', answer, 72)[0]
    assert count == 1 and not flags & 4, (file, count, flags)";
    daemon.client().create(request).await.unwrap().python(program).await;
}

#[tokio::test]
async fn root_can_write_in_dev_and_terminals_belong_to_the_group_tty() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh_as("root", "set -e; ln -s /tmp/log /dev/log; mkdir /dev/net; chmod 666 /dev/null").await;
    let program = "import os; found = os.fstat(os.openpty()[1]); print(found.st_gid, oct(found.st_mode))";
    assert_eq!(run.python(program).await, "5 0o20620");
    assert_eq!(run.sh("touch /dev/mqueue/queue; stat -f -c %T /dev/mqueue/queue").await, "mqueue");
}

#[tokio::test]
async fn a_name_in_the_hosts_file_resolves_without_a_denial() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh_as("root", "echo '127.0.0.7 database' >>/etc/hosts").await;
    let outcome = run.exec(shell("echo $(getent hosts $(hostname) database; hostname -f)")).await;
    assert_eq!(outcome.success(), format!("127.0.0.1 {0} 127.0.0.7 database {0}", run.id));
    assert_eq!(outcome.result.denials, []);
}

/// Returns a jail with the image `host`, whichever backend is under test.
async fn run_on_host_image(daemon: &Daemon) -> TestRun {
    let request = CreateRunRequest { backend: Backend::Jail.into(), ..request_for_image("host") };
    daemon.client().create(request).await.unwrap()
}

#[tokio::test]
async fn each_run_of_the_image_host_has_its_own_machine_id() {
    let daemon = Daemon::start();
    let mut ids = vec![std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().to_owned()];
    for _ in 0..2 {
        let run = run_on_host_image(&daemon).await;
        let id = run.sh("dbus-uuidgen --get").await;
        assert!(id.len() == 32 && !ids.contains(&id), "{id} {ids:?}");
        assert_eq!(run.sh("cat /etc/machine-id /etc/host.conf").await, format!("{id}\nmulti on"));
        ids.push(id);
    }
}

#[tokio::test]
async fn the_hosts_matplotlib_maven_and_r_find_their_settings() {
    let daemon = Daemon::start();
    let run = run_on_host_image(&daemon).await;
    for (installed, script) in [
        ("/usr/lib/python3/dist-packages/matplotlib", "/usr/bin/python3 -c 'import matplotlib'"),
        ("/usr/bin/mvn", "mvn -v"),
        ("/usr/bin/Rscript", "test \"$(Rscript -e 'cat(6 * 7)' 2>&1)\" = 42"),
    ] {
        if Path::new(installed).exists() {
            run.sh(script).await;
        }
    }
}

const BUNDLE: &str = "/etc/sandboxd/ca-bundle.pem";

/// Starts a Run with a secret, from an image in which each of `stores` has a certificate that is just its
/// path.
async fn run_with_stores(daemon: &Daemon, stores: &[&str], more_files: &str, env: &str) -> TestRun {
    let pem = r"f'-----BEGIN CERTIFICATE-----\n/{path}\n-----END CERTIFICATE-----\n'.encode()";
    let files = format!("layer(*(file(path, {pem}, mode=0o444) for path in {stores:?}), {more_files})");
    ImageWorkspace::create().import(daemon, "own", &format!("layout(image(shell(), {files}, Env={env}))"));
    let secret = Secret {
        name: "TOKEN".into(),
        value: Some(TOKEN.into()),
        hosts: vec!["api.test".into()],
        ..Default::default()
    };
    let request = CreateRunRequest { secrets: vec![secret], ..request_for_image("own") };
    daemon.client().create(request).await.unwrap()
}

async fn read(run: &TestRun, path: &str) -> String {
    run.sh(&format!("cat {path}")).await
}

#[tokio::test]
async fn a_secret_keeps_every_trust_store_of_the_image_and_adds_the_broker_to_each() {
    let daemon = Daemon::start();
    let stores = [
        "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        "var/lib/ca-certificates/ca-bundle.pem",
        "etc/ca-certificates/extracted/tls-ca-bundle.pem",
        "nix/store/abc/ca-bundle.crt",
        "company/node.pem",
        "opt/conda/ssl/cacert.pem",
        "app/venv/lib/python3.14/site-packages/certifi/cacert.pem",
    ];
    let env = "['PATH=/app/venv/bin:/bin', 'SSL_CERT_FILE=/nix/store/abc/ca-bundle.crt', \
               'NODE_EXTRA_CA_CERTS=/company/node.pem']";
    let run = run_with_stores(&daemon, &stores, "folder('etc/pki/ca-trust/source/anchors')", env).await;
    let broker = read(&run, "/etc/sandboxd/broker-ca.pem").await;
    let bundle = read(&run, BUNDLE).await;
    assert_eq!(run.sh("echo $SSL_CERT_FILE $NODE_EXTRA_CA_CERTS").await, format!("{BUNDLE} {BUNDLE}"));
    assert!(bundle.ends_with(&broker) && bundle.matches("BEGIN").count() == stores.len() + 1, "{bundle}");
    for store in stores {
        assert!(
            bundle.contains(store) && read(&run, &format!("/{store}")).await.ends_with(&broker),
            "{store}"
        );
    }
    for anchors in ["/etc/pki/ca-trust/source/anchors", "/usr/local/share/ca-certificates"] {
        assert_eq!(read(&run, &format!("{anchors}/*.crt")).await, broker);
    }
}

#[tokio::test]
async fn a_secret_keeps_a_hashed_folder_or_else_the_public_roots() {
    let daemon = Daemon::start();
    let run = run_with_stores(&daemon, &["etc/pki/tls/certs/01234567.0"], "", "[]").await;
    let bundle = read(&run, BUNDLE).await;
    assert!(bundle.contains("01234567.0") && bundle.matches("BEGIN").count() == 2, "{bundle}");

    let run = run_with_stores(&daemon, &[], "", "[]").await;
    let workspace = ImageWorkspace::create();
    std::fs::write(workspace.path("bundle"), read(&run, BUNDLE).await).unwrap();
    let roots = "import ssl; print(ssl.create_default_context(cafile='bundle').get_ca_certs())";
    assert!(workspace.run_python(roots).contains("ISRG Root X1"));
}

#[tokio::test]
async fn a_client_that_reads_only_the_hashed_folder_trusts_the_broker() {
    let internet = Internet::start();
    let daemon = internet.daemon("profiles.default.secrets = ['TOKEN']");
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    let program = "import socket, ssl
context = ssl.create_default_context(capath='/etc/ssl/certs')
context.wrap_socket(socket.create_connection(('api.test', 443)), server_hostname='api.test')";
    run.python(program).await;
}
