//! Checks a chain.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use super::chain::{self, Head};
use super::files;
use crate::model::{Digest, Error, Reason, Result};

/// Hashes that were kept elsewhere.
#[derive(Clone, Copy)]
pub struct Anchors {
    /// Of the record before the first, if older ones were archived.
    pub after: Option<Digest>,
    /// Of a record that the chain must have.
    pub head: Option<Digest>,
}

pub struct Verified {
    pub records: u64,
    pub head: Digest,
}

/// `path` is a log's folder, or a file with all of its lines. `own` is the last record that its daemon has written.
pub fn verify(path: &Path, anchors: Anchors, own: Option<Head>) -> Result<Verified> {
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
            if own.is_some() && last == own {
                break 'files;
            } else if !files::read_line(&mut file, &mut line).map_err(unreadable)? {
                // Readers go by the names. A crash can leave an empty file for the next record.
                if number == 1 && first.zip(last).is_some_and(|(first, last)| first != last.seq + 1) {
                    return Err(broken(&format!("at {}: it is empty", path.display())));
                }
                break;
            }
            let linked = chain::check(&line).map_err(String::from).and_then(|(record, head)| {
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
    if let Some(own) = own.filter(|own| own.hash != head) {
        return Err(broken(&format!(
            "at its end: the daemon last wrote record {}, which is not there as it was",
            own.seq
        )));
    } else if records == 0 && anchors.after.is_none() {
        return Err(broken(&format!("or is not there: {} has no records", path.display())));
    } else if let Some(hash) = missing {
        return Err(broken(&format!("or is another: it has no record with the hash {hash}")));
    }
    Ok(Verified { records, head })
}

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
