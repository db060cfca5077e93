//! Tests of the image library: listing, sharing, replacing and removing images.

use std::fs;
use std::process::Command;

use sandboxd_tests::images::*;
use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
async fn an_image_in_use_stays_through_a_restart_a_prune_and_its_replacement() {
    let (mut daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let version = |text| format!("layout(image(shell(), layer(file('version', b'{text}'))))");
    workspace.import(&daemon, "own", &version(1));
    let run = daemon.client().create(request_for_image("own")).await.unwrap();
    daemon.kill();
    daemon.restart();
    let (client, remove) = (daemon.client(), DeleteImageRequest { name: "own".into() });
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
async fn images_are_listed_in_pages_and_what_a_layer_deletes_takes_no_room() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let big = "layer(file('big', b'x' * (32 << 20)))";
    workspace.import(&daemon, "b", &format!("layout(image({big}, layer(file('.wh.big', b''))))"));
    workspace.import(&daemon, "a", big);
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
