//! Tests of image pulls, from Debian's `docker-registry` and from a mock registry that can misbehave.

use std::collections::BTreeSet;
use std::fs::{self, File};

use futures_util::future::try_join_all;
use sandboxd_tests::images::*;
use sandboxd_tests::remote::Authority;
use sandboxd_tests::*;
use tonic::{Code, Status};

const NAME: &str = "127.0.0.1:5000/team/tools:latest";
/// A Python expression for two images, whose file `/version` holds 1 and 2.
const TWO_VERSIONS: &str = "*(image(shell(), layer(file('version', text))) for text in (b'1', b'2'))";

pub async fn pull(daemon: &Daemon, name: &str) -> Result<Image, Status> {
    let request = PullImageRequest { name: name.into(), ..Default::default() };
    let mut reports = daemon.client().images().pull_image(request).await?.into_inner();
    loop {
        if let Some(image) = reports.message().await?.unwrap().image {
            return Ok(image);
        }
    }
}

#[tokio::test]
async fn an_image_from_a_real_registry_or_archive_has_the_tree_that_umoci_unpacks() {
    let (authority, workspace) = (Authority::start(), ImageWorkspace::create());
    let _registry = workspace.real_registry(&authority).await;
    workspace.sh(include_str!("layers.sh"));
    let push = format!("skopeo copy --quiet --dest-tls-verify=false --dest-creds alice:{PASSWORD}");
    workspace.sh(&format!(
        "skopeo copy --quiet --dest-compress-format zstd oci:layout:one oci:zstd:one
         grep -rq tar+zstd zstd/blobs
         {push} --preserve-digests oci:zstd:one docker://{REGISTRY}/zstd:1
         {push} --format v2s2 oci:layout:one docker://{REGISTRY}/docker:1
         skopeo copy --quiet oci:layout:one docker-archive:saved.tar:saved:1
         tar -C expected/rootfs --xattrs --xattrs-include='*' --zstd -cf root.tar.zst .
         echo {PASSWORD} >password; echo wrong >wrong"
    ));
    let lines = |text: String| BTreeSet::from_iter(text.lines().map(String::from));
    let expected = lines(workspace.sh("chroot expected/rootfs /dump_tree"));
    for fragment in [
        "/app/twin 106755 1234:4321 981173106 links=2",
        "user.lines=610a62",
        "security.capability",
        "/emptied/new",
    ] {
        assert!(expected.iter().any(|line| line.contains(fragment)), "{fragment} is not in {expected:#?}");
    }

    let daemon = Daemon::with_config(&format!("[registries.'{REGISTRY}']\nplain_http = false"));
    let [docker, zstd] = ["docker", "zstd"].map(|name| format!("{REGISTRY}/{name}:1"));
    let untrusted = assert_refused(pull(&daemon, &docker).await, Code::Unavailable, "REGISTRY_UNAVAILABLE");
    assert!(untrusted.message().contains("certificate"), "{untrusted}");
    let trusting = format!("[registries.'{REGISTRY}']\nca_file = {:?}\n", authority.path("ca.pem"));
    daemon.reload(&trusting);
    assert_refused(pull(&daemon, &docker).await, Code::PermissionDenied, "REGISTRY_DENIED");
    let log_in = |file| {
        let mut command = daemon.cli(&["image", "pull", &docker, "--username=alice", "--password-stdin"]);
        command.stdin(File::open(workspace.path(file)).unwrap()).output().unwrap()
    };
    assert!(String::from_utf8_lossy(&log_in("wrong").stderr).contains("check the name and the password"));
    let digest = workspace.sh(&format!("skopeo inspect --tls-verify=false --creds alice:{PASSWORD} --format '{{{{.Digest}}}}' docker://{docker}"));
    assert_eq!(assert_success(log_in("password")), format!("{docker}@{digest}"));
    // The zstd image is not pulled here. Creating its first Run pulls it, with the login from the config.
    daemon.reload(&format!("{trusting}username = 'alice'\npassword_file = {:?}", workspace.path("password")));
    assert_refused(pull(&daemon, &format!("{REGISTRY}/absent")).await, Code::NotFound, "IMAGE_NOT_FOUND");

    let archives = [
        ("saved.tar", "saved"),
        ("layout", "layout"),
        ("root.tar.zst", "tarball"),
        ("expected/rootfs", "folder"),
    ];
    archives.iter().for_each(|(path, name)| {
        drop(daemon.image(&["import", workspace.path(path).to_str().unwrap(), name]))
    });
    for name in [&docker[..], &zstd].into_iter().chain(archives.map(|(_, name)| name)) {
        let defaults = Some(CallDefaults { user: "root".into(), ..Default::default() });
        let run =
            daemon.client().create(CreateRunRequest { defaults, ..request_for_image(name) }).await.unwrap();
        assert_eq!(lines(run.exec(argv(&["/dump_tree"])).await.success()), expected, "{name}");
        run.destroy().await.unwrap();
    }
    let defaults = daemon
        .client()
        .create(request_for_image(&zstd))
        .await
        .unwrap()
        .get()
        .await
        .unwrap()
        .defaults
        .unwrap();
    assert_eq!((&*defaults.user, &*defaults.workdir, &*defaults.env["GREETING"]), ("app", "/app", "hello"));
    assert!(
        !daemon.log().contains(PASSWORD)
            && !format!("{:?}", daemon.client().audit_records("").await).contains(PASSWORD)
    );
}

