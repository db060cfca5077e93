//! Tests of builds, commits and exports.
//!
//! - `access` covers profiles, tenants' names, the policy and approvals.
//! - `cli` covers the commands.
//! - `language` and `cache` cover what a Dockerfile means, and when a step is reused.
//! - `limits` covers caps, quotas, egress and downloads.
//! - `secrets` and `crashes` cover what must not be left in an image or on the host.
//!
//! This file has the helpers that those modules share. Hostile Dockerfiles are in the corpus.

mod access;
mod cache;
mod cli;
mod crashes;
mod language;
mod limits;
mod secrets;

use std::fs;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_tests::images::{assert_success, request_for_image};
use sandboxd_tests::*;
use tonic::{Code, Status, Streaming};

use self::build_image_request::Start;
use self::build_image_response::Event;

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const CAROL: u32 = 1003;
/// The config that lets everyone build, puts Alice and Bob in the tenant `acme`, and leaves Carol in her own.
const TENANTS: &str =
    "users.1001.tenant = 'acme'\nusers.1002.tenant = 'acme'\nprofiles.default.allow_build = true\n";

/// Starts a daemon that has the image `shell`. See [`import_base`].
async fn daemon_with_base(config: &str) -> Daemon {
    let daemon = Daemon::with_config(config);
    import_base(&daemon, "shell").await;
    daemon
}

/// Imports an image with all of BusyBox's programs in `/bin`, a `/tmp`, and the users `root` and `app`
/// (1500).
async fn import_base(daemon: &Daemon, name: &str) {
    use import_image_request::{Part, Start};
    let script = r#"mkdir bin etc root; mkdir -m 1777 tmp; cp "$(command -v busybox)" bin
        for name in $(busybox --list); do test -e bin/$name || echo /bin/$name; done | xargs python3 -Sc \
            'import os, sys; [os.symlink("busybox", "." + path) for path in sys.argv[1:]]'
        printf 'root:x:0:0::/root:/bin/sh\napp:x:1500:1500::/tmp:/bin/sh\n' >etc/passwd
        printf 'root:x:0:\napp:x:1500:\n' >etc/group; tar -c ."#;
    let dir = scratch_dir();
    let archive = std::process::Command::new("sh").args(["-ec", script]).current_dir(&dir).output().unwrap();
    assert!(archive.status.success(), "{}", String::from_utf8_lossy(&archive.stderr));
    let mut parts = vec![Part::Start(Start { name: name.into() })];
    parts.extend(archive.stdout.chunks(1 << 20).map(|chunk| Part::Data(Bytes::copy_from_slice(chunk))));
    parts.push(Part::Finish(Finish {}));
    let requests = stream::iter(parts).map(|part| ImportImageRequest { part: Some(part) });
    daemon.client().images().import_image(requests).await.unwrap();
}

/// A request to build the image `built`. Its steps run in jails unless a test asks for the backend under
/// test, because on a microVM each step has to boot a new template.
#[derive(Clone)]
struct Build {
    start: Start,
    files: Vec<(String, Vec<u8>)>,
}

/// All that a build has reported.
struct Built {
    /// A dry run gives an empty image.
    result: Result<Image, Status>,
    steps: Vec<BuildStep>,
    output: String,
    warnings: Vec<String>,
}

impl Build {
    fn new(dockerfile: impl AsRef<[u8]>) -> Self {
        let dockerfile = Bytes::copy_from_slice(dockerfile.as_ref());
        let backend = Backend::Jail.into();
        // Small caps keep a microVM quick to boot, and let many tests run at once.
        let caps = Caps {
            cpus: Some(1.0),
            memory_bytes: Some(512 * MIB),
            disk_bytes: Some(1024 * MIB),
            pids: Some(256),
        };
        let start =
            Start { name: "built".into(), dockerfile, backend, caps: Some(caps), ..Default::default() };
        Self { start, files: Vec::new() }
    }

    fn on_backend_under_test(self) -> Self {
        self.with(|start| start.set_backend(if on_microvm() { Backend::Microvm } else { Backend::Jail }))
    }

    fn name(self, name: &str) -> Self {
        self.with(|start| start.name = name.into())
    }

    /// Adds a file with mode 0644 to the context.
    fn file(mut self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.files.push((path.into(), content.as_ref().into()));
        self
    }

