//! The format of one line of the audit log, and the hash chain that links the lines.
//!
//! A line is a JSON object whose last field is `hash`. That hash covers the line's own bytes up to
//! `,"hash":`, so it can be checked without a JSON library. `writer` builds lines here, and `verify` checks
//! them here.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use sandboxd_model::{AuditEntry, Digest};

const BEFORE_HASH: &str = ",\"hash\":\"";
const AFTER_HASH: &str = "\"}\n";

/// Identifies the last record of a chain. The default value stands for an empty chain.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Head {
    pub seq: u64,
    pub hash: Digest,
}

/// One line of the log, without its own hash.
#[derive(Serialize, Deserialize)]
pub struct Record<E = AuditEntry> {
    pub seq: u64,
    pub time: String,
    #[serde(flatten)]
    pub entry: E,
    /// The hash of the previous record.
    pub prev: Digest,
}

impl Head {
    /// Appends the next record of the chain to `lines`, and advances `self` to that record.
    pub fn append(&mut self, entry: &AuditEntry, lines: &mut Vec<u8>) -> serde_json::Result<()> {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut line = serde_json::to_vec(&Record { seq: self.seq + 1, time, entry, prev: self.hash })?;
        // The closing brace is removed, because the hash field comes before it.
        line.pop();
        *self = Self { seq: self.seq + 1, hash: Digest::sha256(&line) };
        lines.extend(line);
        lines.extend(format!("{BEFORE_HASH}{}{AFTER_HASH}", self.hash).as_bytes());
        Ok(())
    }
}

/// Parses a line, including its newline, and checks its hash. The error is a phrase for a longer message.
pub fn parse_and_check(line: &[u8]) -> Result<(Record, Head), &'static str> {
    let split = || {
        let (content, hash) =
            str::from_utf8(line).ok()?.strip_suffix(AFTER_HASH)?.rsplit_once(BEFORE_HASH)?;
        Some((serde_json::from_slice::<Record>(line).ok()?, content, Digest::parse(hash)?))
    };
    let (record, content, hash) = split().ok_or("it is not a whole record")?;
    let head = Head { seq: record.seq, hash };
    if Digest::sha256(content) == hash {
        Ok((record, head))
    } else {
        Err("the record was changed: it does not have the hash that it states")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_text_stays_one_line_and_no_bit_of_it_can_change(text in r#"(\PC|\n|,"hash":"){0,20}"#, at: prop::sample::Index, bit in 0..8u8) {
            let (mut head, mut line) = (Head::default(), Vec::new());
            head.append(&AuditEntry { target: text.clone(), ..AuditEntry::default() }, &mut line).unwrap();
            prop_assert_eq!(line.iter().filter(|byte| **byte == b'\n').count(), 1);
            let (record, checked) = parse_and_check(&line).unwrap();
            prop_assert_eq!((record.entry.target, checked), (text, head));
            *at.get_mut(&mut line) ^= 1u8 << bit;
            prop_assert!(parse_and_check(&line).is_err());
        }
    }
}
