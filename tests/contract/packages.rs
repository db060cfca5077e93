//! Tests that the real pip, npm and git can fetch from the mock internet through the allowlist.

use sandboxd_tests::internet::*;
use sandboxd_tests::*;

const MAKE_WHEEL: &str = r#"
mkdir tiny-1.0.dist-info && cd tiny-1.0.dist-info && : >RECORD
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
cd .. && echo 'print("installed")' >tiny.py
python3 -m zipfile -c tiny-1.0-py3-none-any.whl tiny.py tiny-1.0.dist-info
echo '<!DOCTYPE html><a href="https://files.wild.test/files/tiny-1.0-py3-none-any.whl">tiny</a>' >tiny"#;

const MAKE_NPM_PACKAGE: &str = r#"
mkdir package && echo '{"name": "tiny", "version": "1.0.0"}' >package/package.json
echo 'console.log("installed")' >package/index.js && tar czf tiny.tgz package
echo '{"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
  {"name": "tiny", "version": "1.0.0", "dist": {"tarball": "https://open.test/files/tiny.tgz"}}}}' >tiny"#;

const MAKE_REPOSITORY: &str = "git init -q repo && cd repo && echo installed >file && git add file &&
    git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm first";

/// Runs the script `make` on the host to publish a package. Then asserts that the script `install` fails in a
/// Run because `host` is denied, and that it succeeds once `rules` have been added.
async fn assert_installs_only_when_allowed(
    config: &str,
    make: &str,
    install: &str,
    host: &str,
    rules: &[&str],
) {
    let internet = Internet::start();
    assert!(
        std::process::Command::new("sh")
            .args(["-ec", make])
            .current_dir(internet.path("files"))
            .status()
            .unwrap()
            .success()
    );
    let daemon = internet.daemon(config);
    let run =
        internet.run(daemon.client(), CreateRunRequest { image: tools_image(), ..Default::default() }).await;

    let denied = run.exec(shell(install)).await.result;
    assert!(
        denied.exit_code() > 0 && denied.denials.iter().any(|denial| denial.missing_rule == host),
        "{denied:?}"
    );
    assert!(internet.take_observations().is_empty());

    run.update_egress(UpdateEgressRequest {
        add_rules: request_allowing(rules).egress.unwrap().allow,
        ..Default::default()
    })
    .await
    .unwrap();
    assert_eq!(run.sh(install).await, "installed");
}

#[tokio::test]
async fn pip_installs_through_the_allowlist_and_not_without_it() {
    let install = "PYTHONPATH=$(echo /usr/share/python-wheels/pip-*.whl) python3 -m pip install -q --disable-pip-version-check \
                   --cert ca.pem --index-url https://open.test/files --target lib tiny && python3 lib/tiny.py";
    assert_installs_only_when_allowed("", MAKE_WHEEL, install, "open.test", &["open.test", "*.wild.test"])
        .await;
}

#[tokio::test]
async fn npm_installs_through_the_allowlist_and_not_without_it() {
    // By default npm retries for over a minute, even if the host name does not exist.
    let install = "npm install --fetch-retries 0 --silent --no-audit --no-update-notifier --cafile ca.pem \
                   --registry https://open.test/files/ tiny && node node_modules/tiny";
    assert_installs_only_when_allowed("", MAKE_NPM_PACKAGE, install, "open.test", &["open.test"]).await;
}

#[tokio::test]
async fn git_clones_with_a_brokered_token_and_not_without_it() {
    let install = "! GIT_TERMINAL_PROMPT=0 git clone -q https://me:guess@api.test/repo && \
                   git clone -q https://me:$TOKEN@api.test/repo && ! grep -r real-token repo/.git && cat repo/file";
    assert_installs_only_when_allowed(
        "profiles.default.secrets = ['TOKEN']",
        MAKE_REPOSITORY,
        install,
        "api.test",
        &["api.test"],
    )
    .await;
}
