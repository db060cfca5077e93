//! A mock internet, in namespaces of one thread's own that have no route out. It notes all that reaches it.
//!
//! | Name | Address |
//! |---|---|
//! | `api.test`, `open.test`, `impostor.test`, `forbidden-front.test`, `*.wild.test` | [`SERVER`] |
//! | `filed.test`, in the hosts file alone | [`SERVER`] |
//! | `six.test` | [`SERVER_V6`] |
//! | `private`, `mapped`, `loopback`, `mixed` and `rebind`, below `wild.test` | What their names say |
//! | `missing.wild.test` | None |
//! | Any other | [`FORBIDDEN`] |
//!
//! Every address has the same servers: echo on 7, a sink on 9, a GiB on 19, a greeting on 22, HTTP on 80, HTTPS on 443 and
//! 8443, an abrupt HTTPS on 444, and a proxy on 3128. The certificate is not for `impostor.test`.

mod resolver;
mod servers;
mod web;

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::sched::{CloneFlags, unshare};
use sandboxd_proto::v1::{CreateRunRequest, Egress};
use tempfile::TempDir;
use tokio::sync::Notify;

use crate::{Client, Daemon, Outcome, TestRun, argv, isolate_network, scratch_dir};

pub const SERVER: &str = "192.0.2.10";
pub const SERVER_V6: &str = "2001:db8::10";
pub const FORBIDDEN: &str = "198.51.100.66";
pub const FORBIDDEN_V6: &str = "2001:db8:bad::66";
const RESOLVER: &str = "192.0.2.53";

/// What the web servers accept, as a bearer token or as a password.
pub const TOKEN: &str = "real-token-0123456789/abcdefghij";
/// Helps Python programs in a Run to reach all this.
pub const NET_PY: &str = include_str!("net.py");

const ADD_ADDRESSES: &str = "
import fcntl, socket, struct, sys
for index, address in enumerate(sys.argv[1:]):
    if ':' in address:
        fcntl.ioctl(socket.socket(socket.AF_INET6), 0x8916, socket.inet_pton(socket.AF_INET6, address) + struct.pack('Ii', 128, 1))
    else:
        fcntl.ioctl(socket.socket(), 0x8916, struct.pack('16sH2x4s16x', b'lo:%d' % index, socket.AF_INET, socket.inet_aton(address)))";

/// Something that reached a server.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub at: IpAddr,
    pub port: u16,
    /// `connection`, `datagram`, `query NAME`, `hello NAME`, or a request's first line and headers.
    pub what: String,
}

struct Shared {
    dir: TempDir,
    seen: Mutex<Vec<Sighting>>,
    release: Notify,
}

impl Shared {
    fn note(&self, at: std::net::SocketAddr, what: impl Into<String>) {
        self.seen.lock().unwrap().push(Sighting {
            at: at.ip().to_canonical(),
            port: at.port(),
            what: what.into(),
        });
    }
}

pub struct Internet {
    shared: Arc<Shared>,
    /// Its own threads, so that a test may block.
    runtime: Option<tokio::runtime::Runtime>,
}

impl Internet {
    /// Moves this thread into it, with all that it starts from now on.
    pub fn start() -> Self {
        isolate_network();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let shared = Arc::new(Shared { dir: scratch_dir(), seen: Mutex::default(), release: Notify::new() });
        let cover_etc = format!(
            "mount --make-rslave / && mkdir upper work files && mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work etc /etc &&
             rm -f /etc/hosts /etc/resolv.conf && sed -i 's/^hosts:.*/hosts: files dns/' /etc/nsswitch.conf &&
             echo 'nameserver {RESOLVER}' >/etc/resolv.conf && echo '{SERVER} filed.test' >/etc/hosts &&
             python3 -Sc \"$0\" {RESOLVER} {SERVER} {SERVER_V6} {FORBIDDEN} {FORBIDDEN_V6}"
        );
        assert!(
            Command::new("sh")
                .args(["-c", &cover_etc, ADD_ADDRESSES])
                .current_dir(&shared.dir)
                .status()
                .unwrap()
                .success()
        );
        fs::write(shared.dir.path().join("token"), format!("{TOKEN}\n")).unwrap();

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let entered = runtime.enter();
        resolver::start(&shared);
        servers::start(&shared);
        drop(entered);
        Self { shared, runtime: Some(runtime) }
    }

    /// It has `ca.pem`, the `token`, and the `files` that are served below /files.
    pub fn path(&self, name: &str) -> PathBuf {
        self.shared.dir.path().join(name)
    }

    /// One that may reach [`SERVER`] and [`SERVER_V6`], and has the secret `TOKEN` for `api.test`.
    pub fn daemon(&self, config: &str) -> Daemon {
        Daemon::with_config(&self.config(config))
    }

    pub fn config(&self, config: &str) -> String {
        let (ca, token) = (self.path("ca.pem"), self.path("token"));
        format!(
            "egress.internal_networks = ['192.0.2.0/24', '2001:db8::/48']\negress.ca_file = {ca:?}\n\
             secrets.TOKEN.file = {token:?}\nsecrets.TOKEN.hosts = ['api.test']\n{config}"
        )
    }

    /// A Run that has `net.py` and `ca.pem`.
    pub async fn run(&self, client: Client, request: CreateRunRequest) -> TestRun {
        let run = client.create(request).await.unwrap();
        run.write("net.py", NET_PY).await.unwrap();
        run.write("ca.pem", fs::read(self.path("ca.pem")).unwrap()).await.unwrap();
        run
    }

    /// All since the last time.
    pub fn take_seen(&self) -> Vec<Sighting> {
        std::mem::take(&mut self.shared.seen.lock().unwrap())
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        // On another thread, because this one may be async. Its tasks hold the folder, so they must be gone.
        let runtime = self.runtime.take();
        std::thread::spawn(move || drop(runtime)).join().unwrap();
    }
}

pub fn allowing(rules: &[&str]) -> CreateRunRequest {
    let allow = rules.iter().map(ToString::to_string).collect();
    CreateRunRequest { egress: Some(Egress { allow, ..Default::default() }), ..Default::default() }
}

impl TestRun {
    /// Runs a Python program that has all of `net.py`.
    pub async fn net(&self, program: &str) -> Outcome {
        self.exec(net_program(program)).await
    }
}

pub fn net_program(program: &str) -> sandboxd_proto::v1::Command {
    argv(&["python3", "-uBc", &format!("from net import *\n{program}")])
}
