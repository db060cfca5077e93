//! Tests of what a committed image holds. They read the image through its export, because a new Run would add
//! sandboxd's own files again.

use std::collections::BTreeMap;

use sandboxd_tests::images::*;
use sandboxd_tests::internet::TOKEN;
use sandboxd_tests::*;

/// A Python program that describes each file of the exported image `image.tar`, on a line that starts with
/// its path and a tab.
const DESCRIBE: &str = r"
layout = tarfile.open('image.tar')
read = lambda part: layout.extractfile('blobs/' + part['digest'].replace(':', '/'))
[top] = json.load(read(json.load(layout.extractfile('index.json'))['manifests'][0]))['layers']
files = tarfile.open(fileobj=io.BytesIO(read(top).read()))
for entry in files:
    text = files.extractfile(entry).read() if entry.isfile() and entry.size < 4096 else b''
    names = sorted(name.removeprefix('SCHILY.xattr.') for name in entry.pax_headers if 'xattr' in name)
    fields = [f'{entry.mode:o}', entry.uid, entry.linkname, *names, text and repr(text)[2:-1]]
    print('/' + entry.name.removeprefix('.'), ' '.join(str(field) for field in fields if field or field == 0), sep='\t')";

/// An image with something of its own at most of the paths that sandboxd changes in a Run.
const FILES: &str = r"layer(
    file('etc/hosts', b'own hosts', mode=0o640), symlink('etc/resolv.conf', '../run/resolv.conf'),
    file('etc/passwd', b'root:x:0:0::/:/bin/sh', mode=0o644), symlink('tmp', 'bin'),
    folder('var/tmp'), folder('workspace', uid=5),
    file('etc/ssl/certs/ca-certificates.crt', b'-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n'),
    file('bin/ping', pax_headers={'SCHILY.xattr.security.capability': '\1\0\0\2\0\x20' + '\0' * 14}))";

struct Fixture {
    daemon: Daemon,
    workspace: ImageWorkspace,
    /// The description of each file of the image `own`.
    original: BTreeMap<String, String>,
}

impl Fixture {
    fn new(config: &str) -> Self {
        let (daemon, workspace) = (Daemon::with_config(config), ImageWorkspace::create());
        workspace.import(&daemon, "own", &format!("layout(image(shell(), {FILES}, Env=['KEPT=yes']))"));
        let mut fixture = Self { daemon, workspace, original: BTreeMap::new() };
        fixture.original = fixture.describe("own");
        fixture
    }

    /// Starts a Run that has a secret and mounts, for which sandboxd changes as much as it ever does.
    async fn run(&self) -> TestRun {
        let (name, hosts) = ("TOKEN".into(), vec!["api.test".into()]);
        let secret = Secret { name, value: Some(TOKEN.into()), hosts, ..Default::default() };
        self.workspace.sh("mkdir -p source && echo mounted >source/file");
        let mount = |source, target: &str| Mount {
            source: self.workspace.path(source).display().to_string(),
            target: target.into(),
            ..Default::default()
        };
        let mounts = vec![mount("source", "/mnt/deep/folder"), mount("source/file", "/etc/mounted")];
        let request = CreateRunRequest { secrets: vec![secret], mounts, ..request_for_image("own") };
        self.daemon.client().create(request).await.unwrap()
    }

    fn describe(&self, image: &str) -> BTreeMap<String, String> {
        let path = self.workspace.path("image.tar");
        let _ = std::fs::remove_file(&path);
        self.daemon.image(&["export", image, path.to_str().unwrap()]);
        let lines = self.workspace.run_python(DESCRIBE);
        lines.lines().map(|line| line.split_once('\t').unwrap()).map(|(a, b)| (a.into(), b.into())).collect()
    }

    #[track_caller]
    fn assert_refused(&self, run: &TestRun, cause: &str) {
        let error = self.daemon.image_error(&["commit", &run.id, "new"]);
        assert!(error.contains(cause), "{error}");
    }

