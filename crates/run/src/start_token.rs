//! The proof that the gate has admitted a piece of work. [`Call::start`](crate::Call::start) and
//! [`Runs::create`](crate::Runs::create) require a [`StartToken`], which another crate can get only from a
//! [`StartTokenSource`].
//!
//! Those functions cannot require the gate's `Permit` directly, because the gate depends on this crate.
//! Instead the daemon has a single [`StartTokenSource`], which the gate takes when it is built. The only
//! other code that makes a token is this crate's `owned`, which starts the Runs and calls of MCP servers.

use sandboxd_model::{AuditEntry, CallAdmission, Error, IdempotencyKey, Reason, Result, RunSpec};

/// The right to issue tokens. See [`Runs::take_start_token_source`](crate::Runs::take_start_token_source).
pub struct StartTokenSource(pub(super) ());

/// The right to start one call or to create one Run.
pub struct StartToken(Origin);

enum Origin {
    /// The gate has admitted a caller's request.
    Request(Box<CallAdmission>),
    /// The daemon acts for an MCP session or installation that the gate admitted earlier.
    McpServer,
}

impl StartTokenSource {
    /// Issues a token for work that the gate has already admitted, and so checks nothing. `entry` is the
    /// audit entry of the work's start.
    pub fn issue(&self, entry: Option<AuditEntry>, key: Option<IdempotencyKey>) -> StartToken {
        StartToken(Origin::Request(Box::new(CallAdmission { entry, key })))
    }
}

impl StartToken {
    pub(super) fn for_mcp_server() -> Self {
        Self(Origin::McpServer)
    }

    /// Uses up the token, and returns the audit entry and the key to store with the work. `spec` describes
    /// the Run that the work is for. A token from [`StartToken::for_mcp_server`] is valid only for an MCP
    /// server's Run.
    pub(super) fn redeem(self, spec: &RunSpec) -> Result<CallAdmission> {
        match self.0 {
            Origin::Request(admission) => Ok(*admission),
            Origin::McpServer if spec.server.is_some() => Ok(CallAdmission::default()),
            Origin::McpServer => Err(Error::new(Reason::Internal, "the gate has not admitted this work")),
        }
    }
}
