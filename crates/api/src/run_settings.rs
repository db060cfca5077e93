//! Converts a Run's networks, volumes and system settings from protobuf messages and back, for `from_wire` and
//! `to_wire`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandboxd_proto::v1;

use super::from_wire::{amount, in_range, parse_each};
use super::to_wire::int;
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::{
    Error, HostName, NetworkMembership, Result, RunSpec, SystemSettings, Tmpfs, Ulimit, VolumeMount, clip,
    parse_absolute_path,
};

/// A tmpfs of size 0 would have no limit.
const TMPFS_BYTES: Bounds<u64> = Bounds { min: 1, ..limits::MEMORY };
const DEFAULT_TMPFS_MODE: i32 = 0o1777;

pub fn networks(networks: Vec<v1::NetworkMembership>) -> Result<Vec<NetworkMembership>> {
    let convert = |(index, network): (usize, v1::NetworkMembership)| {
        let field = format!("networks[{index}].aliases");
        let aliases = parse_each(&field, &network.aliases, limits::ALIASES, HostName::parse)?;
        Ok(NetworkMembership { name: network.name, aliases, address: None })
    };
    networks.into_iter().enumerate().map(convert).collect()
}

pub fn volumes(volumes: Vec<v1::Volume>) -> Result<Vec<VolumeMount>> {
    let convert = |(index, volume): (usize, v1::Volume)| {
        Ok(VolumeMount {
            target: target(&format!("volumes[{index}].target"), &volume.target)?,
            size: amount(&format!("volumes[{index}].size_bytes"), volume.size_bytes, &limits::DISK)?,
            name: volume.name,
            read_only: volume.read_only,
            id: String::new(),
        })
    };
    volumes.into_iter().enumerate().map(convert).collect()
}

pub fn system(request: &v1::CreateRunRequest) -> Result<SystemSettings> {
    let extra_host = |(name, address): (&String, &String)| {
        let problem =
            |_| Error::invalid("extra_hosts", format!("\"{}\" is not an IP address", clip(address, 80)));
        Ok((name.clone(), address.parse().map_err(problem)?))
    };
    Ok(SystemSettings {
        hostname: request.hostname.clone(),
        extra_hosts: request.extra_hosts.iter().map(extra_host).collect::<Result<_>>()?,
        tmpfs: request.tmpfs.iter().enumerate().map(tmpfs).collect::<Result<_>>()?,
        ulimits: ulimits(&request.ulimits)?,
    })
}

fn target(field: &str, text: &str) -> Result<PathBuf> {
    parse_absolute_path(text).map_err(|problem| Error::invalid(field, format!("the target {problem}")))
}

fn tmpfs((index, tmpfs): (usize, &v1::Tmpfs)) -> Result<Tmpfs> {
    let field = |name| format!("tmpfs[{index}].{name}");
    let size =
        amount(&field("size_bytes"), tmpfs.size_bytes, &TMPFS_BYTES)?.map(|size| TMPFS_BYTES.check(size));
    Ok(Tmpfs {
        target: target(&field("target"), &tmpfs.target)?,
        size: size.transpose().map_err(|problem| Error::invalid(&field("size_bytes"), problem))?,
        mode: in_range(&field("mode"), tmpfs.mode.unwrap_or(DEFAULT_TMPFS_MODE), 0, 0o7777)?,
    })
}

fn ulimits(requested: &[v1::Ulimit]) -> Result<BTreeMap<String, Ulimit>> {
    let mut ulimits = BTreeMap::new();
    for (index, limit) in requested.iter().enumerate() {
        let field = format!("ulimits[{index}]");
        let value = |value: i64| in_range(&field, value, -1, i64::MAX).map(i64::cast_unsigned);
        let converted = Ulimit { soft: value(limit.soft)?, hard: value(limit.hard)? };
        if (&limit.name[..], converted) == ("core", Ulimit { soft: 0, hard: 0 }) {
            // That is what every Run has in effect.
            continue;
        }
        if ulimits.insert(limit.name.clone(), converted).is_some() {
            return Err(Error::invalid(
                &field,
                format!("{} is listed twice; drop one", clip(&limit.name, 40)),
            ));
        }
    }
    Ok(ulimits)
}

/// Returns a Run that has only these settings.
pub fn to_wire(spec: &RunSpec) -> v1::Run {
    let network = |network: &NetworkMembership| v1::NetworkMembership {
        name: network.name.clone(),
        aliases: network.aliases.iter().map(ToString::to_string).collect(),
        address: network.address.map(|address| address.to_string()).unwrap_or_default(),
    };
    let volume = |volume: &VolumeMount| v1::Volume {
        name: volume.name.clone(),
        target: volume.target.to_string_lossy().into(),
        read_only: volume.read_only,
        size_bytes: Some(int(spec.volume_size(volume))),
    };
    let SystemSettings { hostname, extra_hosts, tmpfs, ulimits } = &spec.system;
    v1::Run {
        networks: spec.networks.iter().map(network).collect(),
        volumes: spec.volumes.iter().map(volume).collect(),
        hostname: hostname.clone(),
        extra_hosts: extra_hosts.iter().map(|(name, address)| (name.clone(), address.to_string())).collect(),
        tmpfs: tmpfs.iter().map(sandboxd_run::wire_tmpfs).collect(),
        ulimits: ulimits.iter().map(sandboxd_run::wire_ulimit).collect(),
        pause_at_deadline: spec.pause_at_deadline,
        ..Default::default()
    }
}
