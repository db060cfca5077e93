//! Remembers which tools of one server instance the pin allows, so that a tool call need not list the tools
//! again. `tools` fills the cache, and `reader` invalidates it when the server announces a change.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::list::ListItem;
use super::server_store::PinStamp;
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MCP_TOOLS};
use sandboxd_model::lock;

/// Whether the pin allows a tool.
#[derive(Clone)]
pub enum Verdict {
    /// The tool may be called. This holds its input schema.
    Callable(Arc<str>),
    /// The tool is withheld. This holds the reason, as a clause that can follow "because".
    Withheld(&'static str),
}

/// Caches the verdicts on the tools that one server instance has listed.
#[derive(Default)]
pub struct VerdictCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    verdicts: HashMap<String, Verdict>,
    bytes: usize,
    /// Identifies the pin that the verdicts are based on.
    pin: PinStamp,
    /// How many times the server has announced that its tools have changed.
    change_count: u64,
}

impl VerdictCache {
    /// Discards all the verdicts, because the server's tools have changed.
    pub fn invalidate(&self) {
        let mut cache = lock(&self.0);
        *cache = CacheState { change_count: cache.change_count + 1, ..CacheState::default() };
    }

    pub fn change_count(&self) -> u64 {
        lock(&self.0).change_count
    }

    pub fn get(&self, name: &str, pin: PinStamp) -> Option<Verdict> {
        let cache = lock(&self.0);
        cache.verdicts.get(name).filter(|_| cache.pin == pin).cloned()
    }

    /// Caches the verdicts, unless the tools have changed since they were listed. `change_count` is the count
    /// from before the list was requested.
    pub fn record(&self, evaluated: &[(ListItem, Verdict)], pin: PinStamp, change_count: u64) {
        let mut cache = lock(&self.0);
        if cache.pin != pin || cache.bytes > MCP_MESSAGE_BYTES || cache.verdicts.len() > MCP_TOOLS {
            *cache = CacheState { pin, change_count: cache.change_count, ..CacheState::default() };
        }
        if cache.change_count == change_count {
            cache.bytes += evaluated.iter().map(|(tool, _)| tool.definition.len()).sum::<usize>();
            cache
                .verdicts
                .extend(evaluated.iter().map(|(tool, verdict)| (tool.name.clone(), verdict.clone())));
        }
    }
}
