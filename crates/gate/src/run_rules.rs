//! Turns a request for a Run into a [`RunSpec`], by applying the profile's defaults and maximums. A request
//! that asks for too much is refused, never reduced to fit. These are pure functions, which `create_run`,
//! `pools` and `server_rules` apply.

use std::collections::BTreeMap;
use std::time::Duration;

use super::egress_rules::{self, EgressRequest};
use super::fields::{self, within_max};
use super::image_rules;
use super::secret_rules::{self, SecretRequest};
use super::system_rules;
use sandboxd_config::{Config, DEFAULT_PROFILE, Profile};
use sandboxd_host::HostSize;
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::{
    Allowance, BASE_IMAGE, BackendKind, CallDefaults, Caller, Caps, Error, HOST_IMAGE, Labels, Mount,
    NetworkMembership, Reason, Result, RunSpec, SystemSettings, VolumeMount, check_run_name, clip,
    parse_absolute_path,
};

const MAX_LABELS: usize = 64;

/// A request for a new Run. A field that is absent or empty takes its value from the profile.
#[derive(Clone, Debug, Default)]
pub struct RunRequest {
    /// The Run's name. It is empty if the Run has none.
    pub name: String,
    pub profile: String,
    pub backend: Option<BackendKind>,
    pub image: String,
    /// Whether `image` is an image that the caller's tenant or a build has made, which needs no grant.
    pub has_own_image: bool,
    /// Whether the Run is for a step of a build.
    pub is_build_step: bool,
    /// Whether that step has `--network=none`, and so gets no hosts and no host ports.
    pub is_offline_step: bool,
    /// The name of the caller's snapshot from which the Run is copied, if any.
    pub snapshot: String,
    pub cpus: Option<f64>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    pub pids: Option<u64>,
    pub ttl: Option<Duration>,
    pub mounts: Vec<Mount>,
    pub labels: Labels,
    pub defaults: CallDefaults,
    /// The user for calls if neither the request, the profile nor the image names one. It replaces the
    /// built-in default.
    pub fallback_user: String,
    pub egress: EgressRequest,
    pub secrets: Vec<SecretRequest>,
    pub networks: Vec<NetworkMembership>,
    pub volumes: Vec<VolumeMount>,
    pub system: SystemSettings,
    pub pause_at_deadline: bool,
}

/// Checks that the caller may use the requested profile, and returns the Run's spec. The defaults that depend
/// on the image are filled in later, by [`image_rules::apply_defaults`].
pub fn validate(request: RunRequest, caller: &Caller, config: &Config, host: HostSize) -> Result<RunSpec> {
    let (name, profile) = find_profile(&request.profile, caller, config)?;
    if !request.is_build_step {
        return validate_with_profile(request, caller, (name, profile), config, host);
    }
    image_rules::check_may_build(caller, &name, profile)?;
    // An image must depend on nothing but its Dockerfile, its context and its downloads.
    let mut profile = profile.clone();
    (profile.defaults.mounts, profile.call_defaults) = Default::default();
    let is_offline = request.is_offline_step;
    let mut spec = validate_with_profile(request, caller, (name, &profile), config, host)?;
    if is_offline {
        egress_rules::remove_all(&mut spec.granted.egress);
    }
    Ok(spec)
}

/// Returns the name and the settings of a profile, if the caller may use it. An empty name means the default.
pub fn find_profile<'a>(name: &str, caller: &Caller, config: &'a Config) -> Result<(String, &'a Profile)> {
    let profiles = &config.profiles;
    let name = first_non_empty([name, DEFAULT_PROFILE]);
    let profile = profiles.get(&name).ok_or_else(|| {
        let usable = profiles.iter().filter(|(_, profile)| config.may_use(profile, caller));
        let known = clip(&usable.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", "), 400);
        Error::invalid("profile", format!("there is no profile \"{}\"; use one of: {known}", clip(&name, 80)))
    })?;
    config
        .check_caller(&format!("profiles.{name}"), profile, caller)
        .map_err(|problem| Error::for_field(Reason::ProfileNotAllowed, "profile", problem))?;
    Ok((name, profile))
}

