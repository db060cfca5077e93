//! Tests of shell sessions. A session must save a script's directory and variables however the script ends,
//! or else tell the next call that it could not.

use sandboxd_tests::*;

async fn in_session(run: &TestRun, shell_name: &str, script: &str) -> Outcome {
    run.exec(Command { session: shell_name.into(), ..argv(&[shell_name, "-c", script]) }).await
}

#[tokio::test]
async fn a_script_with_its_own_trap_or_an_exec_still_leaves_its_state() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let scripts = [
        ("trap 'echo bye' EXIT", 0, "bye"),
        ("trap 'echo $?' EXIT; false", 1, "1"),
        ("set -eu; trap true EXIT; exit 3", 3, ""),
        ("trap - EXIT; f() { false; exit; }; f", 1, ""),
        ("trap '' 0; (cd /; exit 0); echo $(cd /; exec echo it\\'s)", 0, "it's"),
        ("false; exec echo $?", 0, "1"),
        ("exec 2>/dev/null; cat <<END\nexit\nEND", 0, "exit"),
    ];
    for shell_name in ["sh", "bash"] {
        for (index, (script, status, output)) in scripts.into_iter().enumerate() {
            let folder = format!("/tmp/{shell_name}{index}");
            let ended = in_session(
                &run,
                shell_name,
                &format!("mkdir {folder}; cd {folder}; export N={index}; {script}"),
            )
            .await;
            let seen = (ended.result.exit_code, ended.text(), String::from_utf8(ended.stderr).unwrap());
            assert_eq!(seen, (Some(status), output.into(), String::new()), "{shell_name}: {script}");
            let next = in_session(&run, shell_name, "echo $PWD $N").await;
            assert_eq!(next.success(), format!("{folder} {index}"), "{shell_name}: {script}");
        }
    }
}

#[tokio::test]
async fn after_a_script_that_could_not_save_its_state_the_next_call_is_told_and_does_not_start() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.write("traps.sh", "trap true EXIT").await.unwrap();
    for shell_name in ["sh", "bash"] {
        for script in [
            "set -e; trap true EXIT; cd /tmp; false",
            "set -e; exec 3>&1; trap true EXIT; cd /tmp; false",
            "trap true EXIT; exec 2>&1; cd /tmp; \\exit 0",
            "cd /tmp; . /workspace/traps.sh",
            "cd /tmp; e=exec; $e true",
            "cd /tmp; export A=$(seq 20000); export B=$A",
        ] {
            in_session(&run, shell_name, script).await;
            let result = in_session(&run, shell_name, "touch /tmp/started").await.result;
            assert!(
                result.message.contains("as it was before"),
                "{shell_name}: {script}: {}",
                result.message
            );
            assert_eq!(result.start_failure(), StartFailure::SessionOutdated);
            assert_eq!(in_session(&run, shell_name, "pwd; ls /tmp").await.success(), "/workspace");
        }
        assert_eq!(in_session(&run, shell_name, "cd /tmp; )").await.result.exit_code, Some(2));
        assert_eq!(in_session(&run, shell_name, "pwd").await.success(), "/workspace");
    }
}

#[tokio::test]
async fn the_advice_for_a_deleted_directory_fits_a_session() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let pwd_in = async |workdir: &str| {
        run.exec(Command { session: "sh".into(), workdir: workdir.into(), ..argv(&["pwd"]) }).await
    };
    for workdir in ["", "below"] {
        in_session(&run, "sh", "mkdir -p gone/below; cd gone; export N=1").await.success();
        // The request's own directory is missing here, and the session's is not.
        assert!(pwd_in("typo").await.result.message.contains("create that working directory"));
        assert_eq!(pwd_in("").await.success(), "/workspace/gone");

        run.sh("rm -r gone").await;
        let result = pwd_in(workdir).await.result;
        assert_eq!(result.start_failure(), StartFailure::BadWorkdir);
        for text in ["session's directory (\"/workspace/gone\"", "send the command again"] {
            assert!(result.message.contains(text), "{}", result.message);
        }
        assert_eq!(in_session(&run, "sh", "echo $PWD $N").await.success(), "/workspace 1");
    }
}
