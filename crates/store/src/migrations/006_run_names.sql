-- The name that the owner gave the Run. It is NULL if the Run has none, or if a newer Run has taken it.
ALTER TABLE runs ADD COLUMN name TEXT;

CREATE UNIQUE INDEX runs_by_name ON runs (name, owner) WHERE name IS NOT NULL;

-- This limits the search for an id prefix to the caller's own Runs.
CREATE INDEX runs_by_owner ON runs (owner);
