//! A map whose values exist only as long as somebody else holds them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

pub struct WeakMap<K, V>(HashMap<K, Weak<V>>);

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.get(key)?.upgrade()
    }

    /// Adds a value, and forgets the keys whose values are gone.
    pub fn insert(&mut self, key: K, value: V) -> Arc<V> {
        let value = Arc::new(value);
        self.0.retain(|_, value| value.strong_count() > 0);
        self.0.insert(key, Arc::downgrade(&value));
        value
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, Arc<V>)> {
        self.0.iter().filter_map(|(key, value)| Some((key, value.upgrade()?)))
    }
}
