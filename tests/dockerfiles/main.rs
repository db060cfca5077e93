//! Builds the Dockerfiles in `cases` with sandboxd and with buildah, and compares the images. This file
//! starts the daemon and the mock internet, and `compare.py` does the rest. README.md describes the cases.

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::internet::Internet;
use sandboxd_tests::sandboxd;

#[test]
fn dockerfiles_give_the_same_images_as_with_buildah() {
    let internet = Internet::start();
    let (daemon, workspace) = (internet.daemon(""), ImageWorkspace::create());
    let mut compare = workspace.command("python3");
    compare.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/dockerfiles/compare.py")]);
    compare.arg(sandboxd()).arg(internet.path("files")).args(std::env::var_os("ONLY"));
    compare.env("SANDBOXD_ADDRESS", daemon.path("socket")).env("PYTHONPATH", workspace.path(""));
    assert!(compare.status().unwrap().success());
}
