//! Decides what a copy, which is a Run created from a snapshot, inherits from the saved Run. The inherited
//! values are then checked as if the caller had requested them. These are pure functions, which `create_run`
//! applies before and after `run_rules`.

use super::run_rules::RunRequest;
use sandboxd_backend::microvm::Shape;
use sandboxd_model::units::format_size;
use sandboxd_model::{
    BackendKind, CallDefaults, Caller, Error, Mount, Reason, Result, RunSpec, SystemSettings,
};

/// Fills in the request's unset fields from the saved Run. Egress, secrets, networks, volumes and write access
/// to mounts are never inherited.
pub fn inherit(request: RunRequest, saved: &RunSpec, caller: &Caller) -> Result<RunRequest> {
    if !request.image.is_empty() {
        return Err(Error::invalid("image", "a snapshot has its own image; leave it out"));
    } else if !caller.is_admin && !["", &saved.profile].contains(&&request.profile[..]) {
        // Otherwise state that was created under one profile's rules would gain another profile's grants.
        let problem = format!("a copy keeps its snapshot's profile, {}; leave it out", saved.profile);
        return Err(Error::for_field(Reason::AboveProfileMax, "profile", problem));
    }
    let or_saved =
        |requested: String, saved: &String| if requested.is_empty() { saved.clone() } else { requested };
    let is_placeholder = |value: &String| saved.secrets.iter().any(|secret| secret.placeholder == *value);
    let env = saved.defaults.env.clone().into_iter().filter(|(_, value)| !is_placeholder(value));
    let is_replaced =
        |mount: &&Mount| request.mounts.iter().any(|requested| requested.target == mount.target);
    let kept = saved.granted.mounts.iter().filter(|mount| !is_replaced(mount));
    // All copies see the same folder of the host, so one copy's writes would change it for the others.
    let kept = kept.map(|mount| Mount { writable: false, allow_commits: false, ..mount.clone() });
    let (caps, system) = (saved.granted.caps, saved.system.clone());
    let kept_tmpfs = system
        .tmpfs
        .into_iter()
        .filter(|old| request.system.tmpfs.iter().all(|new| new.target != old.target));
    let system = SystemSettings {
        tmpfs: kept_tmpfs.chain(request.system.tmpfs.iter().cloned()).collect(),
        hostname: or_saved(request.system.hostname, &system.hostname),
        extra_hosts: system.extra_hosts.into_iter().chain(request.system.extra_hosts).collect(),
        ulimits: system.ulimits.into_iter().chain(request.system.ulimits).collect(),
    };
    Ok(RunRequest {
        profile: or_saved(request.profile, &saved.profile),
        backend: request.backend.or(Some(saved.backend)),
        image: saved.image.clone(),
        cpus: request.cpus.or(Some(caps.cpus)),
        memory: request.memory.or(Some(caps.memory)),
        disk: request.disk.or(Some(caps.disk)),
        pids: request.pids.or(Some(caps.pids)),
        mounts: request.mounts.iter().cloned().chain(kept).collect(),
        labels: saved.labels.clone().into_iter().chain(request.labels).collect(),
        defaults: CallDefaults {
            env: env.chain(request.defaults.env).collect(),
            user: or_saved(request.defaults.user, &saved.defaults.user),
            workdir: or_saved(request.defaults.workdir, &saved.defaults.workdir),
        },
        system,
        ..request
    })
}

/// Fails if the spec changes something that a copy must keep, such as the backend or the image. Then it
/// gives the spec the saved Run's image and secret placeholders.
pub fn match_saved_run(spec: &mut RunSpec, saved: &RunSpec) -> Result<()> {
    let cannot_change =
        |field, what: String| Err(Error::invalid(field, format!("a copy keeps its snapshot's {what}")));
    let (caps, old) = (spec.granted.caps, saved.granted.caps);
    if spec.backend != saved.backend {
        return cannot_change("backend", "backend; leave it out".into());
    } else if spec.backend == BackendKind::Jail && caps.disk < old.disk {
        // A smaller disk might not have room for changes to the files that the copy inherits.
        return cannot_change(
            "caps.disk_bytes",
            format!("disk, of {}, or has a larger one", format_size(old.disk)),
        );
    } else if spec.backend == BackendKind::Microvm && caps.disk != old.disk {
        return cannot_change("caps.disk_bytes", format!("disk, of {}", format_size(old.disk)));
    } else if spec.image != saved.image && !is_pinned_to(&spec.image, saved) {
        let problem = format!("the profile pins {}, which is not the snapshot's image", spec.image);
        return Err(Error::for_field(Reason::AboveProfileMax, "snapshot", problem));
    }
    if spec.backend == BackendKind::Microvm {
        let (shape, old_shape) = (Shape::for_caps(&caps), Shape::for_caps(&old));
        let mount_paths = |spec: &RunSpec| {
            Vec::from_iter(
                spec.granted.mounts.iter().map(|mount| (mount.source.clone(), mount.target.clone())),
            )
        };
        if shape.vcpus != old_shape.vcpus {
            return cannot_change(
                "caps.cpus",
                format!("vCPUs, so this must round up to {}", old_shape.vcpus),
            );
        } else if shape.memory != old_shape.memory {
            return cannot_change("caps.memory_bytes", format!("memory, of {}", format_size(old.memory)));
        } else if shape != old_shape {
            return cannot_change("caps.pids", format!("RAM, which was sized for {} processes", old.pids));
        } else if mount_paths(spec) != mount_paths(saved) {
            return cannot_change(
                "mounts",
                "mounts on a microVM, and can have no others, not even its profile's".into(),
            );
        } else if spec.system.tmpfs != saved.system.tmpfs {
            return cannot_change("tmpfs", "folders in memory on a microVM; leave them out".into());
        } else if saved.allow_root && !spec.allow_root {
            let problem = "the profile forbids root, whose processes the snapshot may have";
            return Err(Error::for_field(Reason::AboveProfileMax, "snapshot", problem));
        } else if saved.allow_32_bit && !spec.allow_32_bit {
            let problem = "the profile lacks `allow_32_bit`, which the snapshot's processes would keep";
            return Err(Error::for_field(Reason::AboveProfileMax, "snapshot", problem));
        }
        // The guest's filters and its root filesystem were built for this setting.
        spec.allow_32_bit = saved.allow_32_bit;
    }
    for secret in &mut spec.secrets {
        if let Some(old) = saved.secrets.iter().find(|old| old.name == secret.name) {
            let variables = spec.defaults.env.values_mut().filter(|value| **value == secret.placeholder);
            variables.for_each(|value| value.clone_from(&old.placeholder));
            secret.placeholder.clone_from(&old.placeholder);
        }
    }
    spec.stored_image = saved.stored_image.clone();
    spec.image_trust_variables = saved.image_trust_variables.clone();
    Ok(())
}

/// Returns whether a copy may get processes that lack `no_new_privs`. A jail's snapshot has only files.
pub fn keeps_setuid_processes(saved: &RunSpec) -> bool {
    saved.backend == BackendKind::Microvm && saved.allow_setuid
}

fn is_pinned_to(name: &str, saved: &RunSpec) -> bool {
    saved
        .stored_image
        .as_ref()
        .is_some_and(|image| name.ends_with(&format!("@{}", image.digest.to_oci_string())))
}
