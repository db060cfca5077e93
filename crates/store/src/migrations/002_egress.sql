-- What a Run has transferred, against its cap.
ALTER TABLE runs ADD COLUMN egress_bytes INTEGER NOT NULL DEFAULT 0;

-- The names that a Run has looked up. `place` counts from 0, and gives the address that stands for the name.
CREATE TABLE egress_names (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    place INTEGER NOT NULL,
    record TEXT NOT NULL, -- the name, as JSON
    PRIMARY KEY (run_id, place)
) STRICT, WITHOUT ROWID;