/// Like [`validate`], but takes the profile as an argument, and does not check whether the caller may use it.
/// The profile need not be one that a request could name.
pub fn validate_with_profile(
    request: RunRequest,
    caller: &Caller,
    (name, profile): (String, &Profile),
    config: &Config,
    host: HostSize,
) -> Result<RunSpec> {
    let backend = request.backend.unwrap_or(profile.backend);
    if backend == BackendKind::Jail && profile.backend == BackendKind::Microvm && !caller.is_admin {
        let problem = "the profile asks for a microVM, and a jail is weaker; leave the backend out";
        return Err(Error::for_field(Reason::AboveProfileMax, "backend", problem));
    }
    let image = match request.has_own_image {
        true => request.image.clone(),
        false => image_rules::validate(&request.image, backend, caller, profile)?.to_string(),
    };
    if !request.name.is_empty() {
        check_run_name(&request.name, &config.node).map_err(|problem| Error::invalid("name", problem))?;
    }
    fields::labels("labels", &request.labels, MAX_LABELS)?;
    fields::name("fallback_user", &request.fallback_user)?;

    let (defaults, max) = (&profile.defaults, &profile.max);
    let granted = Allowance {
        caps: caps(&request, caller, profile, host)?,
        ttl: within_max("ttl", request.ttl.unwrap_or(defaults.ttl), &limits::TTL, max.ttl, caller)?,
        mounts: mounts(request.mounts, caller, profile)?,
        egress: egress_rules::validate(request.egress, caller, &defaults.egress, &max.egress)?,
        ..defaults.clone()
    };
    if backend == BackendKind::Microvm {
        check_for_microvm(&image, &granted)?;
    }
    let secrets = secret_rules::validate(request.secrets, caller, profile, &config.secrets)?;
    let mut defaults = call_defaults(request.defaults, &profile.call_defaults)?;
    secret_rules::add_variables(&secrets, &config.secrets, &mut defaults.env)?;
    let spec = RunSpec {
        name: request.name,
        tenant: caller.tenant.clone(),
        profile: name,
        backend,
        image,
        stored_image: None,
        snapshot: request.snapshot,
        allow_root: profile.allow_root,
        allow_setuid: false,
        allow_32_bit: profile.allow_32_bit,
        granted,
        max: max.clone(),
        labels: request.labels,
        defaults,
        secrets,
        server: None,
        is_build_step: request.is_build_step,
        needs_hold: false,
        broker_certificate: None,
        image_trust_variables: Default::default(),
        networks: request.networks,
        volumes: request.volumes,
        system: request.system,
        pause_at_deadline: request.pause_at_deadline,
        max_pause: profile.max_pause,
    };
    system_rules::check(&spec, caller).map(|()| spec)
}

fn check_for_microvm(image: &str, granted: &Allowance) -> Result<()> {
    if image == HOST_IMAGE {
        let problem =
            format!("a microVM cannot share the host's programs; use {BASE_IMAGE:?} or another image");
        return Err(Error::invalid("image", problem));
    }
    if let Some(mount) = granted.mounts.iter().find(|mount| mount.writable) {
        let problem = format!(
            "a microVM gets only a copy of {:?}, so no write could reach the host; mount it read-only and copy results out",
            mount.source
        );
        return Err(Error::invalid("mounts", problem));
    }
    let cpus = Bounds { max: limits::MICROVM_CPUS, ..limits::CPUS };
    cpus.check(granted.caps.cpus).map(drop).map_err(|problem| Error::invalid("caps.cpus", problem))
}

fn first_non_empty<const N: usize>(choices: [&str; N]) -> String {
    choices.into_iter().find(|choice| !choice.is_empty()).unwrap_or_default().into()
}

