-- One row, which counts the commits that were synced. The file `sync-mark` repeats it, so that a daemon can tell
-- when the database has lost some of them.
CREATE TABLE sync_mark (database_id INTEGER NOT NULL, commits INTEGER NOT NULL) STRICT;
INSERT INTO sync_mark VALUES (random() & 0x7fffffffffffffff, 0);

-- If this is set, the key's output is erased when the Run or the MCP session with this id ends.
ALTER TABLE keys ADD COLUMN output_source TEXT;

CREATE INDEX keys_by_output_source ON keys (output_source) WHERE output_source IS NOT NULL;
