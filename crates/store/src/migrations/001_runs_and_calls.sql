-- `record` is the JSON of a RunRecord or a CallRecord. The other columns repeat what queries need of it.
-- `seq` orders a listing and is its page token, so it is never used twice.

CREATE TABLE runs (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    end_time INTEGER, -- Unix seconds; NULL while it runs
    record TEXT NOT NULL
) STRICT;

CREATE TABLE calls (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    ended INTEGER NOT NULL, -- 0 while it runs; then its place in the order in which its Run's calls ended
    record TEXT NOT NULL
) STRICT;

CREATE INDEX calls_by_run ON calls (run_id, ended);
