//! Classifies MCP requests by whether they use a server or leave state in it. That decides whether an idle
//! server may be stopped, and which requests `state_loss` refuses after a restart.

use sandboxd_parsers::jsonrpc::{
    DISCOVER, GET_PROMPT, INITIALIZE, LIST_PROMPTS, LIST_TOOLS, PING, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE,
};

/// The requests that a client sends just to connect to a server and to see what it offers.
const CONNECTION_METHODS: [&str; 8] = [
    INITIALIZE,
    DISCOVER,
    PING,
    SET_LEVEL,
    LIST_TOOLS,
    LIST_PROMPTS,
    "resources/list",
    "resources/templates/list",
];
/// The other requests that leave no state in a server, or only state that the session replays after a
/// restart.
const STATE_FREE_METHODS: [&str; 5] =
    [GET_PROMPT, SUBSCRIBE, UNSUBSCRIBE, "resources/read", "completion/complete"];
/// The requests that are never refused because of lost state. A client may give up on a server that fails
/// them.
const NEVER_REFUSED_METHODS: [&str; 8] =
    [INITIALIZE, DISCOVER, PING, SET_LEVEL, LIST_TOOLS, LIST_PROMPTS, SUBSCRIBE, UNSUBSCRIBE];

/// Whether this request counts as using the server, so that stopping the server afterwards could lose
/// something.
pub fn counts_as_use(method: &str) -> bool {
    !CONNECTION_METHODS.contains(&method)
}

/// Whether this request may leave state in the server. Any method that is not known to be harmless may.
pub fn may_leave_state(method: &str) -> bool {
    counts_as_use(method) && !STATE_FREE_METHODS.contains(&method)
}

/// Whether this request is sent even if the state that the client relies on has been lost.
pub fn is_never_refused(method: &str) -> bool {
    NEVER_REFUSED_METHODS.contains(&method)
}