#[tokio::test]
async fn concurrent_pulls_fetch_each_blob_once_and_credentials_go_only_where_they_belong() {
    let workspace = ImageWorkspace::create();
    let (_registry, digest) =
        workspace.mock_registry("index(image(layer(), architecture='s390x'), image(shell()))");
    fs::write(workspace.path("password"), PASSWORD).unwrap();
    let daemon = Daemon::with_config(&format!(
        "registries.'{REGISTRY}' = {{ username = 'alice', password_file = {:?} }}",
        workspace.path("password")
    ));
    let by_digest = format!("{REGISTRY}/team/tools@{digest}");
    let pulled =
        try_join_all([NAME, &by_digest].repeat(6).into_iter().map(|name| pull(&daemon, name))).await.unwrap();
    assert!(pulled.iter().all(|image| image.digest == digest) && daemon.count_library_entries("trees") == 1);

    let requests = workspace.requests();
    let requests_to = |port| Vec::from_iter(requests.lines().filter(|line| line.starts_with(port)));
    assert!(
        requests_to("5002").len() == 2 && requests_to("5002").iter().all(|line| line.ends_with("None")),
        "{requests}"
    );
    assert!(requests_to("5001").iter().all(|line| line.contains("team%2Ftools%3Apull Basic ")), "{requests}");
    assert!(!requests_to("5000").iter().any(|line| line.contains("Basic")), "{requests}");
}

#[tokio::test]
async fn a_profile_limits_which_images_are_pulled_and_a_pinned_digest_ignores_a_moved_tag() {
    let workspace = ImageWorkspace::create();
    let (_registry, digest) = workspace.mock_registry(TWO_VERSIONS);
    let daemon = Daemon::with_config(&format!(
        "profiles.open.max.images = ['{REGISTRY}/team/*']\nprofiles.pinned.max.images = ['{NAME}@{digest}']"
    ));
    let caller = daemon.client_as(4001);
    let create = async |profile: &str, image: &str| {
        caller.create(CreateRunRequest { profile: profile.into(), ..request_for_image(image) }).await
    };
    for (profile, image) in [
        ("default", NAME),
        ("open", "127.0.0.1:5000/other"),
        ("open", "host2"),
        ("pinned", "127.0.0.1:5000/team/tools:2"),
    ] {
        assert_refused(create(profile, image).await, Code::PermissionDenied, "ABOVE_PROFILE_MAX");
    }
    let dry_run = CreateRunRequest { profile: "open".into(), dry_run: true, ..request_for_image(NAME) };
    assert_refused(caller.create(dry_run).await, Code::NotFound, "IMAGE_NOT_FOUND");
    assert_eq!(workspace.requests(), "");

    let first = create("open", NAME).await.unwrap();
    assert_eq!(first.get().await.unwrap().image_digest, digest);
    let records = caller.audit_records("pull_image").await;
    assert_eq!(
        (&records[1]["outcome"], records[1]["result"].as_str()),
        (&"succeeded".into(), digest.strip_prefix("sha256:"))
    );

    fs::write(workspace.path("moved"), "").unwrap();
    assert_ne!(pull(&daemon, NAME).await.unwrap().digest, digest);
    assert_eq!(create("open", NAME).await.unwrap().sh("cat /version").await, "2");
    assert_eq!(create("pinned", NAME).await.unwrap().sh("cat /version").await, "1");
    assert_eq!(first.sh("cat /version").await, "1");
}

