//! The baselines with which sandboxd is compared: a plain process, bubblewrap, runc and gVisor.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};

use sandboxd_tests::scratch_dir;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Returns a command that runs with no sandbox.
pub fn bare(argv: &[&str]) -> Command {
    let mut command = Command::new(argv[0]);
    // Cargo's library path would slow down the dynamic loader for the baselines, but not for a call in a Run.
    command.args(&argv[1..]).env_remove("LD_LIBRARY_PATH").stdin(Stdio::null());
    command
}

pub fn bubblewrap() -> Command {
    bare(&Vec::from_iter("bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev /bin/true".split(' ')))
}

pub fn run_checked(mut command: Command) {
    assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
}

/// An OCI bundle with runc's default configuration. Like the `host` image it has the host's /usr, and it may
/// have a host folder as /workspace.
pub struct Bundle(TempDir);

impl Bundle {
    pub fn new(argv: &[&str], workspace: Option<&Path>) -> Self {
        let bundle = Self(scratch_dir());
        for name in ["usr", "tmp", "workspace"] {
            fs::create_dir_all(bundle.path("rootfs").join(name)).unwrap();
        }
        for name in ["bin", "lib", "lib64"] {
            symlink(format!("usr/{name}"), bundle.path("rootfs").join(name)).unwrap();
        }
        run_checked(bundle.command(&["runc", "spec"]));
        let mut config: Value =
            serde_json::from_slice(&fs::read(bundle.path("config.json")).unwrap()).unwrap();
        config["process"]["terminal"] = json!(false);
        config["process"]["args"] = json!(argv);
        config["process"]["cwd"] = json!("/workspace");
        let bind = |source: &Path, target: &str, mode: &str| json!({"destination": target, "type": "bind", "source": source, "options": ["rbind", mode]});
        let mounts = config["mounts"].as_array_mut().unwrap();
        mounts.push(bind("/usr".as_ref(), "/usr", "ro"));
        mounts.extend(workspace.map(|folder| bind(folder, "/workspace", "rw")));
        fs::write(bundle.path("config.json"), config.to_string()).unwrap();
        bundle
    }

    /// Makes /workspace an overlay on its host folder, as the root filesystem of a Docker container is.
    pub fn with_overlay(self) -> Self {
        let mut config: Value = serde_json::from_slice(&fs::read(self.path("config.json")).unwrap()).unwrap();
        let workspace = config["mounts"].as_array_mut().unwrap().last_mut().unwrap();
        let mut options = vec![format!("lowerdir={}", workspace["source"].as_str().unwrap())];
        for name in ["upperdir", "workdir"] {
            fs::create_dir(self.path(name)).unwrap();
            options.push(format!("{name}={}", self.path(name).display()));
        }
        *workspace =
            json!({"destination": "/workspace", "type": "overlay", "source": "overlay", "options": options});
        fs::write(self.path("config.json"), config.to_string()).unwrap();
        self
    }

    pub fn runc(&self) -> Command {
        self.command(&["runc", "--root=state", "run", &format!("bench-{}", process::id())])
    }

    pub fn gvisor(&self) -> Command {
        let (root, id) =
            (format!("--root={}", self.path("state").display()), format!("bench-{}", process::id()));
        self.command(&["runsc", &root, "--network=none", "--ignore-cgroups", "run", &id])
    }

    fn command(&self, argv: &[&str]) -> Command {
        let mut command = bare(argv);
        command.current_dir(&self.0);
        command
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}
