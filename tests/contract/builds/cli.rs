//! Tests of the commands `image build`, `image commit` and `image export`. The SDK's tests have the table of
//! `.dockerignore` patterns, which they run through both the SDK and the command line.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use sandboxd_tests::images::{ImageWorkspace, assert_success, request_for_image};
use sandboxd_tests::*;

/// A daemon that has the image `shell`, and a workspace with the empty folder `context`.
struct Setup {
    daemon: Daemon,
    workspace: ImageWorkspace,
}

impl Setup {
    fn start() -> Self {
        let daemon = Daemon::with_config("profiles.default.allow_build = true");
        let workspace = ImageWorkspace::create();
        workspace.import(&daemon, "shell", "shell()");
        workspace.sh("mkdir context");
        Self { daemon, workspace }
    }

    /// Returns the command that builds the image `app` from `dockerfile`.
    fn build(&self, dockerfile: &str, flags: &[&str]) -> Command {
        fs::write(self.workspace.path("context/Dockerfile"), dockerfile).unwrap();
        let mut command = self.daemon.cli(&["build", "--backend", "jail", "-t", "app", "context"]);
        command.args(flags).current_dir(self.workspace.path("."));
        command
    }

    /// Returns a command like `command` for a user who is not root, and who owns the workspace.
    fn as_user(&self, command: &Command) -> Command {
        const USER: u32 = 54004;
        // The user may have no access to the folder in which the program was built.
        self.workspace.sh(&format!("cp -n {} sandboxd; chown -R {USER} .", sandboxd().display()));
        let mut copy = self.workspace.command("./sandboxd");
        copy.args(command.get_args()).env("SANDBOXD_ADDRESS", self.daemon.path("socket"));
        copy.uid(USER).gid(SOCKET_GID);
        copy
    }

    /// Returns a command like `command` that starts a private daemon on the stopped daemon's state.
    fn with_private_daemon(&self, command: &Command) -> Command {
        self.daemon.configure(&format!("state_dir = {:?}", self.daemon.path("state")));
        let mut copy = without_daemon(sandboxd());
        copy.args(command.get_args()).arg("--config").arg(self.daemon.path("config.toml"));
        copy.current_dir(self.workspace.path("."));
        copy
    }
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
fn error_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]), "{output:?}");
    stderr(&output)
}

