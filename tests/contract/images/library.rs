//! Tests of the image library: listing, sharing, replacing, evicting and removing images.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use sandboxd_tests::images::*;
use sandboxd_tests::*;
use tonic::Code;

/// Returns the metadata of each file in the library's folder `layers`.
fn layer_files(daemon: &Daemon) -> Vec<fs::Metadata> {
    fs::read_dir(daemon.path("state/library/layers"))
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap())
        .collect()
}

#[test]
fn a_shared_layer_is_one_dense_file_that_goes_with_its_last_image() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    for name in ["a", "b"] {
        let layers = format!("layer(file('base', b'x' * (8 << 20))), layer(file('{name}'))");
        workspace.import(&daemon, name, &format!("layout(image({layers}))"));
    }
    let files = layer_files(&daemon);
    assert!(files.len() == 3 && files.iter().all(|file| file.nlink() == 1), "{files:?}");
    assert!(files.iter().map(|file| file.len()).sum::<u64>() < 12 << 20, "{files:?}");
    for (name, remaining) in [("a", 2), ("b", 0)] {
        daemon.image(&["rm", name]);
        assert_eq!(layer_files(&daemon).len(), remaining);
    }
}

#[tokio::test]
async fn a_full_library_evicts_the_least_recently_used_pulled_image_that_nothing_needs() {
    let workspace = ImageWorkspace::create();
    // A gzip header has a time in it, so only an uncompressed layer has the same digest in every process.
    let image = |number| format!("image(layer(file('data', b'{number}' * (8 << 20))), pack=bytes)");
    let digests =
        [1, 2, 3, 4].map(|number| workspace.run_python(&format!("print({}['digest'])", image(number))));
    let _registry = workspace.mock_registry(&[1, 2, 3, 4].map(image).join(", "));
    let names = digests.map(|digest| format!("{REGISTRY}/a@{digest}"));
    let daemon = Daemon::with_config("images.max_total = '31M'");
    let stored = || {
        let listing = daemon.image(&["ls", "-q"]);
        Vec::from_iter((0..4).filter(|at| listing.contains(&names[*at])))
    };
    let create = async |at: usize| daemon.client().create(request_for_image(&names[at])).await;

    workspace.import(&daemon, "imported", "layer(file('data', b'0' * (8 << 20)))");
    names[..2].iter().for_each(|name| drop(daemon.image(&["pull", name])));
    create(0).await.unwrap().destroy().await.unwrap();
    let _third = create(2).await.unwrap();
    assert_eq!(stored(), [0, 2]);
    let fourth = create(3).await.unwrap();
    assert_eq!(stored(), [2, 3]);
    assert!(daemon.log().contains("evicted"));
    // No loop device keeps the space of an evicted layer.
    eventually("the layer is unmounted", async || {
        !daemon.descriptor_targets().iter().any(|path| path.to_string_lossy().contains("/library/work/"))
    })
    .await;

    let refused = create(1).await.err().unwrap();
    assert!(refused.message().contains("images.max_total"), "{refused}");
    assert!(stored() == [2, 3] && daemon.image(&["ls", "-q"]).contains("imported"));
    assert_eq!(fourth.read("/data").await.unwrap()[0], b'4');
    assert!(layer_files(&daemon).iter().map(|file| file.blocks() * 512).sum::<u64>() <= 31 << 20);
}

#[tokio::test]
async fn only_microvms_get_a_flattened_copy_which_stays_while_a_snapshot_needs_it() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let layers = "shell(), layer(file('gone'), file('kept')), layer(file('.wh.gone', b''))";
    workspace.import(&daemon, "own", &format!("layout(image({layers}))"));
    let tree = fs::read_dir(daemon.path("state/library/trees")).unwrap().next().unwrap().unwrap().path();
    let (client, copies) = (daemon.client(), usize::from(backend() == "microvm"));
    let (first, second) =
        tokio::try_join!(client.create(request_for_image("own")), client.create(request_for_image("own")))
            .unwrap();
    assert_eq!(daemon.log().matches("flattened, for microVMs").count(), copies);
    first.snapshot("saved").await.unwrap();
    first.destroy().await.and(second.destroy().await).unwrap();

    daemon.image(&["prune"]);
    let copy =
        client.create(CreateRunRequest { snapshot: "saved".into(), ..Default::default() }).await.unwrap();
    assert_eq!(copy.sh("test ! -e /gone && cat /kept").await, "changed");
    assert_eq!(usize::from(tree.join("flat").exists()), copies);
    copy.destroy().await.unwrap();
    assert_success(daemon.cli(&["snapshot", "rm", "saved"]).output().unwrap());
    daemon.image(&["prune"]);
    assert!(!tree.join("flat").exists() && tree.exists());
}