    fn allow(self, rules: &[&str]) -> Self {
        let allow = rules.iter().map(ToString::to_string).collect();
        self.with(|start| start.egress = Some(Egress { allow, ..Default::default() }))
    }

    fn with(mut self, change: impl FnOnce(&mut Start)) -> Self {
        change(&mut self.start);
        self
    }

    /// Sends the request, and returns the stream of responses.
    async fn send(&self, client: &Client) -> Result<Streaming<BuildImageResponse>, Status> {
        use build_image_request::Part;
        let mut archive = tar::Builder::new(Vec::new());
        for (path, content) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            archive.append_data(&mut header, path, &content[..]).unwrap();
        }
        let archive = archive.into_inner().unwrap();
        let mut parts = vec![Part::Start(self.start.clone())];
        parts.extend(archive.chunks(1 << 20).map(|chunk| Part::Data(Bytes::copy_from_slice(chunk))));
        parts.push(Part::Finish(Finish {}));
        let requests = stream::iter(parts).map(|part| BuildImageRequest { part: Some(part) });
        Ok(client.images().build_image(requests).await?.into_inner())
    }

    /// Starts the build, and returns once one of its steps has printed something.
    async fn run_until_output(&self, client: &Client) -> Streaming<BuildImageResponse> {
        let mut responses = self.send(client).await.unwrap();
        while !matches!(responses.message().await.unwrap().unwrap().event, Some(Event::Output(_))) {}
        responses
    }

    async fn run(&self, client: &Client) -> Built {
        Built::read(self.send(client).await).await
    }
}

impl Built {
    async fn read(responses: Result<Streaming<BuildImageResponse>, Status>) -> Self {
        let (mut image, mut steps, mut output, mut warnings) = Default::default();
        let read = async {
            let mut responses = responses?;
            while let Some(response) = responses.message().await? {
                match response.event.unwrap() {
                    Event::Step(step) => Vec::push(&mut steps, step),
                    Event::Output(data) => String::push_str(&mut output, &String::from_utf8_lossy(&data)),
                    Event::Warning(warning) => Vec::push(&mut warnings, warning),
                    Event::Image(built) => image = built,
                }
            }
            Ok(())
        };
        let ended: Result<(), Status> = read.await;
        Self { result: ended.map(|()| image), steps, output, warnings }
    }

    /// Asserts that the build succeeded, and returns its image.
    #[track_caller]
    fn success(&self) -> Image {
        self.result.clone().unwrap_or_else(|status| panic!("{status}\n{}", self.output))
    }

    /// Asserts that the instruction on `line` failed, and that the error has `text` in it.
    #[track_caller]
    fn assert_failed_at(&self, line: u32, text: &str) {
        let status = assert_refused(self.result.clone(), Code::FailedPrecondition, "BUILD_STEP_FAILED");
        assert!(
            error_detail(&status, "line") == line.to_string() && status.message().contains(text),
            "{status}"
        );
    }
}

/// Runs a script as root in a new jail of `image`, and returns its stdout.
async fn sh_in(client: &Client, image: &str, script: &str) -> String {
    let request = CreateRunRequest { backend: Backend::Jail.into(), ..request_for_image(image) };
    let run = client.create(request).await.unwrap();
    let output = run.sh_as("root", script).await;
    run.destroy().await.unwrap();
    output
}

async fn commit(run: &TestRun, name: &str) -> Result<Image, Status> {
    let request = CommitImageRequest { run_id: run.id.clone(), name: name.into() };
    Ok(run.client.images().commit_image(request).await?.into_inner().image.unwrap())
}

async fn export(client: &Client, name: &str) -> Result<Vec<u8>, Status> {
    let request = ExportImageRequest { name: name.into(), ..Default::default() };
    client
        .images()
        .export_image(request)
        .await?
        .into_inner()
        .map_ok(|piece| piece.data.to_vec())
        .try_concat()
        .await
}

/// Writes a policy that permits everything and has `rules` too. Returns the config line that selects it.
fn policy_config(daemon: &Daemon, rules: &str) -> String {
    fs::write(daemon.path("policy.cedar"), format!("permit(principal, action, resource);\n{rules}")).unwrap();
    format!("policy.file = {:?}\n", daemon.path("policy.cedar"))
}
