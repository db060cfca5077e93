//! Decides whether a pooled sandbox, which was built earlier, is the same as one that would be built now.
//!
//! Two things must match: the parts of the Run's spec that a build uses ([`same_pool_key`]), and the files on
//! the host that the sandbox is made from ([`host_fingerprint`]). The `run` crate's pools check both.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::host_context::HostContext;
use super::microvm::Artifacts;
use super::writable_mounts::{self, GitProtections};
use sandboxd_host::fingerprint;
use sandboxd_model::MicrovmConfig;
use sandboxd_model::{Allowance, BackendKind, CallDefaults, RunSpec, SystemSettings};

/// Whether a sandbox that was built for one spec can serve the other. The specs may differ only in settings
/// that a sandbox receives after it is built, or does not need at all.
pub fn same_pool_key(one: &RunSpec, other: &RunSpec) -> bool {
    pool_key(one) == pool_key(other)
}

/// Returns the parts of `spec` that affect a build. The pattern names every field, so that a new field cannot
/// be overlooked.
fn pool_key(spec: &RunSpec) -> impl PartialEq {
    let RunSpec {
        backend,
        image,
        stored_image,
        snapshot,
        allow_root,
        allow_32_bit,
        is_build_step,
        granted: Allowance { caps, mounts, ttl: _, timeout: _, output: _, egress: _ },
        defaults: CallDefaults { user, workdir, env: _ },
        secrets,
        server,
        needs_hold: _,
        // Each call tells the agent whether it may use setuid programs.
        allow_setuid: _,
        // A daemon has only one certificate, and a Run gets it if it has secrets. The pool key records
        // whether it has any.
        broker_certificate: _,
        image_trust_variables,
        name: _,
        tenant: _,
        profile: _,
        max: _,
        labels: _,
        networks,
        volumes,
        // Each call tells the agent its ulimits.
        system: SystemSettings { hostname, extra_hosts, tmpfs, ulimits: _ },
        pause_at_deadline: _,
        max_pause: _,
    } = spec;
    let image = (image, stored_image.as_ref().map(|link| link.tree), snapshot, image_trust_variables);
    let read_only_root = server.as_ref().map(|server| server.read_only_root);
    (
        backend,
        image,
        allow_root,
        allow_32_bit,
        is_build_step,
        caps,
        mounts,
        user,
        workdir,
        secrets.is_empty(),
        read_only_root,
        (networks, volumes, hostname, extra_hosts, tmpfs),
    )
}

/// Returns a fingerprint of everything on the host that a sandbox for `spec` is made from: its image, its
/// mounts and, for a microVM, the kernel and Firecracker. It fails if a build would refuse any of those.
pub fn host_fingerprint(host: &HostContext, microvm: &MicrovmConfig, spec: &RunSpec) -> Result<String> {
    let artifacts = match spec.backend {
        BackendKind::Jail => None,
        BackendKind::Microvm => Some(Artifacts::open(microvm, host)?.fingerprint),
    };
    let image = host.images.version(spec)?;
    let sources = host.open_mounts(spec)?;
    writable_mounts::check_free_space(&spec.granted.mounts, &sources, host.mount_reserve())?;
    let protections =
        (GitProtections::preview(&spec.granted.mounts, &sources)?.fingerprint(), host.mount_reserve());
    let sources = sources.into_iter().map(|source| {
        File::from(source).metadata().map(|found| (found.dev(), found.ino(), found.uid(), found.gid()))
    });
    Ok(fingerprint((artifacts, image, protections, sources.collect::<Result<Vec<_>, _>>()?)))
}