#[tokio::test]
async fn an_image_in_use_stays_through_a_restart_a_prune_and_its_replacement() {
    let (mut daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let version = |text| format!("layout(image(shell(), layer(file('version', b'{text}'))))");
    workspace.import(&daemon, "own", &version(1));
    let run = daemon.client().create(request_for_image("own")).await.unwrap();
    daemon.kill();
    daemon.restart();
    let (client, remove) = (daemon.client(), DeleteImageRequest { name: "own".into(), ..Default::default() });
    assert_refused(
        client.images().delete_image(remove.clone()).await,
        Code::FailedPrecondition,
        "IMAGE_IN_USE",
    );
    assert_eq!(daemon.image(&["prune", "--all"]), "");

    workspace.import(&daemon, "own", &version(2));
    assert_eq!(
        (run.with_client(client.clone()).sh("cat /version").await, daemon.count_library_entries("trees")),
        ("1".into(), 2)
    );
    run.with_client(client.clone()).destroy().await.unwrap();
    assert_eq!((daemon.image(&["prune"]), daemon.count_library_entries("trees")), ("".into(), 1));
    client.images().delete_image(remove.clone()).await.unwrap();
    assert_refused(client.images().delete_image(remove).await, Code::NotFound, "IMAGE_NOT_FOUND");
    assert_refused(client.create(request_for_image("own")).await, Code::InvalidArgument, "INVALID_FIELD");
    daemon.assert_no_leftovers();
}

#[tokio::test]
async fn images_are_listed_in_pages_with_the_size_of_their_layers() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.import(&daemon, "b", "layer(file('small'))");
    workspace.import(&daemon, "a", "layer(file('big', b'x' * (32 << 20)))");
    let list = async |page_token| {
        daemon
            .client()
            .images()
            .list_images(ListImagesRequest { page_size: 1, page_token })
            .await
            .unwrap()
            .into_inner()
    };
    let first = list(String::new()).await;
    let second = list(first.next_page_token).await;
    let (a, b) = (&first.images[0], &second.images[0]);
    assert_eq!((&*a.name, &*b.name, &*second.next_page_token), ("a:latest", "b:latest", ""));
    assert!(a.size_bytes > 32 * MIB && b.size_bytes < 8 * MIB, "{a:?} {b:?}");
}

#[test]
fn private_daemons_share_their_images_with_each_other_and_with_a_later_daemon() {
    let (mut daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    daemon.stop();
    daemon.configure(&format!("state_dir = {:?}", daemon.path("state")));
    workspace.run_python("save(shell())");
    let with_private_daemon = |command: &str, rest: &[&str]| {
        let mut cli = Command::new(sandboxd());
        cli.args([command, "--config"])
            .arg(daemon.path("config.toml"))
            .args(rest)
            .env_remove("SANDBOXD_ADDRESS");
        assert_success(cli.output().unwrap())
    };
    with_private_daemon("image", &["import", workspace.path("image.tar").to_str().unwrap(), "tiny"]);
    assert_eq!(
        with_private_daemon(
            "run",
            &["--backend", &backend(), "--image=tiny", "--", "sh", "-c", "echo $USER"]
        ),
        "sandbox"
    );
    daemon.restart();
    assert_eq!(daemon.image(&["ls", "-q"]), "tiny:latest");
}

#[test]
fn a_record_in_a_newer_format_is_reported_and_prune_deletes_nothing() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.import(&daemon, "a", "layer(file('a'))");
    let name = fs::read_dir(daemon.path("state/library/names")).unwrap().next().unwrap().unwrap().path();
    let record = fs::read_to_string(&name).unwrap();
    fs::write(&name, record.replace("\"format\":2", "\"format\":3")).unwrap();
    assert!(
        daemon.image_error(&["prune", "--all"]).contains("has format 3")
            && daemon.count_library_entries("trees") == 1
    );
    fs::write(name, record).unwrap();
}
