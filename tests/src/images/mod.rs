//! A folder in which a test makes images, and the registries that it serves them from.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use tempfile::TempDir;

use crate::remote::Authority;
use crate::{CreateRunRequest, Daemon, eventually, isolate_network, scratch_dir};

pub const REGISTRY: &str = "127.0.0.1:5000";
pub const PASSWORD: &str = "open-sesame";
/// For that password.
const HTPASSWD: &str = "alice:$2b$04$abcdefghijklmnopqrstuuXcjcm5avyCiJoD2uS24xa2lb6fjMB3G";

/// It has `forge.py` and `survey.c`.
pub struct Workshop(TempDir);

/// It is killed when this is dropped.
pub struct Server(Child);

pub fn on(image: &str) -> CreateRunRequest {
    CreateRunRequest { image: image.into(), ..Default::default() }
}

impl Workshop {
    pub fn open() -> Self {
        let workshop = Self(scratch_dir());
        fs::write(workshop.path("forge.py"), include_str!("forge.py")).unwrap();
        fs::write(workshop.path("survey.c"), include_str!("survey.c")).unwrap();
        workshop
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        succeeded(self.command("sh").args(["-ec", script]).output().unwrap())
    }

    #[track_caller]
    pub fn forge(&self, program: &str) -> String {
        succeeded(self.python(program).output().unwrap())
    }

    /// Imports the archive that a Python expression gives. Returns the name with its digest.
    #[track_caller]
    pub fn import(&self, daemon: &Daemon, name: &str, archive: &str) -> String {
        self.forge(&format!("save({archive})"));
        daemon.image(&["import", self.path("image.tar").to_str().unwrap(), name])
    }

    /// Moves this thread into a network namespace of its own. Returns the digest of the first of `tags` too.
    pub fn mock_registry(&self, tags: &str) -> (Server, String) {
        isolate_network();
        let mut python = self.python(&format!("serve({tags})"));
        let (mut server, mut digest) =
            (Server(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()), String::new());
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut digest).unwrap();
        (server, digest.trim().into())
    }

    /// What the mock has been asked, one line each.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.path("requests")).unwrap_or_default()
    }

    /// Debian's, with TLS and the user `alice`.
    pub async fn real_registry(&self, authority: &Authority) -> Server {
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
        let server = Server(command.args(["serve", "registry.yml"]).stderr(Stdio::null()).spawn().unwrap());
        eventually("the registry listens", async || TcpStream::connect(REGISTRY).is_ok()).await;
        server
    }

    fn python(&self, program: &str) -> Command {
        let mut command = self.command("python3");
        command.args(["-Bc", &format!("from forge import *\n{program}")]);
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Daemon {
    /// Runs `sandboxd image`, which must succeed.
    #[track_caller]
    pub fn image(&self, arguments: &[&str]) -> String {
        succeeded(self.cli(&["image"]).args(arguments).output().unwrap())
    }

    /// The same, but it must fail. Returns why.
    #[track_caller]
    pub fn image_error(&self, arguments: &[&str]) -> String {
        let output = self.cli(&["image"]).args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// How many entries one folder of its library has: `names`, `trees` or `work`.
    pub fn stored(&self, folder: &str) -> usize {
        fs::read_dir(self.path("state/library").join(folder)).map_or(0, Iterator::count)
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// For root in a Debian with no network: builds a package that adds a user and the program `greet`, and installs it.
pub const INSTALL_A_PACKAGE: &str = r#"set -e; mkdir -p /srv/repository/greet/DEBIAN /srv/repository/greet/usr/bin; cd /srv/repository
    printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: a <a@example.com>\nDescription: a\n' >greet/DEBIAN/control
    printf '#!/bin/sh\nuseradd --system --user-group greeter\n' >greet/DEBIAN/postinst
    printf '#!/bin/sh\necho hello\n' >greet/usr/bin/greet
    chmod +x greet/DEBIAN/postinst greet/usr/bin/greet
    dpkg-deb -Znone --build greet
    (cat greet/DEBIAN/control; echo Filename: greet.deb; echo Size: $(wc -c <greet.deb); echo SHA256: $(sha256sum <greet.deb | cut -c-64)) >Packages
    rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] file:/srv/repository ./' >/etc/apt/sources.list
    apt-get update -qq; apt-get install -qq greet"#;
