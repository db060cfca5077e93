-- The relayed MCP sessions that their clients can resume after a restart of the daemon.
CREATE TABLE mcp_sessions (
    id TEXT PRIMARY KEY,
    spent TEXT NOT NULL DEFAULT '{}', -- what the session has spent of its budget, as JSON
    record TEXT NOT NULL
) STRICT;

-- The fingerprints of a session's tool calls, for a policy that looks for repeats.
CREATE TABLE mcp_writes (
    session_id TEXT NOT NULL REFERENCES mcp_sessions (id) ON DELETE CASCADE,
    record TEXT NOT NULL,
    PRIMARY KEY (session_id, record)
) STRICT, WITHOUT ROWID;
