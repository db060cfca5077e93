//! Tests of the commands that need no daemon and no privileges. Each test runs the built `sandboxd` binary.

use std::process::Command;

/// Runs `sandboxd` with a daemon address that does not exist. Returns whether the command succeeded, and its
/// stdout followed by its stderr.
fn sandboxd(arguments: &[&str]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandboxd"));
    let output = command.args(arguments).env("SANDBOXD_ADDRESS", "/no/such/socket").output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn every_command_has_help_and_is_completed() {
    let (_, overview) = sandboxd(&["--help"]);
    let commands = overview.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    let names: Vec<_> = commands.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"run") && names.contains(&"doctor"), "{overview}");
    let scripts = ["bash", "zsh", "fish"].map(|shell| sandboxd(&["completions", shell]).1);
    assert!(scripts.iter().all(|script| script.contains("SANDBOXD_COMPLETE=")), "{scripts:?}");
    // This is how the scripts ask the program for its commands.
    let mut ask = Command::new(env!("CARGO_BIN_EXE_sandboxd"));
    let offered = ask.env("SANDBOXD_COMPLETE", "bash").args(["--", "sandboxd", ""]).output().unwrap().stdout;
    let offered = String::from_utf8(offered).unwrap();
    for name in names {
        let (succeeded, help) = sandboxd(&["help", name]);
        assert!(succeeded && help.contains("Usage:"), "{name}: {help}");
        assert!(offered.lines().any(|line| line == name), "{name}: {offered}");
    }
}

#[test]
fn config_check_names_the_file_the_line_and_the_nearest_key() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    std::fs::write(path, "\u{feff}[profiles.small]\r\ntimeout = '5s'\r\n").unwrap();
    assert_eq!(
        sandboxd(&["config", "check", path]),
        (true, format!("{path} is valid. Profiles: default, small\n"))
    );
    std::fs::write(path, "\u{feff}[profiles.small]\r\ntimout = '5s'\r\n").unwrap();
    let expected =
        format!("sandboxd: {path}, line 2: profiles.small.timout: unknown key; did you mean `timeout`?\n");
    assert_eq!(sandboxd(&["config", "check", "--config", path]), (false, expected));
}

#[test]
fn config_check_warns_of_private_data_with_broad_egress() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = "secrets.A = { credential = 'a', hosts = ['example.com'] }
        profiles.mounted = { mounts = ['/srv'], max.allow = ['*'] }
        profiles.secret = { secrets = ['A'], allow = ['0.0.0.0/0'] }
        profiles.narrow = { secrets = ['A'], mounts = ['/srv'], allow = ['example.com', '10.0.0.0/8'] }
        profiles.public = { allow = ['*'] }";
    std::fs::write(&file, config).unwrap();
    let (succeeded, output) = sandboxd(&["config", "check", file.path().to_str().unwrap()]);
    let warned =
        output.lines().filter_map(|line| line.strip_prefix("sandboxd: warning: profile ")?.split(' ').next());
    assert_eq!((succeeded, warned.collect::<Vec<_>>()), (true, vec!["mounted", "secret"]), "{output}");
}

#[test]
fn a_named_daemon_that_is_absent_is_an_error_and_no_private_one_starts() {
    let (succeeded, message) = sandboxd(&["run", "true"]);
    assert!(
        !succeeded && message.contains("/no/such/socket") && message.contains("SANDBOXD_ADDRESS"),
        "{message}"
    );
}

#[test]
fn an_empty_name_does_not_select_the_default() {
    for flag in ["--image", "--profile", "--snapshot"] {
        let (succeeded, message) = sandboxd(&["run", flag, "", "true"]);
        assert!(!succeeded && message.contains(&format!("a value is required for '{flag}")), "{message}");
    }
}

#[test]
fn dockers_words_are_refused_with_what_to_write_instead() {
    for (line, advice) in [
        ("stop web", "`sandboxd rm RUN`"),
        ("kill web", "`sandboxd cancel RUN CALL`"),
        ("ps --format json", "--json"),
        ("run --entrypoint sh", "does not run an image's entrypoint"),
        ("run --mount type=bind,source=/a,target=/b true", "write --mount /a:/b:rw"),
        ("run --mount dst=/b,readonly,src=/a,type=bind true", "write --mount /a:/b:ro"),
    ] {
        let (succeeded, message) = sandboxd(&line.split(' ').collect::<Vec<_>>());
        assert!(!succeeded && message.contains(advice) && !message.contains("tip:"), "{line}: {message}");
    }
}
