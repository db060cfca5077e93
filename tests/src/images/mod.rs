//! Helpers for tests of images: a folder in which to build them with `image_builder.py`, a mock and a real
//! registry to pull them from, and shortcuts for the `sandboxd image` commands.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use tempfile::TempDir;

use crate::remote::Authority;
use crate::{CreateRunRequest, Daemon, eventually, isolate_network, scratch_dir};

/// The address of the mock registry and of the real one, inside the test's network namespace.
pub const REGISTRY: &str = "127.0.0.1:5000";
/// The password of the user `alice` on the real registry.
pub const PASSWORD: &str = "open-sesame";
/// The real registry's password file, with the bcrypt hash of [`PASSWORD`].
const HTPASSWD: &str = "alice:$2b$04$abcdefghijklmnopqrstuuXcjcm5avyCiJoD2uS24xa2lb6fjMB3G";

/// A temporary folder in which a test builds images. It contains `image_builder.py` and `dump_tree.c`.
pub struct ImageWorkspace(TempDir);

/// The process of a registry, which is killed when this value is dropped.
pub struct RegistryProcess(Child);

pub fn request_for_image(image: &str) -> CreateRunRequest {
    CreateRunRequest { image: image.into(), ..Default::default() }
}

impl ImageWorkspace {
    pub fn create() -> Self {
        let workspace = Self(scratch_dir());
        fs::write(workspace.path("image_builder.py"), include_str!("image_builder.py")).unwrap();
        fs::write(workspace.path("dump_tree.c"), include_str!("dump_tree.c")).unwrap();
        workspace
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns a command that runs `program` in this folder.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// Runs a shell script in this folder, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        assert_success(self.command("sh").args(["-ec", script]).output().unwrap())
    }

    /// Runs a Python program that has all of `image_builder.py` imported. Asserts that it succeeds, and
    /// returns its stdout.
    #[track_caller]
    pub fn run_python(&self, program: &str) -> String {
        assert_success(self.python(program).output().unwrap())
    }

    /// Evaluates the Python expression `archive`, and imports the result as the image `name`. Returns the
    /// image's name with its digest.
    #[track_caller]
    pub fn import(&self, daemon: &Daemon, name: &str, archive: &str) -> String {
        self.run_python(&format!("save({archive})"));
        daemon.image(&["import", self.path("image.tar").to_str().unwrap(), name])
    }

    /// Moves this thread into a new network namespace, and starts the mock registry there. `tags` is the
    /// Python argument list for `serve`. Returns the registry and the digest of the first tag.
    pub fn mock_registry(&self, tags: &str) -> (RegistryProcess, String) {
        isolate_network();
        let mut python = self.python(&format!("serve({tags})"));
        let (mut server, mut digest) = (
            RegistryProcess(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()),
            String::new(),
        );
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut digest).unwrap();
        (server, digest.trim().into())
    }

    /// Returns the requests that the mock registry has received, one on each line.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.path("requests")).unwrap_or_default()
    }

    /// Starts Debian's `docker-registry`, with TLS and the user `alice`.
    pub async fn real_registry(&self, authority: &Authority) -> RegistryProcess {
        let [certificate, key] = ["server.pem", "server.key"].map(|name| authority.path(name));
        let config = format!(
            "version: 0.1\nlog: {{level: error, accesslog: {{disabled: true}}}}\nstorage: {{filesystem: {{rootdirectory: {:?}}}}}\n\
             http: {{addr: '{REGISTRY}', secret: a, tls: {{certificate: {certificate:?}, key: {key:?}}}}}\n\
             auth: {{htpasswd: {{realm: test, path: htpasswd}}}}\n",
            self.path("registry")
        );
        fs::write(self.path("registry.yml"), config)
            .and_then(|()| fs::write(self.path("htpasswd"), HTPASSWD))
            .unwrap();
        let mut command = self.command("docker-registry");
        let server =
            RegistryProcess(command.args(["serve", "registry.yml"]).stderr(Stdio::null()).spawn().unwrap());
        eventually("the registry listens", async || TcpStream::connect(REGISTRY).is_ok()).await;
        server
    }

    fn python(&self, program: &str) -> Command {
        let mut command = self.command("python3");
        command.args(["-Bc", &format!("from image_builder import *\n{program}")]);
        command
    }
}

impl Drop for RegistryProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Daemon {
    /// Runs `sandboxd image`, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn image(&self, arguments: &[&str]) -> String {
        assert_success(self.cli(&["image"]).args(arguments).output().unwrap())
    }

    /// Runs `sandboxd image`, asserts that it fails, and returns its stderr.
    #[track_caller]
    pub fn image_error(&self, arguments: &[&str]) -> String {
        let output = self.cli(&["image"]).args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Counts the entries in one folder of the daemon's image library: `names`, `trees` or `work`.
    pub fn count_library_entries(&self, folder: &str) -> usize {
        fs::read_dir(self.path("state/library").join(folder)).map_or(0, Iterator::count)
    }
}

/// Asserts that a process succeeded, and returns its trimmed stdout.
#[track_caller]
pub fn assert_success(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// A shell script that builds a Debian package and installs it with apt. The package adds a user and the
/// program `greet`. The script needs root and a Debian image, but no network.
pub const INSTALL_A_PACKAGE: &str = r#"set -e; mkdir -p /srv/repository/greet/DEBIAN /srv/repository/greet/usr/bin; cd /srv/repository
    printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: a <a@example.com>\nDescription: a\n' >greet/DEBIAN/control
    printf '#!/bin/sh\nuseradd --system --user-group greeter\n' >greet/DEBIAN/postinst
    printf '#!/bin/sh\necho hello\n' >greet/usr/bin/greet
    chmod +x greet/DEBIAN/postinst greet/usr/bin/greet
    dpkg-deb -Znone --build greet
    (cat greet/DEBIAN/control; echo Filename: greet.deb; echo Size: $(wc -c <greet.deb); echo SHA256: $(sha256sum <greet.deb | cut -c-64)) >Packages
    rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] file:/srv/repository ./' >/etc/apt/sources.list
    apt-get update -qq; apt-get install -qq greet"#;