fn caps(request: &RunRequest, caller: &Caller, profile: &Profile, host: HostSize) -> Result<Caps> {
    let (defaults, max) = (&profile.defaults.caps, &profile.max.caps);
    // A cap above the host's size would have no effect, so it is refused.
    let cpus = Bounds { max: host.cpus.into(), ..limits::CPUS };
    let memory = Bounds { max: host.memory >> 20 << 20, ..limits::MEMORY };
    Ok(Caps {
        cpus: within_max("caps.cpus", request.cpus.unwrap_or(defaults.cpus), &cpus, max.cpus, caller)?,
        memory: within_max(
            "caps.memory_bytes",
            request.memory.unwrap_or(defaults.memory),
            &memory,
            max.memory,
            caller,
        )?,
        disk: within_max(
            "caps.disk_bytes",
            request.disk.unwrap_or(defaults.disk),
            &limits::DISK,
            max.disk,
            caller,
        )?,
        pids: within_max(
            "caps.pids",
            request.pids.unwrap_or(defaults.pids),
            &limits::PIDS,
            max.pids,
            caller,
        )?,
    })
}

fn mounts(requested: Vec<Mount>, caller: &Caller, profile: &Profile) -> Result<Vec<Mount>> {
    // The map is sorted by target, so a nested mount comes after the mount that contains it.
    let mut mounts = BTreeMap::new();
    for (index, mount) in requested.into_iter().enumerate() {
        let field = format!("mounts[{index}]");
        let covers = |grant: &&Mount| {
            mount.source.starts_with(&grant.source)
                && (grant.writable || !mount.writable)
                && (grant.allow_commits || !mount.allow_commits)
        };
        let innermost_grant = profile.max.mounts.iter().filter(covers).map(|grant| &grant.source).max();
        if !caller.is_admin && innermost_grant.is_none() {
            let how = match (mount.writable, mount.allow_commits) {
                (_, true) => "commits",
                (true, false) => "writing",
                (false, false) => "reading",
            };
            let source = &mount.source;
            let problem = format!(
                "the profile does not grant {source:?} for {how}; ask the operator to add it to max.mounts"
            );
            return Err(Error::for_field(Reason::AboveProfileMax, &field, problem));
        }
        let mount = Mount { granted_dir: innermost_grant.filter(|_| !caller.is_admin).cloned(), ..mount };
        if let Some(duplicate) = mounts.insert(mount.target.clone(), mount) {
            return Err(Error::invalid(
                &field,
                format!("two mounts have the target {:?}; drop one", duplicate.target),
            ));
        }
    }
    for mount in &profile.defaults.mounts {
        mounts.entry(mount.target.clone()).or_insert_with(|| mount.clone());
    }
    if mounts.len() > limits::MOUNTS {
        return Err(Error::invalid(
            "mounts",
            format!("a Run can have {}; mount a common parent", limits::MOUNTS),
        ));
    }
    Ok(mounts.into_values().collect())
}

fn call_defaults(requested: CallDefaults, profile: &CallDefaults) -> Result<CallDefaults> {
    let user = first_non_empty([&requested.user, &profile.user]);
    fields::name("defaults.user", &user)?;
    let workdir = first_non_empty([&requested.workdir, &profile.workdir]);
    if !workdir.is_empty() {
        parse_absolute_path(&workdir).map_err(|problem| Error::invalid("defaults.workdir", problem))?;
    }
    let env = profile.env.clone().into_iter().chain(requested.env).collect();
    fields::environment("defaults.env", &env)?;
    fields::total_size("defaults.env", fields::stack_bytes(&[], &env), fields::MAX_ENV_BYTES)?;
    Ok(CallDefaults { env, user, workdir })
}

#[cfg(test)]
mod tests {
    use proptest::option::of;
    use proptest::prelude::*;

    use super::*;
    use sandboxd_model::units::GIB;

    const CONFIG: &str = r#"
        [profiles.default]
        callers = ["*"]
        mounts = ["/w/data:/data"]
        max = { cpus = 2, memory = "1G", pids = 300, mounts = ["/r", "/w:rw"] }
        [profiles.vm]
        backend = "microvm"
    "#;

