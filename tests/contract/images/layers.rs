//! Tests of how images share layers, and of the worker that unpacks them.

use std::fs;
use std::path::{Path, PathBuf};

use futures_util::future::try_join_all;
use sandboxd_tests::images::*;
use sandboxd_tests::*;
use tonic::Code;

use super::pull::pull;

fn name(repository: &str) -> String {
    format!("{REGISTRY}/{repository}")
}

/// Counts the downloads of configs and layers from the mock registry.
fn downloads(workspace: &ImageWorkspace) -> usize {
    workspace.requests().lines().filter(|line| line.starts_with("5002 GET")).count()
}

async fn sh(daemon: &Daemon, image: &str, script: &str) -> String {
    daemon.client().create(request_for_image(image)).await.unwrap().sh(script).await
}

#[tokio::test]
async fn a_layer_is_fetched_and_stored_once_but_only_for_repositories_that_have_it() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry(
        "first=image(shell(), (secret := layer(file('secret', b'1'))), pack=bytes),
         second=image(shell(), layer(file('own', b'2')), secret, pack=bytes),
         repacked=image(secret),
         thief=image(shell(), secret, pack=bytes), absent=[('thief', digest(secret))],
         liar=image(layer(file('decoy')), diff_ids=[digest(secret)])",
    );
    let daemon = Daemon::start();
    let counts = || (downloads(&workspace), daemon.count_library_entries("layers"));
    pull(&daemon, &name("first")).await.unwrap();
    assert_eq!(counts(), (3, 2));
    // This image has the shared layer at another position. Only its config and its own layer are new.
    assert_eq!(sh(&daemon, &name("second"), "cat /secret /own").await, "12");
    assert_eq!(counts(), (5, 3));
    // A blob with another digest must be downloaded, and then shares the stored file.
    pull(&daemon, &name("repacked")).await.unwrap();
    assert_eq!(counts(), (7, 3));

    assert_refused(pull(&daemon, &name("thief")).await, Code::NotFound, "IMAGE_NOT_FOUND");
    assert_refused(pull(&daemon, &name("liar")).await, Code::InvalidArgument, "BAD_IMAGE");
    assert_eq!(daemon.count_library_entries("trees"), 3);
}

#[tokio::test]
async fn concurrent_pulls_fetch_common_layers_once_in_whatever_order_they_have_them() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry(
        "up=image(*(layers := [layer(file(name)) for name in 'abcde']), pack=bytes),
         down=image(*reversed(layers), pack=bytes)",
    );
    let (daemon, names) = (Daemon::start(), ["up", "down"].map(name));
    try_join_all(names.iter().map(|name| pull(&daemon, name))).await.unwrap();
    assert_eq!((downloads(&workspace), daemon.count_library_entries("layers")), (2 + 5, 5));
}

#[tokio::test]
async fn a_layer_whose_effect_depends_on_its_parents_is_not_shared_with_other_parents() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let tops = "layer(file('lib/new')), layer(hard_link('twin', 'base')), layer(folder('flip'), file('flip/new')), \
                layer(folder('old'), file('old/.wh..wh..opq'))";
    let script = "ls /usr/lib /flip /old; cat /twin";
    for (image, base, expected) in [
        (
            "one",
            "file('base', b'1'), folder('usr/lib'), folder('lib'), file('flip'), file('old/a')",
            "/flip: new /old: /usr/lib: 1",
        ),
        (
            "two",
            "file('base', b'2'), folder('usr/lib'), symlink('lib', 'usr/lib'), file('flip/a'), file('old/b')",
            "/flip: a new /old: /usr/lib: new 2",
        ),
    ] {
        workspace.import(&daemon, image, &format!("layout(image(shell(), layer({base}), {tops}))"));
        assert_eq!(Vec::from_iter(sh(&daemon, image, script).await.split_whitespace()).join(" "), expected);
    }
}

#[tokio::test]
async fn the_root_folder_does_not_depend_on_which_image_brought_a_shared_layer() {
    let (plain, listed) = (("", "755 0"), ("layer(folder('.', mode=0o775, uid=7)),", "775 7"));
    for order in [[plain, listed], [listed, plain]] {
        let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
        for (root, expected) in order {
            let image = format!("tool-{}", &expected[..3]);
            workspace.import(&daemon, &image, &format!("layout(image(shell(), {root} layer(file('top'))))"));
            assert_eq!(sh(&daemon, &image, "test -e /top && stat -c '%a %u' /").await, expected);
        }
    }
}

#[tokio::test]
async fn a_layer_is_unpacked_on_parents_that_are_still_being_stored() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    // The large layers take a while to store, and each small one needs what the layer beneath it has done.
    let layers = "layer(file('a', b'1'), symlink('link', 'real'), file('real/old'), file('x', b'x' * 2**25)), \
                  layer(hard_link('b', 'a'), file('link/.wh.old'), file('y', b'y' * 2**24)), \
                  layer(hard_link('link/c', 'b'), file('.wh.a'), file('.wh.x')), \
                  layer(hard_link('d', 'real/c'), file('.wh.y'))";
    workspace.import(&daemon, "tool", &format!("layout(image(shell(), {layers}, pack=bytes))"));
    assert_eq!(
        sh(&daemon, "tool", "cat /b /real/c /d; ls /real /a /x /y 2>/dev/null; true").await,
        "111/real:\nc"
    );
}