    /// Commits `run` as `new`, and returns a line for each file in which that differs from `own`.
    fn changes(&self, run: &TestRun) -> Vec<String> {
        self.daemon.image(&["commit", &run.id, "new"]);
        let files = self.describe("new");
        let removed = self.original.keys().filter(|path| !files.contains_key(*path));
        let changed = files.iter().filter(|(path, text)| self.original.get(*path) != Some(text));
        let changed = changed.map(|(path, text)| format!("{path} {text}"));
        changed.chain(removed.map(|path| format!("{path} removed"))).collect()
    }
}

/// Runs a script as root, with all of BusyBox's programs.
async fn as_root(run: &TestRun, script: &str) {
    let programs =
        "for name in chmod chown cp ln mkdir mkfifo mv rm sed; do alias $name=\"busybox $name\"; done";
    run.sh_as("root", &format!("set -e; {programs}\n{script}")).await;
}

#[tokio::test]
async fn nothing_that_sandboxd_put_in_a_run_is_committed() {
    let fixture = Fixture::new("");
    let run = fixture.run().await;
    as_root(&run, "sed -i s/localhost/other/ /etc/hosts; echo x >/dev/shm/file").await;
    let layers = fixture.daemon.count_library_entries("layers");
    assert_eq!(fixture.changes(&run), [""; 0]);
    if !on_microvm() {
        assert_eq!(fixture.daemon.count_library_entries("layers"), layers);
    }
    // The Run itself keeps all of it.
    run.sh("grep other /etc/hosts && grep sandbox /etc/passwd && cat $SSL_CERT_FILE /etc/mounted").await;
}

#[tokio::test]
async fn the_work_of_a_runs_programs_is_committed_also_from_a_paused_run() {
    let fixture = Fixture::new("");
    let request = CreateRunRequest {
        defaults: Some(CallDefaults { user: "1000660000".into(), ..Default::default() }),
        ..request_for_image("own")
    };
    let run = fixture.daemon.client().create(request).await.unwrap();
    run.sh("echo mine >/tmp/file").await;
    let script =
        "mkdir -m 700 /private; echo text >/private/a; chmod 4700 /private/a; ln /private/a /private/b
        mkfifo /fifo; rm /bin/wc; mv /etc/ssl /ssl; chown 9 /workspace";
    as_root(&run, script).await;
    run.set_paused(true).await.unwrap();
    let bundle = &fixture.original["/etc/ssl/certs/ca-certificates.crt"];
    let expected = [
        "/fifo 644 0",
        "/private 700 0",
        r"/private/a 4700 0 text\n",
        "/private/b 4700 0 private/a",
        "/ssl 755 0",
        "/ssl/certs 755 0",
        &format!("/ssl/certs/ca-certificates.crt {bundle}"),
        "/tmp 1777 0",
        r"/tmp/file 644 1000660000 mine\n",
        "/workspace 755 9",
        "/bin/wc removed",
        "/etc/ssl removed",
        "/etc/ssl/certs removed",
        "/etc/ssl/certs/ca-certificates.crt removed",
    ];
    assert_eq!(fixture.changes(&run), expected);
    assert!(run.get().await.unwrap().state() == RunState::Paused);

    let next = fixture.daemon.client().create(request_for_image("new")).await.unwrap();
    assert_eq!(next.sh("echo $KEPT; busybox stat -c %u /tmp/file").await, "yes\n1000660000");
}

#[tokio::test]
async fn the_default_user_stays_only_if_files_belong_to_it() {
    let fixture = Fixture::new("");
    let run = fixture.run().await;
    // This replaces the file and keeps a backup, as `useradd` does.
    let add_user = "cd /etc; cp passwd passwd-; cp passwd new; echo app:x:1001:0::/: >>new; mv new passwd";
    as_root(&run, add_user).await;
    let expected = [
        r"/etc/passwd 644 0 root:x:0:0::/:/bin/sh\napp:x:1001:0::/:\n",
        r"/etc/passwd- 644 0 root:x:0:0::/:/bin/sh\n",
    ];
    assert_eq!(fixture.changes(&run), expected);

    run.sh("echo >file").await;
    let changes = fixture.changes(&run);
    for line in
        [r"/etc/group 644 0 sandbox:x:1000:\n", "/home/sandbox 755 1000", r"/workspace/file 644 1000 \n"]
    {
        assert!(changes.iter().any(|change| change == line), "{line} {changes:?}");
    }
    assert!(changes.iter().any(|change| change.contains("sandbox:x:1000:1000:")), "{changes:?}");
}

