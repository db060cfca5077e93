//! Decides whether an MCP server may start, and builds the spec of its Run. A caller chooses from the servers
//! in the config, and can add only the variables that the server's entry allows. These are pure functions,
//! which `servers` applies.

use std::sync::Arc;

use super::fields;
use super::run_rules::{RunRequest, validate_with_profile};
use sandboxd_config::{Config, McpEntry};
use sandboxd_host::HostSize;
use sandboxd_mcp::{Launch, Package};
use sandboxd_model::{
    CallDefaults, Caller, Digest, EgressRules, Environment, Error, Reason, Result, RunSpec, ServerRun, clip,
    closest_name, limits,
};

/// The `HOME` of a server with a read-only root, because programs still need a place for their caches.
const SCRATCH_HOME: &str = "/tmp";
/// The prefixes of the variables that tell a launcher (`npx` or `uvx`) where to look for packages.
const LAUNCHER_VARIABLES: [&str; 2] = ["NPM_CONFIG_", "UV_"];

/// A request to start an MCP server, which it identifies by name, by command line, or by both.
#[derive(Debug, Default)]
pub struct LaunchRequest {
    pub server: String,
    pub command: Vec<String>,
    pub env: Environment,
    pub subject: String,
    pub dry_run: bool,
}

pub fn validate(request: LaunchRequest, caller: &Caller, config: &Config, host: HostSize) -> Result<Launch> {
    let (name, entry) = choose(&request, caller, config)?;
    check_variables(&request.env, name, entry)?;
    check_subject("launch.subject", &request.subject)?;
    Ok(Launch {
        env: request.env,
        subject: request.subject,
        dry_run: request.dry_run,
        ..launch_from_config(name, entry, config, host)?
    })
}

/// Returns the launch of a server exactly as the config lists it, without any variables from a caller.
pub fn launch_from_config(
    name: &str,
    entry: &Arc<McpEntry>,
    config: &Config,
    host: HostSize,
) -> Result<Launch> {
    let mut spec = validate_with_profile(
        RunRequest::default(),
        &operator(),
        (entry.profile_name.clone(), &entry.profile),
        config,
        host,
    )?;
    if entry.read_only_root {
        spec.defaults.env.entry("HOME".into()).or_insert(SCRATCH_HOME.into());
    }
    let exposed_secrets = entry.exposed_secrets.keys().cloned().collect();
    spec.server = Some(ServerRun {
        name: name.into(),
        read_only_root: entry.read_only_root,
        exposed_secrets,
        ..ServerRun::default()
    });
    Ok(Launch {
        name: name.into(),
        entry: entry.clone(),
        spec,
        caller: Caller::default(),
        env: Environment::new(),
        subject: String::new(),
        dry_run: false,
        session_id: String::new(),
        is_inspection: false,
    })
}

/// Returns the spec of the Run that fetches a server's package, and so runs the package's install scripts.
/// That Run gets the launcher's mounts and variables, but none of the server's other mounts, variables, hosts
/// or secrets.
pub fn install_spec(launch: &Launch, config: &Config, host: HostSize) -> Result<RunSpec> {
    let (entry, install, mut profile) = (&launch.entry, &config.mcp_install, launch.entry.profile.clone());
    let is_for_launcher = |(name, _): &(String, String)| {
        name == "PATH" || LAUNCHER_VARIABLES.iter().any(|start| name.to_uppercase().starts_with(start))
    };
    let env =
        install.env.clone().into_iter().chain(profile.call_defaults.env.into_iter().filter(is_for_launcher));
    profile.call_defaults = CallDefaults { env: env.collect(), ..CallDefaults::default() };
    profile.secrets.clear();
    let registries = || {
        let package = Package::parse(&entry.command);
        package.map(|package| package.registries(&profile.call_defaults.env)).unwrap_or_default()
    };
    let allow = install.allow.clone().unwrap_or_else(registries);
    let mirror_ports =
        Package::parse(&entry.command).map(|package| package.mirror_ports(&profile.call_defaults.env));
    let host_ports = mirror_ports.into_iter().flatten().chain(install.host_ports.iter().copied()).collect();
    let granted = &mut profile.defaults;
    granted.mounts = entry.launcher_mounts.clone();
    granted.egress = EgressRules { allow, host_ports, ..EgressRules::default() };
    (granted.caps.memory, granted.caps.disk, granted.timeout) =
        (install.memory, install.disk, install.timeout);
    // The Run lives for twice the timeout, which leaves time to copy the files out.
    granted.ttl = (install.timeout * 2).clamp(limits::TTL.min, limits::TTL.max);

    let spec = validate_with_profile(
        RunRequest::default(),
        &operator(),
        (entry.profile_name.clone(), &profile),
        config,
        host,
    )?;
    Ok(RunSpec {
        tenant: launch.spec.tenant.clone(),
        server: Some(ServerRun { name: launch.name.clone(), ..ServerRun::default() }),
        ..spec
    })
}

