//! Shows the policy what linked Runs can reach together. Runs that share a network or a volume can relay for each
//! other, so a rule about one Run's hosts, secrets or mounts must hold for all of them combined.

use serde_json::{Value, json};

use super::operation::{LinkedRun, add_commit_mounts, mount_argument, run_arguments};
use sandboxd_model::{CombinedAccess, Error, Result, RunSpec, limits};

/// A Run that is new or is changing, and the Runs that it is linked to.
pub struct LinkedRuns {
    others: Vec<RunSpec>,
    access: CombinedAccess,
}

impl LinkedRuns {
    /// `field` is the part of the request to blame if the Runs have too much to show.
    pub fn new(field: &str, spec: &RunSpec, others: Vec<RunSpec>) -> Result<Self> {
        let access = CombinedAccess::of(others.iter().chain([spec]));
        if access.allow.len() > limits::RULES || access.mounts.len() > limits::RULES {
            let max = limits::RULES;
            let problem =
                format!("linked Runs can have {max} different rules and {max} different mounts together");
            return Err(Error::invalid(field, problem));
        }
        Ok(Self { others, access })
    }

    /// Adds a Run's networks and volumes to the arguments of `update_egress`, with the combined hosts and
    /// secrets.
    pub fn egress_arguments(&self, mut arguments: Value, spec: &RunSpec) -> Value {
        arguments["networks"] = spec.networks.iter().map(|network| &network.name[..]).collect();
        arguments["volumes"] = spec.volumes.iter().map(|volume| &volume.name[..]).collect();
        arguments["allow"] = json!(self.access.allow);
        arguments["host_ports"] = json!(self.access.host_ports);
        arguments["secrets"] = json!(self.access.secrets);
        arguments
    }

    /// Does the same for the arguments of `create_run`, which have mounts and the caller's secrets too.
    pub fn run_arguments(&self, arguments: Value, spec: &RunSpec) -> Value {
        let mut arguments = self.egress_arguments(arguments, spec);
        arguments["own_secrets"] = json!(self.access.own_secrets);
        arguments["mounts"] = self.access.mounts.iter().map(mount_argument).collect();
        add_commit_mounts(&mut arguments, &self.access.mounts);
        arguments
    }

    /// Describes the creation of each of the other Runs, as if it had asked for the combined access.
    pub fn as_created(&self) -> Vec<LinkedRun> {
        self.for_each_that_gains(|spec| {
            let has_own_image = spec.stored_image.as_ref().is_some_and(|image| image.tenant.is_some());
            self.run_arguments(run_arguments(spec, json!(spec.defaults.env), has_own_image), spec)
        })
    }

    /// Describes a change of egress as if it were made for each of the other Runs.
    pub fn as_changed(&self, change: &Value) -> Vec<LinkedRun> {
        self.for_each_that_gains(|spec| self.egress_arguments(change.clone(), spec))
    }

    /// Leaves out each Run that has all of the combined access by itself.
    fn for_each_that_gains(&self, arguments: impl Fn(&RunSpec) -> Value) -> Vec<LinkedRun> {
        let describe = |spec: &RunSpec| LinkedRun {
            profile: spec.profile.clone(),
            labels: spec.labels.clone(),
            arguments: arguments(spec),
        };
        self.others.iter().filter(|spec| CombinedAccess::of([*spec]) != self.access).map(describe).collect()
    }
}
