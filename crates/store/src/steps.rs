//! The queries on the `steps` table, which keeps the marks of callers' steps across a restart. The gate
//! defines the records.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Store, Survives, execute, records};
use sandboxd_model::Digest;

impl Store {
    /// Stores a step's record. The write is synced, because a conversation can outlast a power cut.
    pub async fn put_step(&self, id: Digest, record: &(impl Serialize + Sync)) -> Result<()> {
        let row = (id.0, serde_json::to_string(record)?);
        self.commit(Survives::PowerCut, move |db| execute(db, "REPLACE INTO steps VALUES (?, ?)", row)).await
    }

    pub async fn steps<T: DeserializeOwned + Send + 'static>(&self) -> Result<Vec<T>> {
        self.with_connection(|db| records(db, "SELECT record FROM steps", [])).await
    }

    pub async fn delete_steps(&self, ids: Vec<Digest>) -> Result<()> {
        self.commit(Survives::Crash, move |db| {
            ids.iter().try_for_each(|id| execute(db, "DELETE FROM steps WHERE id = ?", [id.0]))
        })
        .await
    }
}