/// Hashes the variables that the caller gave a server, and the subject. They may select the account on which
/// the server acts, so idempotency keys and approvals are bound to this hash.
pub fn variables_digest(launch: &Launch) -> Digest {
    let variables = launch.env.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
    let subject = Some(launch.subject.as_bytes()).filter(|subject| !subject.is_empty());
    Digest::sha256_parts(&Vec::from_iter(variables.chain(subject)))
}

pub fn check_subject(field: &str, subject: &str) -> Result<()> {
    match subject.len() <= limits::MCP_SUBJECT_BYTES && !subject.contains(char::is_control) {
        true => Ok(()),
        false => Err(Error::invalid(
            field,
            format!("it can have {} bytes, and no control characters", limits::MCP_SUBJECT_BYTES),
        )),
    }
}

/// Returns an admin caller, to whom no profile's maximum applies. That is safe because everything in the spec
/// of a server's Run comes from the config file.
fn operator() -> Caller {
    Caller { is_admin: true, ..Caller::default() }
}

/// Finds the config entry that the request names. No error reveals anything about the command line of an
/// entry that the caller may not use.
pub fn choose<'a>(
    request: &LaunchRequest,
    caller: &Caller,
    config: &'a Config,
) -> Result<(&'a String, &'a Arc<McpEntry>)> {
    let LaunchRequest { server, command, .. } = request;
    let refuse = |field, problem: String| Err(Error::for_field(Reason::ServerNotAllowed, field, problem));
    let usable = || config.mcp.iter().filter(|(_, entry)| config.may_use(&entry.profile, caller));
    if server.is_empty() && command.is_empty() {
        return Err(Error::invalid(
            "launch.server",
            "it is missing; give a server's name or its command line",
        ));
    } else if !server.is_empty() && !config.mcp.contains_key(server) {
        let hint = closest_name(server, usable().map(|(name, _)| name.as_str()))
            .map_or(String::new(), |near| format!("did you mean {near}? "));
        let (server, advice) = (clip(server, 80), "The operator adds it, and runs `sandboxd config reload`");
        return refuse("launch.server", format!("the daemon's config has no [mcp.{server}]; {hint}{advice}"));
    } else if let Some(entry) = config.mcp.get(server)
        && let Err(problem) = config.check_caller(&format!("mcp.{server}"), &entry.profile, caller)
    {
        return refuse("launch.server", problem);
    }
    let mut matches = usable().filter(|(name, entry)| {
        (server.is_empty() || *name == server) && (command.is_empty() || entry.command == *command)
    });
    match (matches.next(), matches.next()) {
        (Some(only), None) => Ok(only),
        (Some((one, _)), Some((other, _))) => Err(Error::invalid(
            "launch.server",
            format!("both {one} and {other} have that command line; name one"),
        )),
        (None, _) => refuse(
            "launch.command",
            format!(
                "{} is not on the operator's list of servers that you may use; every argument must be the same",
                clip(&format!("{command:?}"), 300)
            ),
        ),
    }
}

