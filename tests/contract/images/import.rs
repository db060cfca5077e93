//! Tests of `image import`: the archive formats that it accepts, and its limits.

use futures_util::stream;
use sandboxd_tests::images::*;
use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
async fn layers_may_be_plain_or_in_several_gzip_bzip2_xz_or_zstd_frames() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.run_python(
        "import bz2, lzma, subprocess
zstd = lambda data: subprocess.run(['zstd', '-c'], input=data, capture_output=True, check=True).stdout
skippable = bytes.fromhex('502a4d1803000000') + b'abc'
packers = iter([
    lambda tar: tar,
    lambda tar: gzip.compress(tar[:700]) + gzip.compress(tar[700:]),
    lambda tar: skippable + zstd(tar[:700]) + skippable + zstd(tar[700:]) + skippable,
    lambda tar: bz2.compress(tar[:700]) + bz2.compress(tar[700:]),
    lambda tar: lzma.compress(tar[:700]) + lzma.compress(tar[700:]),
])
layers = [shell(), layer(file('gzip', b'g' * 1000)), layer(file('zstd', b'z' * 300000))]
layers += [layer(file('bzip2', b'b' * 1000)), layer(file('xz', b'x' * 1000))]
save(gzip.compress(layout(image(*layers, pack=lambda tar: next(packers)(tar))), 1))",
    );
    let archive = std::fs::File::open(workspace.path("image.tar")).unwrap();
    assert_success(daemon.cli(&["image", "import", "-", "mixed"]).stdin(archive).output().unwrap());
    let run = daemon.client().create(request_for_image("mixed")).await.unwrap();
    assert_eq!(run.sh("tr -dc g </gzip | wc -c; tr -dc z </zstd | wc -c").await, "1000\n300000");
    assert_eq!(run.sh("cat /bzip2 /xz | tr -dc bx | wc -c").await, "2000");
}

#[test]
fn of_several_images_in_an_archive_the_name_picks_one() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let tagged = "{**image(layer(), Cmd=[tag]), 'annotations': {'org.opencontainers.image.ref.name': tag}}";
    workspace.import(&daemon, "tools:b", &format!("layout(*[{tagged} for tag in 'abc'])"));
    assert!(daemon.image(&["inspect", "tools:b"]).contains("\"b\""));
    let error_text = daemon.image_error(&["import", workspace.path("image.tar").to_str().unwrap(), "own"]);
    assert!(error_text.contains("one of: a, b, c"), "{error_text}");

    // Docker uses these annotations when it saves two images that have the same tag.
    let names = "{'io.containerd.image.name': f'docker.io/library/{name}:latest', 'org.opencontainers.image.ref.name': 'latest'}";
    workspace.import(
        &daemon,
        "y",
        &format!("layout(*[{{**image(layer(), Cmd=[name]), 'annotations': {names}}} for name in 'xy'])"),
    );
    assert!(daemon.image(&["inspect", "y"]).contains("\"y\""));
}

#[test]
fn an_attestation_that_docker_saves_beside_an_image_is_not_a_second_image() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let archive = "layout(
        blob({'layers': []}, annotations={'io.containerd.manifest.subject': (top := image(layer(), Cmd=['a']))['digest']}),
        {**top, 'annotations': {'io.containerd.image.name': 'docker.io/library/saved:1'}})";
    workspace.import(&daemon, "renamed", archive);
    assert!(daemon.image(&["inspect", "renamed"]).contains("\"a\""));
}

#[test]
fn an_image_is_accepted_at_each_limit_and_refused_just_over_it() {
    let daemon = Daemon::with_config("images = { max_size = '1M', max_entries = 100 }");
    let workspace = ImageWorkspace::create();
    let path = workspace.path("image.tar").to_str().unwrap().to_owned();
    let sized = |bytes| format!("layer(file('a', bytes({bytes} - 512)))[:{bytes}]");
    let counted = |entries| format!("layer(*[file(str(number)) for number in range({entries})])");
    for (within, over, key) in
        [(sized(MIB), sized(MIB + 1), "max_size"), (counted(100), counted(101), "max_entries")]
    {
        workspace.import(&daemon, "within", &within);
        workspace.run_python(&format!("save({over})"));
        assert!(daemon.image_error(&["import", &path, "over"]).contains(&format!("over images.{key}")));
    }
    daemon.reload("images.max_total = 1");
    assert!(daemon.image_error(&["import", &path, "over"]).contains("images.max_total"));
    assert_eq!(
        (daemon.image(&["ls", "-q"]), daemon.count_library_entries("trees")),
        ("within:latest".into(), 1)
    );
}

#[test]
fn an_invalid_archive_is_refused_with_its_cause_and_replaces_nothing() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let kept = workspace.import(&daemon, "kept", "layer(file('a'))");
    let path = workspace.path("image.tar").to_str().unwrap().to_owned();
    for (archive, error_text) in [
        ("b''", "is empty"),
        ("b'not an archive' * 100", "not a tar archive"),
        ("layer(file('a', bytes(5000)))[:2000]", "cut short"),
        ("gzip.compress(layer(file('a', os.urandom(5000))))[:2000]", "cannot be used"),
        ("__import__('lzma').compress(layer(file('a', os.urandom(5000))))[:2000]", "cannot be used"),
        ("layer(file('manifest.json', b'[{'))", "manifest.json is malformed"),
        ("layer(file('oci-layout'))", "lacks \"index.json\""),
        ("layout(blob({'schemaVersion': 1}))", "schema 1"),
        ("layout(image(layer(), WorkingDir='/a/../b'))", "working directory"),
        (
            "layout(index(image(layer(), architecture='arm64'), image(layer(), architecture='s390x')))",
            "linux/arm64, linux/s390x",
        ),
    ] {
        workspace.run_python(&format!("save({archive})"));
        let stderr = daemon.image_error(&["import", &path, "kept"]);
        assert!(stderr.contains(error_text), "{archive}: {stderr}");
    }
    for (path, name, error_text) in [
        ("/nonexistent", "a", "No such file"),
        (&path, "Upper", "lower case"),
        (&path, "host", "built in"),
        (&path, &kept, "digest"),
    ] {
        assert!(daemon.image_error(&["import", path, name]).contains(error_text), "{name}");
    }
    assert!(daemon.image(&["inspect", &kept]).contains("kept:latest"));
}

#[tokio::test]
async fn an_upload_that_ends_without_a_finish_message_is_not_kept() {
    use import_image_request::{Part, Start};
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.run_python("save(layer(file('a')))");
    let parts = [
        Part::Start(Start { name: "a".into() }),
        Part::Data(std::fs::read(workspace.path("image.tar")).unwrap().into()),
    ];
    let sent = daemon
        .client()
        .images()
        .import_image(stream::iter(parts.map(|part| ImportImageRequest { part: Some(part) })))
        .await;
    assert_refused(sent, Code::Aborted, "UPLOAD_INCOMPLETE");
    daemon.assert_no_leftovers();
}
