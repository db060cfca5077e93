-- The marks that each step of a caller has used, for the policy's `step_marks`.
CREATE TABLE steps (id BLOB PRIMARY KEY, record TEXT NOT NULL) STRICT, WITHOUT ROWID;
