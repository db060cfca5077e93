//! Tests of the errors that a config file gives, and of the effective values that `config show` prints.

use std::time::Duration;

use super::*;
use sandboxd_model::units::{GIB, MIB};

/// Returns what `config check` fails with.
fn errors(text: &str) -> Vec<String> {
    parse(text.as_bytes(), None, &[Severity::Error, Severity::Mistake])
        .err()
        .map_or(Vec::new(), |errors| errors.0)
}

/// Returns the one error of a config that has one mistake.
#[track_caller]
fn error(text: &str) -> String {
    let errors = errors(text);
    assert_eq!(errors.len(), 1, "{text}: {errors:?}");
    errors.concat()
}

/// Returns what `config show` prints.
fn show(text: &str, reveals: bool) -> String {
    let (_, settings) = parse(text.as_bytes(), None, FATAL_FOR_DAEMON).unwrap();
    let inspection = Inspection { profiles: Vec::new(), warnings: Vec::new(), settings };
    toml::to_string(&inspection.into_settings(reveals)).unwrap()
}

#[test]
fn the_example_is_valid_and_states_the_defaults() {
    let example = include_str!("../../../deploy/sandboxd.toml");
    let parsed = |text: &str| format!("{:?}", Config::parse(text.as_bytes()).unwrap());
    assert_eq!(parsed(example), parsed(""));
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let clean = "[profiles.a]\nmemory = \"1G\"\nenv = { A = \"\"\"x\ny\"\"\" }\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let parsed = |text: &str| format!("{:?}", Config::parse(text.as_bytes()).unwrap());
    assert_eq!(parsed(&windows), parsed(clean));
}

#[test]
fn a_typo_names_its_line_and_the_nearest_key() {
    assert_eq!(
        error("\n[profiles.a]\nmemroy = \"1G\""),
        "line 3: profiles.a.memroy: unknown key; did you mean `memory`?"
    );
    assert_eq!(error("[profile.a]"), "line 1: profile: unknown key; did you mean `profiles`?");
}

