UPDATE runs SET record = json_set(record, '$.spec.tenant', owner);

-- What a Run has spent of its budget, as JSON.
ALTER TABLE runs ADD COLUMN spent TEXT NOT NULL DEFAULT '{}';

-- The highest `ended` among its Run's calls when it began.
ALTER TABLE calls ADD COLUMN began INTEGER NOT NULL DEFAULT 0;

-- Rows lie in the order in which they were made, so that new and expiring ones each touch few pages.
CREATE TABLE keys (
    seq INTEGER PRIMARY KEY,
    id BLOB NOT NULL UNIQUE,
    fingerprint BLOB NOT NULL,
    tenant TEXT NOT NULL,
    expire_time INTEGER, -- Unix seconds; NULL while its command runs
    record TEXT NOT NULL,
    stdout BLOB NOT NULL DEFAULT x'',
    stderr BLOB NOT NULL DEFAULT x''
) STRICT;

CREATE INDEX keys_by_expiry ON keys (expire_time);

CREATE TABLE kept_output (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL) STRICT, WITHOUT ROWID;

CREATE TRIGGER output_is_kept AFTER UPDATE OF stdout, stderr ON keys BEGIN
    INSERT INTO kept_output
    VALUES (new.tenant, length(new.stdout) + length(new.stderr) - length(old.stdout) - length(old.stderr))
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;

CREATE TRIGGER output_is_dropped AFTER DELETE ON keys BEGIN
    UPDATE kept_output SET bytes = bytes - length(old.stdout) - length(old.stderr) WHERE tenant = old.tenant;
END;

CREATE TABLE approvals (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    requester TEXT NOT NULL,
    tenant TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    state TEXT NOT NULL,
    expire_time INTEGER NOT NULL, -- Unix seconds, rounded down
    change INTEGER NOT NULL UNIQUE, -- its place in the order in which approvals last changed
    record TEXT NOT NULL
) STRICT;

CREATE INDEX approvals_by_requester ON approvals (requester, expire_time);

-- What each tenant has spent on its latest day.
CREATE TABLE spending (tenant TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT, WITHOUT ROWID;

-- The fingerprints of a Run's commands, for a policy that looks for repeats.
CREATE TABLE writes (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    record TEXT NOT NULL,
    PRIMARY KEY (run_id, record)
) STRICT, WITHOUT ROWID;
