//! The daemon's side of remote servers. An unprivileged helper process, from the `mcp-remote` crate, speaks
//! HTTP and OAuth. The daemon keeps the credentials and makes the connections, and parses nothing from the
//! far side.
//!
//! ```text
//! session ─▶ transport ─▶ helper (relay) ───┐
//!            tokens ────▶ helper (refresh) ─┼─▶ access ─▶ egress rules ─▶ the server, or its issuer
//! gate ────▶ login ─────▶ helper (login) ───┘
//! ```
//!
//! A session's helper gets the access token for each request, and can reach only the server. The refresh
//! token and the client's secret go only to the short-lived helpers. `login_store` keeps them on disk, and
//! `errors` tells the model what a person must do.

mod access;
mod errors;
mod helper;
mod login;
mod login_store;
mod tokens;
mod transport;

pub use self::errors::is_lost_session;
pub use self::login::{LoginRequest, LoginStep, OAuthExchanges};
pub use self::login_store::LoginState;
pub use self::transport::Remote;
