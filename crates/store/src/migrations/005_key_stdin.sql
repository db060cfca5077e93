-- Hashes of what was written to the stdin of a command that has a key, to compare the stdin of a repeat with.
CREATE TABLE key_stdin (
    key_id BLOB PRIMARY KEY REFERENCES keys (id) ON DELETE CASCADE,
    call_id TEXT NOT NULL UNIQUE,
    caller TEXT NOT NULL,
    record TEXT NOT NULL
) STRICT, WITHOUT ROWID;
