//! Finds sensitive or dangerous content in text and in JSON, and redacts it. The `mcp` crate decides what to
//! do about a match. Nothing here does I/O, and every scan takes time in proportion to its input, because a
//! hostile server chooses that input.
//!
//! `json` walks a document without building a tree, and `text` scans one string of it, with the help of
//! `escapes` and the `detectors`. Both collect [`Findings`]. `cut` shortens a document that is too large.

#![forbid(unsafe_code)]

mod cut;
mod detectors;
mod escapes;
mod findings;
mod json;
#[cfg(test)]
mod tests;
mod text;
mod tokens;

pub use self::cut::{cut_strings, cut_text};
pub use self::findings::{Counts, Findings, MAX_MATCHES, describe, placeholder};
pub use self::json::{scan_json, scan_message};
pub use self::text::scan_text;
