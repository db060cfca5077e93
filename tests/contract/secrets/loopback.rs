//! Tests of secrets that are bound to a server on the host's loopback, which a Run reaches through a host
//! port.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use sandboxd_tests::internet::TOKEN;
use sandboxd_tests::*;

const CLIENT: &str = "import os, urllib.request as r
def get(url, **headers):
    try: return r.urlopen(r.Request(url, headers={'Authorization': os.environ['TOKEN'], **headers})).read().decode()
    except r.HTTPError as error: return error.code
    except OSError: return 'failed'
";

/// A running `loopback.py`.
struct Mock(Child, BufReader<ChildStdout>);

impl Mock {
    fn start(arguments: &str) -> Self {
        let mut command = Command::new("python3");
        command.args(["-c", include_str!("loopback.py")]).args(arguments.split(' '));
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut output, mut line) = (BufReader::new(process.stdout.take().unwrap()), String::new());
        output.read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self(process, output)
    }

    /// Stops the mock. Returns how many requests it has received, and how many of them had the real token.
    fn stop(mut self) -> (usize, usize) {
        let mut received = String::new();
        self.0.kill().unwrap();
        self.1.read_to_string(&mut received).unwrap();
        (received.lines().count(), received.matches(TOKEN).count())
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

async fn get(run: &TestRun, arguments: &str) -> String {
    run.python(&format!("{CLIENT}print(get({arguments}))")).await
}

#[tokio::test]
async fn an_operators_secret_reaches_only_its_port_and_only_a_trusted_users_server() {
    isolate_network();
    let dir = scratch_dir();
    fs::write(dir.path().join("token"), TOKEN).unwrap();
    let certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock -keyout key \
        -out cert -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false && cat key cert >both";
    assert!(Command::new("sh").args(["-c", certify]).current_dir(&dir).output().unwrap().status.success());
    let folder = dir.path().display();
    let daemon = Daemon::with_config(&format!(
        "egress.ca_file = '{folder}/cert'\n\
         secrets.TOKEN = {{ file = '{folder}/token', hosts = ['localhost:8001', '127.0.0.1:8002'], server_user = 1000 }}\n\
         profiles.default.secrets = ['TOKEN']\nprofiles.default.host_ports = [8001, 8002, 8003]"
    ));
    let (run, masked) = (daemon.run().await, "*".repeat(TOKEN.len()));
    for (mock, request, answer, received) in [
        ("127.0.0.1 8001 0", "'http://localhost:8001/'", &masked[..], (1, 1)),
        ("::1 8001 1000", "'http://127.0.0.1:8001/'", &masked, (1, 1)),
        (":: 8002 1000", "'http://localhost:8002/'", &masked, (1, 1)),
        (&format!("127.0.0.1 8001 0 {folder}/both"), "'https://localhost:8001/'", &masked, (1, 1)),
        (&format!("127.0.0.1 8001 0 {folder}/both"), "'https://127.0.0.1:8001/'", "failed", (0, 0)),
        (&format!("127.0.0.1 8001 1001 {folder}/both"), "'https://localhost:8001/'", "403", (0, 0)),
        ("127.0.0.1 8001 1001", "'http://localhost:8001/'", "403", (0, 0)),
        ("127.0.0.1 8001 0", "'http://localhost:8001/', Host='example.com'", "403", (0, 0)),
        ("::1 8002 0", "'http://localhost:8002/'", "sandboxd_placeholder_", (1, 0)),
        (
            "127.0.0.1 8003 0",
            "'http://localhost:8003/', Host='localhost:8001'",
            "sandboxd_placeholder_",
            (1, 0),
        ),
    ] {
        let server = Mock::start(mock);
        let got = get(&run, request).await;
        assert!(got.starts_with(answer), "{mock} {request}: {got}");
        assert_eq!(server.stop(), received, "{mock} {request}");
    }
}

#[test]
fn a_callers_secret_reaches_its_port_and_must_name_one() {
    isolate_network();
    let (daemon, mock) = (Daemon::start(), Mock::start("127.0.0.1 8001 1001"));
    let run = |secret: &str| {
        let program = format!("{CLIENT}print(get('http://localhost:8001/'))");
        let arguments = ["run", "--host-port=8001", "--secret", secret, "--", "python3", "-c", &program];
        let output = daemon.cli(&arguments).env("TOKEN", TOKEN).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_eq!(run("TOKEN@localhost:8001").trim(), "*".repeat(TOKEN.len()));
    for secret in ["TOKEN@localhost", "TOKEN@127.0.0.1:*", "TOKEN@http://[::1]/"] {
        assert!(run(secret).contains("name the port"), "{secret}");
    }
    assert_eq!(mock.stop(), (1, 1));
}
