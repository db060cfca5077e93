//! The form of one line. Its hash is of its own bytes up to `,"hash":`, so checking it takes no JSON library.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::{Digest, Entry};

const BEFORE_HASH: &str = ",\"hash\":\"";
const AFTER_HASH: &str = "\"}\n";

/// Names a record. The default is what comes before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Head {
    pub seq: u64,
    pub hash: Digest,
}

#[derive(Serialize, Deserialize)]
pub struct Record<E = Entry> {
    pub seq: u64,
    pub time: String,
    #[serde(flatten)]
    pub entry: E,
    pub prev: Digest,
}

impl Head {
    /// Adds to `lines` the record that follows this one, and becomes that.
    pub fn append(&mut self, entry: &Entry, lines: &mut Vec<u8>) -> serde_json::Result<()> {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut line = serde_json::to_vec(&Record { seq: self.seq + 1, time, entry, prev: self.hash })?;
        line.pop();
        *self = Self { seq: self.seq + 1, hash: Digest::of(&line) };
        lines.extend(line);
        lines.extend(format!("{BEFORE_HASH}{}{AFTER_HASH}", self.hash).as_bytes());
        Ok(())
    }
}

/// Reads a line, with its newline. The error is a clause.
pub fn check(line: &[u8]) -> Result<(Record, Head), &'static str> {
    let split = || {
        let (content, hash) =
            str::from_utf8(line).ok()?.strip_suffix(AFTER_HASH)?.rsplit_once(BEFORE_HASH)?;
        Some((serde_json::from_slice::<Record>(line).ok()?, content, Digest::parse(hash)?))
    };
    let (record, content, hash) = split().ok_or("it is not a whole record")?;
    let head = Head { seq: record.seq, hash };
    if Digest::of(content) == hash {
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
            head.append(&Entry { target: text.clone(), ..Entry::default() }, &mut line).unwrap();
            prop_assert_eq!(line.iter().filter(|byte| **byte == b'\n').count(), 1);
            let (record, checked) = check(&line).unwrap();
            prop_assert_eq!((record.entry.target, checked), (text, head));
            *at.get_mut(&mut line) ^= 1u8 << bit;
            prop_assert!(check(&line).is_err());
        }
    }
}
