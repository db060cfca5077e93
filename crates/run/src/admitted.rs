//! The proof that the gate has admitted a piece of work. [`Call::start`](crate::Call::start) and
//! [`Runs::create`](crate::Runs::create) require an [`Admitted`], which another crate can get only from an
//! [`Admitter`].
//!
//! The gate depends on this crate, so the type cannot be the gate's own. Instead the daemon has a single
//! [`Admitter`], which the gate takes when it is built. The only other source of an [`Admitted`] is this
//! crate's `owned`, which starts the Runs and calls of MCP servers.

use sandboxd_model::{AuditEntry, CallAdmission, Error, IdempotencyKey, Reason, Result, RunSpec};

/// The right to admit work. See [`Runs::take_admitter`](crate::Runs::take_admitter).
pub struct Admitter(pub(super) ());

/// The right to start one call or to create one Run.
pub struct Admitted(Source);

enum Source {
    /// The gate has admitted a caller's request.
    Request(Box<CallAdmission>),
    /// The daemon acts for an MCP session or installation that the gate admitted earlier.
    McpServer,
}

impl Admitter {
    /// Issues the proof for work that the gate has already admitted, and so checks nothing. `entry` is the
    /// audit entry of the work's start.
    pub fn issue(&self, entry: Option<AuditEntry>, key: Option<IdempotencyKey>) -> Admitted {
        Admitted(Source::Request(Box::new(CallAdmission { entry, key })))
    }
}

impl Admitted {
    pub(super) fn for_mcp_server() -> Self {
        Self(Source::McpServer)
    }

    /// Uses up the right, and returns the audit entry and the key to store with the work. `spec` describes
    /// the Run that the work is for. A right from [`Admitted::for_mcp_server`] is valid only for an MCP
    /// server's Run.
    pub(super) fn redeem(self, spec: &RunSpec) -> Result<CallAdmission> {
        match self.0 {
            Source::Request(admission) => Ok(*admission),
            Source::McpServer if spec.server.is_some() => Ok(CallAdmission::default()),
            Source::McpServer => Err(Error::new(Reason::Internal, "the gate has not admitted this work")),
        }
    }
}
