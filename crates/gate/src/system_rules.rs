//! Validates a new Run's networks, volumes and system settings. These are pure functions, which `run_rules`
//! applies.

use std::collections::BTreeSet;
use std::path::Path;

use super::fields::within_max;
use sandboxd_model::limits::{self, check_count};
use sandboxd_model::{
    BackendKind, Caller, Error, HostName, NetworkMembership, Result, RunSpec, SystemSettings, Ulimit,
    check_mount_target, clip, is_safe_name,
};

const MAX_NAME_BYTES: usize = 63;
/// The kernel's limit on the length of a hostname.
const MAX_HOSTNAME_BYTES: usize = 64;

pub fn check(spec: &RunSpec, caller: &Caller) -> Result<()> {
    check_networks(&spec.networks)?;
    check_volumes(spec, caller)?;
    check_targets(spec)?;
    check_host_names(&spec.system)?;
    spec.system.ulimits.iter().try_for_each(|(name, limit)| check_ulimit(name, limit))
}

fn check_name(field: &str, name: &str) -> Result<()> {
    let problem = || {
        let name = clip(name, 80);
        format!("\"{name}\" cannot be a name; use 1 to {MAX_NAME_BYTES} letters, digits and `-_.`")
    };
    if is_safe_name(name, MAX_NAME_BYTES) { Ok(()) } else { Err(Error::invalid(field, problem())) }
}

fn check_networks(networks: &[NetworkMembership]) -> Result<()> {
    check_count("networks", networks.len(), limits::NETWORKS)?;
    for (index, NetworkMembership { name, .. }) in networks.iter().enumerate() {
        let field = format!("networks[{index}].name");
        check_name(&field, name)?;
        if networks[..index].iter().any(|earlier| earlier.name == *name) {
            return Err(Error::invalid(&field, format!("the network {name} is listed twice; drop one")));
        }
    }
    Ok(())
}

fn check_volumes(spec: &RunSpec, caller: &Caller) -> Result<()> {
    if spec.backend == BackendKind::Microvm && !spec.volumes.is_empty() {
        let problem = "a microVM cannot share a disk with another Run; use a jail, or a private network";
        return Err(Error::invalid("volumes", problem));
    }
    check_count("volumes", spec.volumes.len(), limits::VOLUMES)?;
    for (index, volume) in spec.volumes.iter().enumerate() {
        check_name(&format!("volumes[{index}].name"), &volume.name)?;
        let field = format!("volumes[{index}].size_bytes");
        within_max(&field, spec.volume_size(volume), &limits::DISK, spec.max.caps.disk, caller)?;
    }
    Ok(())
}

/// Checks that each volume and each tmpfs has a usable target of its own.
fn check_targets(spec: &RunSpec) -> Result<()> {
    check_count("tmpfs", spec.system.tmpfs.len(), limits::MOUNTS)?;
    let volumes = spec.volumes.iter().map(|volume| ("volumes", &volume.target));
    let tmpfs = spec.system.tmpfs.iter().map(|tmpfs| ("tmpfs", &tmpfs.target));
    let mut taken = BTreeSet::<&Path>::from_iter(spec.granted.mounts.iter().map(|mount| &*mount.target));
    for (field, target) in volumes.chain(tmpfs) {
        if (field, target.as_path()) != ("tmpfs", Path::new("/dev/shm")) {
            check_mount_target(target).map_err(|problem| Error::invalid(field, problem))?;
        }
        if target == Path::new("/etc") {
            return Err(Error::invalid(
                field,
                "/etc has the Run's users and its name server; choose another target",
            ));
        } else if !taken.insert(target) {
            return Err(Error::invalid(field, format!("two mounts have the target {target:?}; drop one")));
        }
    }
    // Another Run that has the volume could redirect such a mount with a symlink, or remove its mount point.
    for volume in &spec.volumes {
        if let Some(inner) =
            taken.iter().find(|other| **other != volume.target && other.starts_with(&volume.target))
        {
            let problem =
                format!("nothing can be mounted inside a volume; move {inner:?} out of {:?}", volume.target);
            return Err(Error::invalid("volumes", problem));
        }
    }
    Ok(())
}

fn check_host_names(SystemSettings { hostname, extra_hosts, .. }: &SystemSettings) -> Result<()> {
    let check =
        |field, name: &str| HostName::parse(name).map(drop).map_err(|problem| Error::invalid(field, problem));
    if hostname.len() > MAX_HOSTNAME_BYTES {
        return Err(Error::invalid("hostname", format!("it is longer than {MAX_HOSTNAME_BYTES} bytes")));
    } else if !hostname.is_empty() {
        check("hostname", hostname)?;
    }
    check_count("extra_hosts", extra_hosts.len(), limits::EXTRA_HOSTS)?;
    extra_hosts.keys().try_for_each(|name| check("extra_hosts", name))
}

fn check_ulimit(name: &str, Ulimit { soft, hard }: &Ulimit) -> Result<()> {
    let problem = match sandboxd_proto::ulimits::find(name) {
        None if name == "core" => "a Run never writes core dumps; drop `core`".into(),
        None => {
            let known = Vec::from_iter(sandboxd_proto::ulimits::ALL.iter().map(|known| known.name));
            format!("there is no limit \"{}\"; use one of: {}", clip(name, 40), known.join(", "))
        }
        Some(known) if *hard > known.max => format!("{name} can be at most {} in a Run", known.max),
        Some(_) if soft > hard => format!("the soft limit of {name} is above its hard limit"),
        Some(_) => return Ok(()),
    };
    Err(Error::invalid("ulimits", problem))
}