#[test]
fn a_bad_value_names_its_line_and_the_fix() {
    for (text, expected) in [
        ("[profiles.a]\ncpus = 0", "2: profiles.a.cpus: 0 is out of range; give 0.01 to 1024"),
        (
            "[profiles.a]\nmemory = 512",
            "2: profiles.a.memory: 512 bytes is out of range; give 16MiB to 16TiB",
        ),
        ("[profiles.a]\npids = -1", "2: profiles.a.pids: -1 is out of range; give 1 to 65536"),
        ("[profiles.a]\nttl = \"soon\"", "2: profiles.a.ttl: \"soon\" is not a duration"),
        (
            "[profiles.a]\nmounts = [\n\"data\"]",
            "3: profiles.a.mounts: the source \"data\" must be an absolute",
        ),
        ("[profiles.a]\nmemory = \"2G\"\nmax.memory = \"1G\"", "2: profiles.a.memory: 2GiB is above its max"),
        ("[profiles.a]\nwarm = 257", "2: profiles.a.warm: 257 is out of range; give 0 to 256"),
        ("[profiles.a]\nbackend = 'microvm'\nmounts = ['/a']\nwarm = 1", "4: profiles.a.warm: a microVM"),
        ("[mcp.a]\ncommand = ['a']\nwarm = 1", "3: mcp.a.warm: a server's Run"),
        ("admins = [\"no-such-user\"]", "1: admins: there is no user"),
        ("node = \"A B\"", "1: node:"),
        ("[profiles.a]\nallow = [\n'*a.test']", "3: profiles.a.allow: \"*a.test\" is not a rule; write"),
        ("[profiles.a]\nhost_ports = [0]", "2: profiles.a.host_ports: 0 is out of range"),
        ("[profiles.a]\nmax.secrets = ['A']", "2: profiles.a.max.secrets: there is no [secrets.A]"),
        ("[secrets.A]\ncredential = 'a'", "1: secrets.A: it needs `hosts`"),
        ("[secrets.A]\nhosts = ['a.test']", "1: secrets.A: it needs either"),
        ("[secrets.A]\ncredential = 'a'\nhosts = ['*']", "3: secrets.A.hosts: \"*\" is too wide"),
        ("[secrets.A]\ncredential = 'a'\nhosts = ['a.test']\npaths = []", "4: secrets.A.paths: it is empty"),
        (
            "[secrets.A]\ncredential = 'a'\nexpose = true\nhosts = ['a.test']",
            "1: secrets.A: it is exposed, so",
        ),
        (
            "secrets.A = { credential = 'a', expose = true }\nprofiles.a.secrets = ['A']",
            "2: profiles.a.secrets: A is exposed",
        ),
        ("[mcp.a]\ntimeout = 1", "1: mcp.a: it needs `command`"),
        ("[mcp.a]\ncommand = 'npx -y a'", "2: mcp.a.command: give a list"),
        ("[mcp.'..']\ncommand = ['a']", "1: mcp.\"..\": a name is"),
        (
            "[mcp.a]\ncommand = ['a']\npass_evn = []",
            "3: mcp.a.pass_evn: unknown key; did you mean `pass_env`?",
        ),
        ("[mcp.a]\ncommand = ['a']\nmemory = 1", "3: mcp.a.memory: 1 byte"),
        ("[mcp.a]\ncommand = ['a']\nprofile = 'b'", "3: mcp.a.profile: there is no"),
        ("[mcp.a]\ncommand = ['a']\nlauncher_mounts = ['/a:rw']", "3: mcp.a.launcher_mounts: a launcher is"),
        (
            "secrets.A = { credential = 'a', expose = true }\n[mcp.a]\ncommand = ['a']\nsecrets = ['A']\npass_env = ['A']",
            "2: mcp.a: A is the variable of a secret",
        ),
        ("[egress]\ninternal_networks = ['lan']", "2: egress.internal_networks: \"lan\" is not a range"),
        ("[egress]\nca_file = '/nonexistent'", "2: egress.ca_file: /nonexistent: No such file"),
        ("admins = ['a:b/c']", "1: admins: \"a:b\" cannot be a tenant"),
        ("[users.root]\ntenant = 'a/b'", "2: users.root.tenant: \"a/b\" cannot be a tenant"),
        ("[users.0]\n[users.root]", "2: users.root: uid 0 is listed twice"),
        ("[limits.rates]\nexec = 5", "2: limits.rates.exec: \"5\" is not a rate"),
        ("[limits.rates]\nexce = '5/s'", "2: limits.rates.exce: \"exce\" is not"),
        ("[limits.rates]\n'a/b' = '5/s'", "2: limits.rates.\"a/b\": there is no [mcp.a]"),
        (
            "[tenants.root]\nper_day.cals = 1",
            "2: tenants.root.per_day.cals: unknown key; did you mean `calls`?",
        ),
        (
            "[mcp.a]\ncommand = ['a']\nside_effects.b = 'read'",
            "3: mcp.a.side_effects.b: unknown value `read`",
        ),
        ("[keys]\nretention = 0", "2: keys.retention: 0s is out of range"),
        ("[policy]\nfile = '/nonexistent'", "2: policy.file: /nonexistent: No such file"),
        ("[profiles.a]\nimage = \"../x\"", "2: profiles.a.image: there is no image"),
        ("[profiles.a]\nmax.images = ['*']", "2: profiles.a.max.images: \"*\" is not a rule"),
        ("[images]\nmax_size = 1", "2: images.max_size: 1 byte"),
        ("[registries.'https://a.test']", "1: registries.\"https://a.test\": \"https://a.test\" is not a"),
        ("[registries.'a.test']\nusername = 'a'", "1: registries.\"a.test\": it needs both"),
        ("[microvm]\nkernel = \"vmlinux\"", "2: microvm.kernel: \"vmlinux\" must be an absolute"),
        ("[microvm]\nkernel_args = \"a\\nb\"", "2: microvm.kernel_args: give one line"),
    ] {
        assert!(error(text).starts_with(&format!("line {expected}")), "{}", error(text));
    }
    let remote = errors("[remote]\nlisten = '127.0.0.1:1'");
    assert!(remote[0].starts_with("line 1: remote: it needs `client_ca` or [remote.tokens]"), "{remote:?}");
    assert!(
        remote[1].starts_with("line 1: remote: it needs `listen`, `certificate` and `key`"),
        "{remote:?}"
    );
}