fn check_variables(env: &Environment, name: &str, entry: &McpEntry) -> Result<()> {
    if let Some(other) = env.keys().find(|variable| !entry.pass_env.contains(*variable)) {
        let problem = format!("{} is not in the pass_env of server {name}; leave it out", clip(other, 80));
        return Err(Error::for_field(Reason::ServerNotAllowed, "launch.env", problem));
    } else if let Some(missing) =
        entry.require_env.iter().find(|name| env.get(*name).is_none_or(String::is_empty))
    {
        let problem = format!("server {name} needs {missing}, which is missing or empty; set it");
        return Err(Error::invalid("launch.env", problem));
    }
    fields::environment("launch.env", env)?;
    fields::total_size("launch.env", fields::stack_bytes(&[], env), fields::MAX_ENV_BYTES)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use sandboxd_model::BackendKind;

    const CONFIG: &str = r#"
        secrets.TOKEN = { file = "/t", hosts = ["a.test"] }
        secrets.PASSWORD = { file = "/p", expose = true }
        profiles.default = { memory = "1G", allow = ["a.test"], mounts = ["/data"], secrets = ["TOKEN"], env.A = "a" }
        profiles.vm.backend = "microvm"
        mcp.bare.command = ["npx", "-y", "pkg"]
        mcp.closed = { command = ["a"], profile = "default", allow = [], env.B = "b" }
        mcp.vm = { command = ["a"], profile = "vm" }
        [mcp.rich]
        command = ["uvx", "pkg"]
        profile = "default"
        secrets = ["TOKEN", "PASSWORD"]
        host_ports = [5432]
        launcher_mounts = ["/opt/uv"]
        env = { PATH = "/opt/uv", UV_PYTHON = "3", PRIVATE = "x" }
    "#;
    const HOST: HostSize = HostSize { cpus: 8, memory: 8 << 30 };

    fn config() -> Config {
        Config::parse(CONFIG.as_bytes()).unwrap()
    }

    fn launch(server: &str) -> Launch {
        validate(
            LaunchRequest { server: server.into(), ..LaunchRequest::default() },
            &operator(),
            &config(),
            HOST,
        )
        .unwrap()
    }

    proptest! {
        #[test]
        fn only_the_very_same_command_line_starts(command in prop::collection::vec("npx|/usr/bin/npx|-y|-c|pkg|-y pkg|", 0..5)) {
            let request = LaunchRequest { command: command.clone(), ..LaunchRequest::default() };
            prop_assert_eq!(validate(request, &operator(), &config(), HOST).is_ok(), command == ["npx", "-y", "pkg"]);
        }
    }

    #[test]
    fn a_command_line_that_two_entries_have_needs_a_name() {
        let request = |server: &str| LaunchRequest {
            server: server.into(),
            command: vec!["a".into()],
            ..LaunchRequest::default()
        };
        let chosen = |server| {
            choose(&request(server), &operator(), &config())
                .map(|(name, _)| name.clone())
                .map_err(|error| error.reason)
        };
        assert_eq!(
            ["", "vm", "bare"].map(chosen),
            [Err(Reason::InvalidField), Ok("vm".into()), Err(Reason::ServerNotAllowed)]
        );
    }

    #[test]
    fn an_entry_that_names_no_profile_gets_the_default_ones_caps_and_none_of_its_grants() {
        let spec = launch("bare").spec;
        assert_eq!(spec.granted.caps.memory, 1 << 30);
        assert!(
            spec.granted.mounts.is_empty() && spec.granted.egress.allow.is_empty() && spec.secrets.is_empty()
        );
        assert_eq!(Vec::from_iter(spec.defaults.env.keys()), ["HOME"]);
    }

    #[test]
    fn an_entrys_keys_replace_those_of_its_profile_but_env_adds() {
        let spec = launch("closed").spec;
        assert!(spec.granted.egress.allow.is_empty() && spec.granted.mounts.len() == 1);
        assert!(["A", "B", "TOKEN"].iter().all(|name| spec.defaults.env.contains_key(*name)));
        assert_eq!(launch("vm").spec.backend, BackendKind::Microvm);
    }

    #[test]
    fn an_installation_gets_the_launcher_and_nothing_private() {
        let spec = install_spec(&launch("rich"), &config(), HOST).unwrap();
        assert_eq!(Vec::from_iter(spec.granted.mounts.iter().map(|mount| &mount.source)), ["/opt/uv"]);
        assert_eq!(Vec::from_iter(spec.defaults.env.keys()), ["PATH", "UV_PYTHON"]);
        assert!(spec.secrets.is_empty() && spec.granted.egress.host_ports.is_empty());
    }
}
