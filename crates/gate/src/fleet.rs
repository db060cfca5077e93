//! Checks that a fleet's proxy has sent a request with an idempotency key, a network or a volume to the right
//! node.
//!
//! In a fleet, each key that a caller chooses is stored on one node, which is called the key's home. Any other
//! node would take a repeated key for a new key, and do the work again. So would a home that has been
//! reinstalled. `deploy/fleet/haproxy.cfg.tpl` is the proxy's side of these checks.

use std::path::Path;
use std::{fs, io};

use anyhow::Context;

use sandboxd_model::{Error, Reason, Result};

/// What a fleet's proxy says, in the headers of a request, about why it chose this node.
#[derive(Clone, Default)]
pub struct Routing {
    pub key: KeyRouting,
    /// The group of networks and volumes by which the proxy chose. A name's group is its part before the first
    /// dot. The proxy sets this for every `CreateRun`, to text that is no name if it chose by something else.
    pub group: Option<String>,
}

#[derive(Clone, Default)]
pub enum KeyRouting {
    /// The request did not come through a proxy, or it names a Run or a snapshot on this node.
    #[default]
    Direct,
    /// The proxy takes this node for the home of the request's key. `state_id` is the id that the node's state
    /// directory had when the node became a home.
    ToHome { state_id: String },
    /// The proxy picked any node, because it found no key of the caller's choice to route by. The request
    /// may still have such a key where the proxy cannot see it, and is then refused.
    AwayFromHome,
}

/// The id of this node's state directory. It is `None` outside a fleet.
pub struct StateId(Option<String>);

impl StateId {
    /// Reads the file that `deploy/fleet/start-daemon` creates.
    pub fn read(state_dir: &Path) -> anyhow::Result<Self> {
        let path = state_dir.join("fleet-id");
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self(None)),
            text => Ok(Self(Some(text.with_context(|| format!("read {}", path.display()))?.trim().into()))),
        }
    }

    pub fn is_in_fleet(&self) -> bool {
        self.0.is_some()
    }

    /// Fails if the request was meant for an earlier state directory. The proxy refuses such a request itself
    /// once Nomad has told it of the new directory, but it may be cut off from Nomad.
    pub fn check(&self, routing: &Routing) -> Result<()> {
        match &routing.key {
            KeyRouting::ToHome { state_id } if self.0.as_ref() != Some(state_id) => Err(Error::new(
                Reason::HomeReinstalled,
                "the home of this key has been reinstalled and has lost its keys; the operator should run \
                 `key-homes show`, and check that the proxy can reach Nomad",
            )),
            _ => Ok(()),
        }
    }
}

impl Routing {
    /// Fails unless the proxy chose this node for the group of each of these networks or volumes. Otherwise a
    /// second network or volume of the same name could come to exist on this node.
    pub fn check_group<'a>(&self, field: &str, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
        let is_direct = self.group.is_none() && matches!(self.key, KeyRouting::Direct);
        if is_direct || names.all(|name| name.split('.').next() == self.group.as_deref()) {
            return Ok(());
        }
        let problem = "in a fleet, the names of a Run's networks and volumes must be the same up to the first dot, \
                       such as `job.front` and `job.data`. For a copy of the snapshot `RUN.ready`, they must start \
                       with `RUN.`. The request must fit in 60 KiB";
        Err(Error::invalid(field, problem))
    }
}

/// The error for a key that the caller chose, in a request with [`KeyRouting::AwayFromHome`].
pub fn away_from_home() -> Error {
    let problem = "the fleet's proxy could not send this request to the home of its key. Keep a CreateRun under \
                   60 KiB. For tool calls, start the session with `own_keys=True` or `mcp run --own-keys`";
    Error::for_field(Reason::KeyAwayFromHome, "idempotency_key", problem)
}
