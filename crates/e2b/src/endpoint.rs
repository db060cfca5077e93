//! The state that all connections share.

use std::sync::Arc;

use axum::Router;

use crate::host::Domain;
use crate::key::Key;
use crate::search::Search;
use crate::{control, envd, interpreter};

pub struct Endpoint {
    pub keys: Vec<Arc<Key>>,
    pub domain: Domain,
    pub has_tls: bool,
    pub control: Router,
    pub envd: Router,
    pub interpreter: Router,
    pub search: Search,
}

impl Endpoint {
    pub fn new(keys: Vec<Key>, domain: Domain, has_tls: bool) -> Self {
        let keys = Vec::from_iter(keys.into_iter().map(Arc::new));
        Self {
            search: Search::start(keys.clone()),
            keys,
            domain,
            has_tls,
            control: control::router(),
            envd: envd::router(),
            interpreter: interpreter::router(),
        }
    }
}
