//! The defaults for a call, which both a Run and an image can have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub type Environment = BTreeMap<String, String>;

/// The environment, user and working directory that a Run's calls get unless they set their own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallDefaults {
    pub env: Environment,
    pub user: String,
    pub workdir: String,
}