#[tokio::test]
async fn an_image_may_have_256_layers_that_repeat_or_are_empty() {
    let workspace = ImageWorkspace::create();
    let layers = "shell(), *[layer(file('a', b'1')), layer(file('a', b'2'), file('b', b'2'))] * 2, \
                  layer(), *[bytes(1024)] * 249, layer(file('a', b'1'))";
    let _registry = workspace.mock_registry(&format!(
        "full=image({layers}, pack=bytes), over=image({layers}, layer(), pack=bytes)"
    ));
    let daemon = Daemon::start();
    assert_eq!(sh(&daemon, &name("full"), "cat /a /b").await, "12");
    assert_eq!((downloads(&workspace), daemon.count_library_entries("layers")), (1 + 4, 3));
    let refusal = assert_refused(pull(&daemon, &name("over")).await, Code::InvalidArgument, "BAD_IMAGE");
    assert!(refusal.message().contains("over 256 layers"), "{refusal}");
}

#[tokio::test]
async fn a_shared_layer_counts_against_the_limits_of_each_image() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry(
        "base=image((base := layer(file('a', bytes(600000)), *[file(f'b{n}', uid=300000 + n) for n in range(99)]))),
         size=image(base, layer(file('c', bytes(600000)))),
         entries=image(base, layer(*[file(f'c{n}') for n in range(99)])),
         ids=image(base, layer(*[file(f'c{n}', uid=400000 + n) for n in range(40)]))",
    );
    let daemon = Daemon::with_config("images = { max_size = '1M', max_entries = 150 }");
    pull(&daemon, &name("base")).await.unwrap();
    for (image, cause) in [("size", "max_size"), ("entries", "max_entries"), ("ids", "128 different uids")] {
        let refusal = pull(&daemon, &name(image)).await.unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
    }
    assert_eq!(daemon.count_library_entries("layers"), 1);
}

#[tokio::test]
async fn a_volume_that_is_a_file_or_a_dangling_link_does_not_spoil_the_image() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let files = "layer(file('conf', b'1'), symlink('link', 'srv/target'))";
    let volumes = "{'/conf': {}, '/link': {}, 'data/deep': None}";
    workspace.import(&daemon, "volumes", &format!("layout(image(shell(), {files}, Volumes={volumes}))"));
    assert_eq!(sh(&daemon, "volumes", "test -d /srv/target -a -d /data/deep && cat /conf").await, "1");
}

/// Returns the folders in /proc of the daemon's workers that have finished confining themselves.
fn workers(daemon: &Daemon) -> Vec<PathBuf> {
    let is_worker = |path: &PathBuf| {
        let [command, status] = ["cmdline", "status"].map(|name| read(path, name));
        command.contains("image-worker")
            && status.contains(&format!("PPid:\t{}\n", daemon.pid()))
            && status.contains("Seccomp:\t2")
            && status.contains("NoNewPrivs:\t1")
    };
    fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(is_worker).collect()
}

fn read(process: &Path, name: &str) -> String {
    fs::read_to_string(process.join(name)).unwrap_or_default()
}

#[tokio::test]
async fn layers_are_unpacked_by_processes_without_privileges_that_die_with_the_daemon() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry("image(shell())");
    fs::write(workspace.path("stall"), "").unwrap();
    let mut daemon = Daemon::start();
    let request = PullImageRequest { name: name("tools"), ..Default::default() };
    let _reports = daemon.client().images().pull_image(request).await.unwrap();
    eventually("one worker decompresses, and one unpacks", async || workers(&daemon).len() == 2).await;

    let workers = workers(&daemon);
    for worker in &workers {
        let status = read(worker, "status");
        // The capabilities are CHOWN, DAC_OVERRIDE, FOWNER, FSETID and SETFCAP.
        for line in ["Uid:\t2147352575\t2147352575\t2147352575\t2147352575", "CapPrm:\t000000008000001b"] {
            assert!(status.contains(line), "{status}");
        }
        for namespace in ["ns/mnt", "ns/net", "ns/ipc"] {
            let of_daemon = fs::read_link(format!("/proc/{}/{namespace}", daemon.pid())).unwrap();
            assert_ne!(fs::read_link(worker.join(namespace)).unwrap(), of_daemon);
        }
        for standard in ["fd/0", "fd/1", "fd/2"] {
            let open = fs::read_link(worker.join(standard)).unwrap();
            assert!(!open.is_absolute(), "the worker has the host's {open:?}");
        }
        for root in ["root", "root/.."] {
            assert!(
                fs::read_dir(worker.join(root)).unwrap().all(|entry| entry.unwrap().file_name() == "bin")
            );
        }
    }
    daemon.kill();
    let have_exited = async || workers.iter().all(|worker| read(worker, "cmdline").is_empty());
    eventually("the workers are gone", have_exited).await;
    daemon.restart();
}
