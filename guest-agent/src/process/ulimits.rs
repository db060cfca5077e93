//! Converts the ulimits in a `Start` request to the values that `child` passes to `setrlimit`.

use rustix::process::{Resource, Rlimit, getrlimit};
use sandboxd_proto::v1::Ulimit;

/// Fails, with a message for the caller, if a hard limit is above the one that the Run has inherited.
pub fn resolve(Ulimit { name, soft, hard }: &Ulimit) -> Result<(Resource, Rlimit), String> {
    let resource = resource(name).ok_or_else(|| format!("there is no ulimit {name}"))?;
    // A negative value means no limit.
    let [current, maximum] = [soft, hard].map(|value| u64::try_from(*value).ok());
    match getrlimit(resource).maximum {
        Some(inherited) if maximum.is_none_or(|wanted| wanted > inherited) => {
            Err(format!("the ulimit {name} can be at most {inherited} here; create a Run that asks for less"))
        }
        _ => Ok((resource, Rlimit { current, maximum })),
    }
}

fn resource(name: &str) -> Option<Resource> {
    Some(match name {
        "as" => Resource::As,
        "cpu" => Resource::Cpu,
        "data" => Resource::Data,
        "fsize" => Resource::Fsize,
        "locks" => Resource::Locks,
        "memlock" => Resource::Memlock,
        "msgqueue" => Resource::Msgqueue,
        "nice" => Resource::Nice,
        "nofile" => Resource::Nofile,
        "nproc" => Resource::Nproc,
        "rss" => Resource::Rss,
        "rtprio" => Resource::Rtprio,
        "rttime" => Resource::Rttime,
        "sigpending" => Resource::Sigpending,
        "stack" => Resource::Stack,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_agent_knows_every_limit_that_the_daemon_accepts() {
        for known in sandboxd_proto::ulimits::ALL {
            assert!(super::resource(known.name).is_some(), "{}", known.name);
        }
    }
}