#[tokio::test]
async fn a_build_prints_its_progress_on_stderr_and_its_result_on_stdout() {
    let setup = Setup::start();
    setup
        .workspace
        .sh("echo canary >outside; cd context; echo kept >tool; chmod 4751 tool; ln -s ../outside link
         echo hidden >secret; echo secret >.dockerignore");
    let dockerfile = "FROM shell AS first\nARG A B C=default\nCOPY . /app\nRUN printf %s \"$A $B $C\"\n\
                      LABEL k=v\nEXPOSE 80\nVOLUME /data\nFROM absent";
    let flags = ["--target=first", "--build-arg=A=1", "--build-arg=B", "--build-arg=C"];
    let build = || setup.build(dockerfile, &flags).env("B", "2").env_remove("C").output().unwrap();
    let (first, second) = (build(), build());
    let progress = stderr(&first);
    assert!(progress.contains("] COPY . /app\n") && progress.contains("\n1 2 default\n"), "{progress}");
    assert!(stderr(&second).contains("] COPY . /app (cached)\n"), "{second:?}");

    let image: serde_json::Value = serde_json::from_str(&setup.daemon.image(&["inspect", "app"])).unwrap();
    assert_eq!(assert_success(second), format!("app:latest@{}", image["digest"].as_str().unwrap()));
    let fields = ["tenant", "labels", "exposed_ports", "volumes"].map(|key| image[key].to_string());
    assert_eq!(fields.join(" "), r#""" {"k":"v"} ["80/tcp"] ["/data"]"#);
    let run = setup.daemon.client().create(request_for_image("app")).await.unwrap();
    let files = run.sh("cd /app; ls; stat -c '%a %u' tool; readlink link; test ! -e link").await;
    assert_eq!(files, "Dockerfile\nlink\ntool\n4751 0\n../outside");
}

#[test]
fn an_error_names_the_flag_or_the_line_and_a_quiet_build_shows_only_the_failed_steps_output() {
    let setup = Setup::start();
    let failed =
        error_of(&mut setup.build("FROM shell\nRUN echo $((6*7))\n\nRUN echo $((7*8)); exit 3", &["-q"]));
    assert!(failed.starts_with("56\nsandboxd: context/Dockerfile:4: RUN echo"), "{failed}");
    assert_eq!(failed.matches("56").count(), 1, "{failed}");

    for (dockerfile, expected) in [
        ("FROM shell\nCOPY ../outside /", ".dockerignore lists, and `..` cannot leave"),
        ("FROM shell\nUSER absent\nRUN true", "RUN true: there is no user"),
        ("FROM scratch\nRUN echo", "`scratch` has none"),
    ] {
        let error = error_of(&mut setup.build(dockerfile, &["-q"]));
        assert!(error.contains(expected), "{error}");
    }
    let flag = stderr(&setup.build("FROM shell", &["--progress=plain"]).output().unwrap());
    assert!(flag.contains("as plain text"), "{flag}");

    // Each of these is refused long before the context could be sent.
    setup.workspace.sh("truncate -s 1T context/large");
    for (dockerfile, flags, expected) in [
        ("FROM shell\nFETCH it", &[][..], "context/Dockerfile:2: "),
        ("FROM shell\nFETCH it", &["--dry-run"], "context/Dockerfile:2: "),
        ("FROM shell", &["--target=absent"], "--target: "),
        ("FROM shell", &["--timeout=0"], "--timeout: "),
        ("FROM shell", &["--allow=a b"], "--allow: "),
        ("FROM shell", &["--secret=id=a,src=b"], "--secret: Docker's "),
        ("FROM shell", &["--file=absent"], "read absent: "),
    ] {
        let error = error_of(&mut setup.build(dockerfile, flags));
        assert!(error.starts_with(&format!("sandboxd: {expected}")), "{error}");
    }
    let stdin = File::open(setup.workspace.path("context/Dockerfile")).unwrap();
    let mut dry_run = setup.build("FROM shell\nRUN false", &["--dry-run", "-f", "-"]);
    assert_eq!(assert_success(dry_run.stdin(stdin).output().unwrap()), "");
    assert_eq!(setup.daemon.image(&["ls", "-q"]), "shell:latest");
}

#[test]
fn an_unreadable_file_fails_the_build_unless_it_is_ignored_and_the_image_belongs_to_the_tenant() {
    let setup = Setup::start();
    setup.workspace.sh("cd context; mkdir -p open shut; touch open/file; chmod 0 open/file shut");
    let mut build = setup.as_user(&setup.build("FROM scratch\nCOPY . /", &["-q"]));
    for name in ["open/file", "shut"] {
        let error = error_of(&mut build);
        assert!(error.contains(&format!("read context: {name:?}: Permission denied")), "{error}");
        setup
            .workspace
            .sh(&format!("echo {name} >>context/.dockerignore; echo '!open/x' >>context/.dockerignore"));
    }
    assert_success(build.output().unwrap());

    let listing = setup.daemon.image(&["ls"]);
    let last_cells: Vec<_> = listing.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    let ["TENANT", tenant, "-"] = last_cells[..] else { panic!("{listing}") };
    setup.daemon.image_error(&["inspect", "app"]);
    setup.daemon.image(&["rm", "--tenant", tenant, "app"]);
    assert!(!setup.daemon.image(&["ls"]).contains("TENANT"));
}

#[test]
fn a_steps_output_cannot_control_the_terminal_and_an_export_is_not_written_to_it() {
    let setup = Setup::start();
    let on_terminal = |command: Command| {
        let mut python = setup.workspace.command("python3");
        python
            .args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"])
            .arg(sandboxd())
            .args(command.get_args());
        assert_success(python.env("SANDBOXD_ADDRESS", setup.daemon.path("socket")).output().unwrap())
    };
    let screen = on_terminal(setup.build("FROM shell\nRUN printf 'a\\033]0;title\\007b' # \x1b[2J", &[]));
    assert!(
        screen.contains("\nab\r\n") && !screen.contains("\x1b]") && !screen.contains("\x1b[2J"),
        "{screen:?}"
    );
    for path in ["-", "/dev/stdout"] {
        let screen = on_terminal(setup.daemon.cli(&["image", "export", "shell", path]));
        assert!(screen.contains("is a terminal") && screen.len() < 200, "{screen:?}");
    }
}

#[tokio::test]
async fn ctrl_c_cancels_a_build_and_a_private_daemon_builds_and_exports() {
    let mut setup = Setup::start();
    let interrupt = |mut command: Command| {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut progress = BufReader::new(child.stderr.take().unwrap());
        assert!(progress.by_ref().lines().any(|line| line.unwrap() == "started"));
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(130), "{:?}", std::io::read_to_string(progress));
    };
    let endless = "FROM shell\nRUN echo started; sleep 600";
    interrupt(setup.build(endless, &[]));
    let runs = setup.daemon.path("state/runs");
    eventually("the step's Run is gone", async || fs::read_dir(&runs).unwrap().count() == 0).await;

    setup.daemon.stop();
    interrupt(setup.with_private_daemon(&setup.build(endless, &[])));
    for command in [
        setup.build("FROM shell\nRUN touch /built", &[]),
        setup.daemon.cli(&["image", "export", "app", "app.tar"]),
    ] {
        assert_success(setup.with_private_daemon(&command).output().unwrap());
    }
    setup.daemon.restart();
    assert_eq!(setup.daemon.image(&["ls", "-q"]), "app:latest\nshell:latest");
    setup.workspace.sh("tar -tf app.tar index.json");
}

#[tokio::test]
async fn a_committed_run_is_exported_and_a_failed_export_loses_no_file() {
    let Setup { daemon, workspace } = Setup::start();
    let request = CreateRunRequest { name: "dev".into(), ..request_for_image("shell") };
    daemon.client().create(request).await.unwrap().sh("echo saved >/workspace/note").await;
    assert!(daemon.image(&["commit", "dev", "saved"]).starts_with("saved:latest@sha256:"));

    workspace.sh("mkdir out; echo old >out/a.tar; chmod 600 out/a.tar");
    let path = workspace.path("out/a.tar").display().to_string();
    for (name, path) in
        [("absent", &path[..]), ("absent", &format!("{path}.new")), ("saved", &format!("{path}/"))]
    {
        daemon.image_error(&["export", name, path]);
    }
    let error = daemon.image_error(&["export", "saved", &format!("{path}.absent/x")]);
    assert!(error.contains(".absent/x: No such file or directory"), "{error}");
    assert_eq!(workspace.sh("ls -A out; cat out/a.tar"), "a.tar\nold");
    daemon.image(&["export", "saved", &path]);
    assert_eq!(workspace.sh("ls -A out; stat -c %a out/a.tar"), "a.tar\n600");

    let mut export = daemon.cli(&["image", "export", "saved", "-"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut import = daemon.cli(&["image", "import", "-", "copy"]);
    assert_success(import.stdin(export.stdout.take().unwrap()).output().unwrap());
    assert!(export.wait().unwrap().success());
    let copy = daemon.client().create(request_for_image("copy")).await.unwrap();
    assert_eq!(copy.sh("cat /workspace/note").await, "saved");
}