#[test]
fn one_mistake_gives_one_error() {
    const USES_SECRET: &str = "profiles.a.secrets = ['A']";
    for (mistake, rest, key) in [
        ("secret.A = { credential = 'a', hosts = ['a.test'] }", USES_SECRET, "secret"),
        ("secrets.A = 'hunter2'", USES_SECRET, "secrets.A"),
        ("secrets.A = { credentail = 'a', hosts = ['a.test'] }", USES_SECRET, "secrets.A.credentail"),
        ("secrets.A = { file = 'a', hosts = ['a.test'] }", USES_SECRET, "secrets.A.file"),
        ("secrets.A = { credential = 'a', hosts = 'a.test' }", USES_SECRET, "secrets.A.hosts"),
        ("secrets.A = { credential = 'a', expose = 'yes' }", USES_SECRET, "secrets.A.expose"),
        ("profiles.a.cpus = 0", "mcp.b = { command = ['b'], profile = 'a' }", "profiles.a.cpus"),
        ("profiles.default.cpu = 1", "mcp.b.command = ['b']", "profiles.default.cpu"),
        ("profiles = 1", "mcp.b = { command = ['b'], profile = 'a' }", "profiles"),
        ("profiles.a.memory = 'big'", "profiles.a.max.memory = '16M'", "profiles.a.memory"),
        ("mcp.a.comand = ['a']", "limits.rates.'a/*' = '1/s'", "mcp.a.comand"),
        ("limits.per_day.cals = 1", "tenants.root.per_day.cpu = 1", "limits.per_day.cals"),
        ("users.root.tenat = 'acme'", "tenants.acme.runs = 1", "users.root.tenat"),
        ("users.no-such-user.tenant = 'acme'", "profiles.a.callers = ['tenant:acme']", "users.no-such-user"),
        ("remot.listen = '127.0.0.1:1'", "tenants.acme.runs = 1", "remot"),
        ("policy.file = '/nonexistent'", "users.root.scopes = ['deploy']", "policy.file"),
        ("monitoring.traces = 'a'", "", "monitoring.traces"),
        (
            "monitoring.traces_plain_http = 1",
            "monitoring.traces = 'http://a.test:1'",
            "monitoring.traces_plain_http",
        ),
    ] {
        let error = error(&format!("{mistake}\n{rest}"));
        assert!(error.starts_with(&format!("line 1: {key}: ")) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_shown_values_load_again_as_the_same_config() {
    let example = include_str!("../../../deploy/sandboxd.toml");
    for text in ["", example, include_str!("sample.toml")] {
        let parsed = |text: &str| format!("{:?}", Config::parse(text.as_bytes()).unwrap());
        let shown = show(text, true);
        assert_eq!(parsed(&shown), parsed(text), "{shown}");
        assert_eq!(show(&shown, true), shown);
    }
}

#[test]
fn a_hidden_value_is_not_taken_for_the_real_one() {
    let text =
        "egress.proxy = 'me:hunter2@a.test:1'\nmcp.a = { command = ['a', 'hunter2'], env.A = 'hunter2' }";
    let shown = show(text, false);
    let errors = errors(&shown);
    assert!(!shown.contains("hunter2"), "{shown}");
    assert!(errors.len() == 3 && errors.iter().all(|error| error.contains(HIDDEN)), "{errors:?}");
}

#[test]
fn another_kernel_does_not_get_the_modules_of_the_default_one() {
    let initramfs = |text: &str| Config::parse(text.as_bytes()).unwrap().microvm.initramfs;
    assert_eq!(initramfs(""), Some("/usr/local/share/sandboxd/initramfs".into()));
    assert_eq!(initramfs("microvm.kernel = '/k'"), None);
    assert_eq!(initramfs("microvm = { kernel = '/k', initramfs = '/i' }"), Some("/i".into()));
}

#[test]
fn a_built_in_value_is_adjusted_to_fit_what_the_operator_set() {
    let config =
        Config::parse(b"[profiles.a]\nmemory = \"32G\"\nmax.timeout = 5\nmax.disk = \"64M\"").unwrap();
    let profile = &config.profiles["a"];
    assert_eq!(profile.max.caps.memory, 32 * GIB);
    assert_eq!((profile.defaults.timeout, profile.defaults.caps.disk), (Duration::from_secs(5), 64 * MIB));
}