#[tokio::test]
async fn a_policy_can_forbid_a_pull() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry(TWO_VERSIONS);
    let policy = r#"permit(principal, action, resource); forbid(principal, action == Action::"pull_image", resource);"#;
    fs::write(workspace.path("policy"), policy).unwrap();
    let daemon = Daemon::with_config(&format!("policy.file = {:?}", workspace.path("policy")));
    assert_refused(
        daemon.client().create(request_for_image(NAME)).await,
        Code::PermissionDenied,
        "POLICY_DENIED",
    );
    assert_eq!(workspace.requests(), "");
}

#[tokio::test]
async fn a_pull_leaves_nothing_if_it_is_abandoned_times_out_or_dies_with_its_daemon() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry(TWO_VERSIONS);
    fs::write(workspace.path("stall"), "").unwrap();
    let mut daemon = Daemon::start();
    let start_pull = async |client: Client| {
        let request = PullImageRequest { name: NAME.into(), ..Default::default() };
        let mut reports = client.images().pull_image(request).await.unwrap().into_inner();
        loop {
            let report = reports.message().await.unwrap().unwrap();
            if report.done_bytes > 0 {
                assert!(report.done_bytes < report.total_bytes && report.image.is_none());
                return reports;
            }
        }
    };
    drop(start_pull(daemon.client()).await);
    eventually("the work is gone", async || daemon.count_library_entries("work") == 0).await;
    daemon.assert_no_leftovers();

    let _reports = start_pull(daemon.client()).await;
    daemon.kill();
    assert_ne!(daemon.count_library_entries("work"), 0);
    daemon.configure("images.timeout = 1");
    daemon.restart();
    daemon.assert_no_leftovers();
    let late = assert_refused(pull(&daemon, NAME).await, Code::Unavailable, "REGISTRY_UNAVAILABLE");
    assert!(late.message().contains("images.timeout"), "{late}");
    daemon.assert_no_leftovers();
    assert_eq!(daemon.image(&["ls", "-q"]), "");

    fs::remove_file(workspace.path("stall")).unwrap();
    daemon.reload("");
    assert_eq!(daemon.client().create(request_for_image(NAME)).await.unwrap().sh("cat /version").await, "1");
}

#[tokio::test]
async fn content_that_does_not_match_its_digest_is_refused() {
    let workspace = ImageWorkspace::create();
    let swapped = "(good := image(shell())), (other := image(layer())), \
                   BLOBS.update({other['digest']: BLOBS[good['digest']]}), print(other['digest'])";
    let (_registry, digest) = workspace.mock_registry(swapped);
    let daemon = Daemon::start();
    let status = assert_refused(
        pull(&daemon, &format!("{REGISTRY}/a@{digest}")).await,
        Code::InvalidArgument,
        "BAD_IMAGE",
    );
    assert!(status.message().contains(&format!("should have the digest {digest}")), "{status}");
}

#[tokio::test]
async fn an_interrupted_layer_download_is_resumed() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry(TWO_VERSIONS);
    fs::write(workspace.path("cut"), "").unwrap();
    let daemon = Daemon::start();
    assert_eq!(daemon.client().create(request_for_image(NAME)).await.unwrap().sh("cat /version").await, "1");
    assert!(!workspace.path("cut").exists());
}
