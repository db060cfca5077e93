//! The id that pairs a JSON-RPC request with its response. `message` and `outline` both read ids.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::json;
use sandboxd_model::random_id;

pub const MAX_ID_BYTES: usize = 512;

/// A JSON-RPC id, as normalized JSON text, so that equal ids compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(String);

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        let value: Value =
            serde_json::from_str(Some(text).filter(|text| text.len() <= MAX_ID_BYTES)?).ok()?;
        (value.is_string() || value.is_i64() || value.is_u64()).then(|| Self(value.to_string()))
    }

    /// Returns an id for a request that sandboxd makes itself. It cannot collide with a client's id.
    pub fn random() -> Self {
        Self::from_text(&format!("sandboxd-{}", random_id()))
    }

    pub fn from_text(text: &str) -> Self {
        Self(json::quote(text))
    }

    pub fn as_json(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
