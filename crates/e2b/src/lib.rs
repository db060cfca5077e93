//! Serves E2B's protocol by calling the public API of sandboxd.
//!
//! `server` accepts connections within the limits of `connections`. `routing` authenticates each request and
//! passes it to one of four handlers:
//! - `control` and `templates` are E2B's REST API, which takes an API key.
//! - `envd` is the API for the commands and files of one sandbox.
//! - `interpreter` runs code in one sandbox.
//! - `proxy` relays HTTP to any other port of one sandbox.
//!
//! The daemon holds all lasting state. A sandbox is a Run with the labels of `settings`, a template is a set
//! of images, and a token is derived from a `key`, so a restart loses only the builds that are in progress.

mod advice;
mod client;
mod connections;
mod control;
mod endpoint;
mod envd;
mod error;
mod host;
mod interpreter;
mod key;
mod key_file;
mod messages;
mod metrics;
mod pages;
mod proxy;
mod routing;
mod sandbox;
mod search;
mod server;
mod settings;
mod signature;
mod templates;

pub use self::client::Client;
pub use self::key::Key;
pub use self::key_file::{KeyEntry, read_key_file, read_or_generate_key};
pub use self::server::{Server, TlsFiles};