#[tokio::test]
async fn the_brokers_certificate_is_removed_from_rebuilt_stores_and_from_a_snapshots_layers() {
    let fixture = Fixture::new("");
    let run = fixture.run().await;
    // This does what `update-ca-certificates` and the installation of a package with its own bundle do.
    let script =
        "cd /etc/ssl/certs; cp ca-certificates.crt /cacert.pem; anchor=/usr/local/share/ca-certificates/*.crt
        ln -s $anchor sandboxd-broker.pem; ln -sf sandboxd-broker.pem f99750dd.0
        { cat $anchor; echo rebuilt; } >new; mv new ca-certificates.crt
        grep -v ^- $anchor | busybox base64 -d >/broker.der";
    as_root(&run, script).await;
    let copy = format!("/cacert.pem {}", fixture.original["/etc/ssl/certs/ca-certificates.crt"]);
    let expected = [&copy, r"/etc/ssl/certs/ca-certificates.crt 644 0 rebuilt\n"];
    assert_eq!(fixture.changes(&run), expected);
    let line = run.sh("busybox sed -n 3p /etc/sandboxd/broker-ca.pem").await;
    let layers = fixture.daemon.path("state/library/layers");
    assert_eq!(fixture.workspace.sh(&format!("! grep -rlF -e '{line}' {}", layers.display())), "");

    run.snapshot("saved").await.unwrap();
    let request = CreateRunRequest { snapshot: "saved".into(), ..Default::default() };
    let fork = fixture.daemon.client().create(request).await.unwrap();
    assert_eq!(fixture.changes(&fork), expected);

    as_root(&fork, "busybox tar -cf /backup.tar /etc/sandboxd").await;
    fixture.assert_refused(&fork, "/backup.tar has the credential broker's certificate");
}

#[tokio::test]
async fn a_run_of_the_image_host_or_over_a_limit_is_refused_and_keeps_working() {
    let fixture = Fixture::new("images.max_size = '16M'\nimages.max_entries = 200");
    let request = CreateRunRequest { backend: Backend::Jail.into(), ..request_for_image("host") };
    fixture.assert_refused(&fixture.daemon.client().create(request).await.unwrap(), "its image is `host`");

    let run = fixture.daemon.client().create(request_for_image("own")).await.unwrap();
    run.sh("busybox yes | head -c 17000000 >large").await;
    fixture.assert_refused(&run, "images.max_size");
    run.sh("busybox rm large; busybox touch $(busybox seq 200)").await;
    fixture.assert_refused(&run, "images.max_entries");
    run.sh("true").await;
}

#[tokio::test]
async fn a_run_cannot_make_a_commit_read_far_more_than_it_wrote() {
    let fixture = Fixture::new("images.max_size = '24M'");
    let run = fixture.run().await;
    as_root(&run, "busybox truncate -s 13000000 /sparse-1 /sparse-2").await;
    fixture.assert_refused(&run, "images.max_size");
    // The file has the mark of the default user under each of its names.
    let script = "rm /sparse-?; busybox truncate -s 16000000 /etc/passwd
        for number in $(busybox seq 17); do ln /etc/passwd /name-$number; done";
    as_root(&run, script).await;
    fixture.assert_refused(&run, "too many copies");
}

#[tokio::test]
async fn the_layers_that_a_copy_inherited_count_against_the_size_of_its_image() {
    // A microVM's image has only the files that its Run can see.
    if on_microvm() {
        return;
    }
    let fixture = Fixture::new("images.max_size = '16M'");
    let run = fixture.daemon.client().create(request_for_image("own")).await.unwrap();
    run.sh("busybox yes | head -c 17000000 >large").await;
    run.snapshot("saved").await.unwrap();
    let request = CreateRunRequest { snapshot: "saved".into(), ..Default::default() };
    let copy = fixture.daemon.client().create(request).await.unwrap();
    copy.sh("busybox rm large").await;
    fixture.assert_refused(&copy, "images.max_size");
}
