//! Verifies the audit log's hash chain. The daemon calls it for its own log, and the CLI for a copy.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use super::chain::{self, Head};
use super::files;
use sandboxd_model::{Digest, Error, Reason, Result};

/// Hashes that the operator kept outside the log, and against which the chain is checked.
#[derive(Clone, Copy)]
pub struct Anchors {
    /// The hash of the record just before the log's first record, if older records were archived.
    pub after: Option<Digest>,
    /// The hash of a record that the chain must contain.
    pub head: Option<Digest>,
}

/// The result of a successful verification: the number of records, and the hash of the last record.
pub struct Verified {
    pub records: u64,
    pub head: Digest,
}

/// Verifies the log at `path`, which is either the log's folder or one file that holds all of its lines.
/// When a daemon verifies its own log, `daemon_head` is the last record that it has written.
pub fn verify(path: &Path, anchors: Anchors, daemon_head: Option<Head>) -> Result<Verified> {
    let unreadable =
        |error| Error::new(Reason::AuditUnavailable, format!("cannot read {}: {error}", path.display()));
    let paths = match path.is_dir() {
        true => files::segments(path)
            .map_err(unreadable)?
            .into_iter()
            .map(|(first, path)| (Some(first), path))
            .collect(),
        false => vec![(None, path.to_owned())],
    };
    let (mut last, mut records, mut line) = (None::<Head>, 0, Vec::new());
    let mut missing = anchors.head.filter(|head| Some(*head) != anchors.after);

    'files: for (first, path) in paths {
        let mut file = BufReader::new(File::open(&path).map_err(unreadable)?);
        for number in 1.. {
            if daemon_head.is_some() && last == daemon_head {
                break 'files;
            } else if !files::read_line(&mut file, &mut line).map_err(unreadable)? {
                // Readers find records by file name, so an empty segment must be named after the next record.
                // A crash can leave such a segment.
                if number == 1 && first.zip(last).is_some_and(|(first, last)| first != last.seq + 1) {
                    return Err(broken(&format!("at {}: it is empty", path.display())));
                }
                break;
            }
            let linked = chain::parse_and_check(&line).map_err(String::from).and_then(|(record, head)| {
                check_link(last, anchors.after, head.seq, record.prev)?;
                let is_misnamed = number == 1 && first.is_some_and(|first| first != head.seq);
                if is_misnamed { Err("the file is not named for its first record".into()) } else { Ok(head) }
            });
            let head =
                linked.map_err(|why| broken(&format!("at {}, line {number}: {why}", path.display())))?;
            missing = missing.filter(|hash| *hash != head.hash);
            (last, records) = (Some(head), records + 1);
        }
    }

    let head = last.map(|last| last.hash).or(anchors.after).unwrap_or_default();
    if let Some(daemon_head) = daemon_head.filter(|daemon_head| daemon_head.hash != head) {
        return Err(broken(&format!(
            "at its end: the daemon last wrote record {}, which is now missing or changed",
            daemon_head.seq
        )));
    } else if records == 0 && anchors.after.is_none() {
        return Err(broken(&format!("or missing: {} has no records", path.display())));
    } else if let Some(hash) = missing {
        return Err(broken(&format!("or is a different log: it has no record with the hash {hash}")));
    }
    Ok(Verified { records, head })
}

/// Checks that the record with the number `seq` and the previous hash `prev` directly follows `last`.
fn check_link(last: Option<Head>, after: Option<Digest>, seq: u64, prev: Digest) -> Result<(), String> {
    let expected = last.unwrap_or_default();
    if last.is_none() && after == Some(prev) {
        Ok(())
    } else if last.is_none() && seq != 1 {
        Err(format!(
            "it begins with record {seq}; if those before it were archived, give the hash of the last of them"
        ))
    } else if Some(seq) != expected.seq.checked_add(1) {
        Err(format!("record {seq} comes after record {}, so some were removed or moved", expected.seq))
    } else if prev != expected.hash {
        Err(format!("record {seq} does not follow from the one before it, so one of them was replaced"))
    } else {
        Ok(())
    }
}

fn broken(how: &str) -> Error {
    Error::new(Reason::AuditBroken, format!("the audit log is broken {how}"))
}