    fn decide(request: RunRequest, is_admin: bool) -> Result<RunSpec> {
        let config = Config::parse(CONFIG.as_bytes()).unwrap();
        validate(
            request,
            &Caller { is_admin, ..Caller::default() },
            &config,
            HostSize { cpus: 8, memory: 8 * GIB },
        )
    }

    fn with_mount(mount: &str) -> RunRequest {
        RunRequest { mounts: vec![mount.parse().unwrap()], ..RunRequest::default() }
    }

    proptest! {
        #[test]
        fn caps_are_granted_as_asked_or_refused(
            cpus in of(prop_oneof![any::<f64>(), 0.0..4.0]),
            memory in of(prop_oneof![0..2 * GIB, GIB - 1..GIB + 2]),
            pids in of(0..600u64),
            is_admin: bool,
        ) {
            let asked = Caps { cpus: cpus.unwrap_or(1.0), memory: memory.unwrap_or(GIB / 2), disk: GIB, pids: pids.unwrap_or(256) };
            let sane = (0.01..=8.0).contains(&asked.cpus) && asked.memory >= 16 << 20 && asked.pids > 0;
            let in_max = asked.cpus <= 2.0 && asked.memory <= GIB && asked.pids <= 300;
            let granted = decide(RunRequest { cpus, memory, pids, ..RunRequest::default() }, is_admin);
            prop_assert_eq!(granted.ok().map(|spec| spec.granted.caps), (sane && (in_max || is_admin)).then_some(asked));
        }
    }

    #[test]
    fn a_mount_must_lie_in_a_grant_that_is_at_least_as_open() {
        for granted in ["/r", "/r/sub:/x", "/w/sub:rw", "/w:ro"] {
            assert!(decide(with_mount(granted), false).is_ok(), "{granted}");
        }
        for refused in ["/r:rw", "/r/sub:rw", "/rx", "/etc", "/:/host"] {
            assert_eq!(
                decide(with_mount(refused), false).unwrap_err().reason,
                Reason::AboveProfileMax,
                "{refused}"
            );
            assert!(decide(with_mount(refused), true).is_ok(), "{refused}");
        }
    }

    #[test]
    fn a_mount_replaces_the_profiles_at_its_target_and_names_the_grant_that_allows_it() {
        let within = |mount| {
            decide(with_mount(mount), false)
                .unwrap()
                .granted
                .mounts
                .into_iter()
                .map(|mount| mount.granted_dir)
                .collect::<Vec<_>>()
        };
        assert_eq!(within("/w/data/x:/data"), [Some("/w/data".into())]);
        assert_eq!(within("/w/data/x:/data:rw"), [Some("/w".into())]);
    }

    #[test]
    fn each_backend_has_its_own_default_image() {
        let image = |backend| {
            decide(RunRequest { backend: Some(backend), ..RunRequest::default() }, false).unwrap().image
        };
        assert_eq!([BackendKind::Jail, BackendKind::Microvm].map(image), ["host", "base"]);
    }

    #[test]
    fn a_microvm_takes_neither_the_hosts_programs_nor_a_writable_mount_even_for_an_admin() {
        let refused_field =
            |request| decide(RunRequest { profile: "vm".into(), ..request }, true).unwrap_err().field;
        assert_eq!(
            refused_field(RunRequest { image: "host".into(), ..RunRequest::default() }).unwrap(),
            "image"
        );
        assert_eq!(refused_field(with_mount("/w:rw")).unwrap(), "mounts");
    }

    #[test]
    fn only_an_admin_may_trade_a_microvm_for_a_jail() {
        let request =
            RunRequest { profile: "vm".into(), backend: Some(BackendKind::Jail), ..RunRequest::default() };
        assert_eq!(decide(request.clone(), false).unwrap_err().reason, Reason::AboveProfileMax);
        assert!(decide(request, true).is_ok());
    }
}
