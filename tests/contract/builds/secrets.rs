//! Tests of brokered secrets in a build.

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::internet::*;

use super::*;

/// A Python program that prints the names, link targets and contents of all that is in `image.tar`, and in
/// the archives inside it.
const PRINT_EVERYTHING: &str = "
def show(data):
    try:
        archive = tarfile.open(fileobj=io.BytesIO(data))
    except tarfile.ReadError:
        return print(data.decode('ascii', 'ignore'))
    for entry in archive:
        print(entry.name, entry.linkname)
        if entry.isfile():
            show(archive.extractfile(entry).read())
show(open('image.tar', 'rb').read())";

const CALL_API: &str = r#"curl -fsS --http1.1 -H "Authorization: Bearer $TOKEN" https://api.test/welcome"#;

/// Returns a build that adds this machine's curl to `shell` on line 2, and then has `instructions`.
fn with_curl(instructions: &str) -> Build {
    let pack = "curl=$(command -v curl); tar -ch $curl $(ldd $curl | grep -o '/[^ ]*')";
    let archive = std::process::Command::new("sh").args(["-ec", pack]).output().unwrap();
    assert!(archive.status.success());
    Build::new(format!("FROM shell\nADD curl.tar /\n{instructions}")).file("curl.tar", archive.stdout)
}

#[tokio::test]
async fn a_secret_works_in_a_step_and_neither_it_nor_the_brokers_certificate_is_in_the_image() {
    let internet = Internet::start();
    let daemon = internet.daemon("profiles.default.secrets = ['TOKEN']");
    import_base(&daemon, "shell").await;
    let bundle = "/etc/ssl/certs/ca-certificates.crt";
    // The last step changes the trust store into which the Run has put the broker's certificate.
    let instructions = format!(
        "COPY ca.pem {bundle}\nRUN echo $TOKEN; cat $NODE_EXTRA_CA_CERTS; {CALL_API} >/answer\n\
         RUN echo '# appended' >>{bundle}"
    );
    let own_certificate = fs::read_to_string(internet.path("ca.pem")).unwrap();
    let build = with_curl(&instructions).file("ca.pem", &own_certificate).allow(&["api.test"]);
    let built = build.on_backend_under_test().run(&daemon.client()).await;
    built.success();
    let lines = Vec::from_iter(built.output.lines());
    let (placeholder, certificate) = (lines[0], lines[2]);
    assert!(placeholder != TOKEN && lines[1].contains("BEGIN CERTIFICATE"), "{}", built.output);

    let workspace = ImageWorkspace::create();
    fs::write(workspace.path("image.tar"), export(&daemon.client(), "built").await.unwrap()).unwrap();
    // The archive names the program that made it, and may have no other trace of sandboxd.
    let content = workspace.run_python(PRINT_EVERYTHING).replace("sandboxd image export", "");
    for wanted in ["welcome HTTP/1.1", "# appended", own_certificate.lines().nth(1).unwrap()] {
        assert!(content.contains(wanted), "{wanted}");
    }
    for unwanted in [TOKEN, placeholder, certificate, "NODE_EXTRA_CA_CERTS", "sandboxd"] {
        assert!(!content.contains(unwanted), "{unwanted}");
    }
}

#[tokio::test]
async fn a_step_that_had_one_callers_secret_is_not_cached_for_another_caller() {
    let internet = Internet::start();
    let daemon = internet.daemon(&format!("{TENANTS}profiles.default.allow = ['api.test']"));
    import_base(&daemon, "shell").await;
    let build = |value: &str| {
        let (name, hosts) = ("TOKEN".into(), vec!["api.test".into()]);
        let secret = Secret { name, value: Some(value.into()), hosts, ..Default::default() };
        with_curl(&format!("RUN {CALL_API}")).with(|start| start.secrets = vec![secret])
    };
    build(TOKEN).run(&daemon.client_as(ALICE)).await.success();
    build("a-guess-at-the-token").run(&daemon.client_as(BOB)).await.assert_failed_at(3, "401");
}
