//! Tests of `image export`.

use sandboxd_tests::images::*;
use sandboxd_tests::*;

/// A Python expression for the files that are hardest to pack, in two layers.
const LAYERS: &str = r"layer(
        file('dump_tree', open('dump_tree', 'rb').read(), pax_headers={'SCHILY.xattr.security.capability': '\0\0\0\2\2' + '\0' * 15}),
        folder('etc'), file('etc/passwd', b'root:x:0:0::/:/bin/sh\n'),
        folder('app', uid=1234, gid=1000660000, mode=0o2750, mtime=981173106, pax_headers={'SCHILY.xattr.user.a': 'b\nc'}),
        file('app/' + 'long' * 50, mode=0o6755, uid=3000000), hard_link('twin', 'app/' + 'long' * 50),
        file('app/caf\udce9', mtime=-5), symlink('app/link', './/' + 'far/' * 50), member('app/pipe', tarfile.FIFOTYPE),
        file('gone/a'), file('app/doomed'),
    ), layer(file('.wh.gone'), file('app/.wh.doomed'), file('app/new', mtime=7.25))";

#[tokio::test]
async fn skopeo_umoci_and_an_import_get_the_files_and_the_config_of_an_exported_image() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.sh("gcc -static -O -o dump_tree dump_tree.c");
    let config = "Env=['A=b'], User='root', Cmd=['c'], Labels={'d': 'e'}, ExposedPorts={'80/tcp': {}}";
    workspace.import(&daemon, "tools:1.2", &format!("layout(image({LAYERS}, {config}))"));
    let path = workspace.path("out.tar").to_str().unwrap().to_owned();
    daemon.image(&["export", "tools:1.2", &path]);
    assert_eq!(daemon.count_library_entries("work"), 0);

    workspace.sh("skopeo copy --quiet oci-archive:out.tar oci:copied:any
         skopeo copy --quiet docker-archive:out.tar oci:loaded:any
         mkdir layout; tar -C layout -xf out.tar; umoci unpack --image layout:1.2 bundle");
    let sorted = |bytes: &[u8]| {
        let mut lines =
            Vec::from_iter(bytes.split(|byte| *byte == b'\n').map(|line| line.escape_ascii().to_string()));
        lines.sort();
        lines.join("\n")
    };
    let expected =
        sorted(&workspace.command("chroot").args(["bundle/rootfs", "/dump_tree"]).output().unwrap().stdout);
    for fragment in ["/twin 106755 3000000:0 0 links=2", r"caf\xe9", "user.a=620a63", "security.capability"] {
        assert!(expected.contains(fragment), "{fragment} is not in {expected}");
    }
    daemon.image(&["import", &path, "again"]);
    for name in ["tools:1.2", "again"] {
        let run = daemon.client().create(request_for_image(name)).await.unwrap();
        assert_eq!(sorted(&run.exec(argv(&["/dump_tree"])).await.stdout), expected, "{name}");
    }
    let config = workspace.sh("skopeo inspect --config oci:copied:any");
    let settings =
        r#"{"User":"root","ExposedPorts":{"80/tcp":{}},"Env":["A=b"],"Cmd":["c"],"Labels":{"d":"e"}}"#;
    assert!(String::from_iter(config.split_whitespace()).contains(settings), "{config}");
    assert!(config.contains(r#""created": "2"#), "{config}");
    assert!(workspace.sh("cat layout/manifest.json").contains(r#"/tools:1.2"]"#));
}

#[tokio::test]
async fn an_export_fails_if_a_name_would_be_read_as_a_whiteout_and_leaves_nothing_if_it_is_abandoned() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.import(&daemon, "odd", "layer(file('a'), file('.wh.a/b'))");
    let refusal = daemon.image_error(&["export", "odd", workspace.path("out.tar").to_str().unwrap()]);
    assert!(refusal.contains("\".wh.a\"") && !workspace.path("out.tar").exists(), "{refusal}");

    workspace.import(&daemon, "large", "layer(file('a', bytes(24 << 20)))");
    let request = ExportImageRequest { name: "large".into(), ..Default::default() };
    let mut chunks = daemon.client().images().export_image(request).await.unwrap().into_inner();
    chunks.message().await.unwrap().unwrap();
    drop(chunks);
    eventually("the work is gone", async || daemon.count_library_entries("work") == 0).await;
}
