//! The queries on the `keys` table, which holds idempotency keys with their results and output.
//!
//! A key is claimed in the same transaction that stores the Run or the call that it starts, so `runs` and
//! `calls` use the free functions here. A tool call has no other record, so the gate claims its key directly.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension};

use super::{Store, Survives, erase, execute, now, space};
use sandboxd_model::{Digest, IdempotencyKey, KeyRecord, KeyedWork, ToolRecord, unix_seconds};

/// An output of this size is kept even when its tenant's share, or the store's share of the disk, is used up.
const ALWAYS_KEPT_BYTES: u64 = 4 << 10;

impl Store {
    /// Returns what is stored under a key, unless the key has expired.
    pub async fn key(&self, id: Digest) -> Result<Option<KeyRecord>> {
        let sql = "SELECT fingerprint, record, stdout, stderr FROM keys
                   WHERE id = ? AND (expire_time IS NULL OR expire_time >= ?)";
        self.with_connection(move |db| {
            let mut statement = db.prepare_cached(sql)?;
            let row =
                statement.query_row((id.0, now()), |row| <(_, String, Vec<u8>, Vec<u8>)>::try_from(row));
            let Some((fingerprint, work, stdout, stderr)) = row.optional()? else { return Ok(None) };
            let (fingerprint, work) = (Digest(fingerprint), serde_json::from_str(&work)?);
            Ok(Some(KeyRecord { fingerprint, work, output: [stdout.into(), stderr.into()] }))
        })
        .await
    }

    pub async fn claim_tool_key(&self, key: &IdempotencyKey, call: &ToolRecord) -> Result<()> {
        let (key, work) = (key.clone(), KeyedWork::Tool(call.clone()));
        self.commit(Survives::PowerCut, move |db| claim(db, &key, &work)).await
    }

    /// Stores the result of a tool call under its key. The answer is stored whole or, if it is too large, not
    /// at all.
    pub async fn complete_tool_key(
        &self,
        key: &IdempotencyKey,
        call: &ToolRecord,
        answer: &Bytes,
        session_id: &str,
    ) -> Result<()> {
        let session_id = session_id.to_owned();
        let (key, work, answer) = (key.clone(), KeyedWork::Tool(call.clone()), answer.clone());
        self.commit(Survives::PowerCut, move |db| {
            let fits = answer.len() as u64 <= output_limit(db, &key, answer.len())?;
            complete(db, &key, &work, &session_id, [if fits { &answer } else { &[] }, &[]])
        })
        .await
    }

    /// Deletes a key whose work never started, so that the key can be used again.
    pub async fn release_key(&self, key: &IdempotencyKey) -> Result<()> {
        let key = key.clone();
        self.with_connection(move |db| release(db, &key)).await
    }

    /// Sets an expiry time on the keys of commands whose results could not be stored. Such a key has no
    /// expiry time and no call, and would otherwise stay forever.
    pub async fn expire_orphaned_keys(&self, retention: Duration) -> Result<()> {
        let sql = "UPDATE keys SET expire_time = ? WHERE expire_time IS NULL
                   AND NOT EXISTS (SELECT 1 FROM calls WHERE id = keys.record ->> '$.call.record.id')";
        self.with_connection(move |db| execute(db, sql, [unix_seconds(SystemTime::now() + retention)])).await
    }
}

/// Inserts a key, replacing an expired key with the same id. Fails if the key is still in use.
pub(super) fn claim(db: &Connection, key: &IdempotencyKey, work: &KeyedWork) -> Result<()> {
    execute(db, "DELETE FROM keys WHERE id = ? AND expire_time < ?", (key.id.0, now()))?;
    // A command's key gets its expiry time only when the command ends, because a command may run for longer
    // than the key's retention.
    let expire_time = (!matches!(work, KeyedWork::Call { .. })).then(|| expire_time(key));
    let sql = "INSERT INTO keys (id, fingerprint, tenant, expire_time, record) VALUES (?, ?, ?, ?, ?)";
    execute(db, sql, (key.id.0, key.fingerprint.0, &key.tenant, expire_time, serde_json::to_string(work)?))
}

/// Stores the result and the output under a key, and restarts its retention. `source` is the id of the Run or
/// the MCP session that produced the output.
pub(super) fn complete(
    db: &Connection,
    key: &IdempotencyKey,
    work: &KeyedWork,
    source: &str,
    [stdout, stderr]: [&[u8]; 2],
) -> Result<()> {
    // The key is inserted again if necessary, because it may have expired while a tool call was running.
    let claim = "INSERT OR IGNORE INTO keys (id, fingerprint, tenant, record) VALUES (?, ?, ?, '')";
    execute(db, claim, (key.id.0, key.fingerprint.0, &key.tenant))?;
    let mut record = serde_json::to_string(work)?;
    let output_source = (key.is_automatic && stdout.len() + stderr.len() > 0).then_some(source);
    if output_source.is_some() {
        erase::pad(&mut record);
    }
    let sql =
        "UPDATE keys SET expire_time = ?, record = ?, stdout = ?, stderr = ?, output_source = ? WHERE id = ?";
    execute(db, sql, (expire_time(key), record, stdout, stderr, output_source, key.id.0))
}

pub(super) fn release(db: &Connection, key: &IdempotencyKey) -> Result<()> {
    execute(db, "DELETE FROM keys WHERE id = ?", [key.id.0])
}

/// Returns how many bytes of each stream may be stored, for an output of `bytes` bytes in total.
pub(super) fn output_limit(db: &Connection, key: &IdempotencyKey, bytes: usize) -> Result<u64> {
    if bytes as u64 > ALWAYS_KEPT_BYTES && !space::has_room_for_output(db, bytes as u64)? {
        return Ok(ALWAYS_KEPT_BYTES);
    }
    let mut statement = db.prepare_cached("SELECT bytes FROM kept_output WHERE tenant = ?")?;
    let kept: i64 = statement.query_row([&key.tenant], |row| row.get(0)).optional()?.unwrap_or(0);
    Ok(if kept as u64 + bytes as u64 <= key.max_tenant_output { key.max_output } else { ALWAYS_KEPT_BYTES })
}

fn expire_time(key: &IdempotencyKey) -> i64 {
    unix_seconds(SystemTime::now() + key.retention)
}
