//! Lists where the members of an uploaded archive are, so that an import can find an image's documents and
//! layers in it.

use std::collections::HashMap;
use std::io::{BufReader, Read};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::limits::{Limits, Meter};
use super::normalize::normalize;
use super::process::{self, Check};
use super::protocol::Inputs;
use sandboxd_model::Result;
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::tarball::Tarball;
use sandboxd_parsers::image::{bad_image, read_error};

pub const JOB: &str = "index";
/// Members with a longer name, or deeper than [`MAX_DEPTH`], are not listed. No manifest, config or layer has
/// one.
const MAX_NAME_BYTES: usize = 160;
const MAX_DEPTH: usize = 3;
const MAX_PARTS: usize = 32768;

/// A member of an archive.
#[derive(Serialize, Deserialize)]
pub enum Part {
    File {
        offset: u64,
        size: u64,
    },
    /// A link to another member. Docker writes one for a layer that it has already written.
    Link(PathBuf),
}

/// Returns the members of an uncompressed tar archive that could be a manifest, a config or a layer, keyed by
/// their [normalized](normalize) names. It may stop reading before the end of `archive`.
pub fn index(archive: impl Read, limits: Limits, check: Check) -> Result<HashMap<PathBuf, Part>> {
    process::run(JOB, &limits, &[], check, |data| process::send(archive, data))
}

pub fn work(limits: Limits, Inputs { data, .. }: Inputs) -> Result<HashMap<PathBuf, Part>> {
    let (meter, mut parts) = (Meter::new(limits), HashMap::new());
    let mut tarball = Tarball::new(BufReader::with_capacity(BUFFER_BYTES, data));
    while let Some(member) = tarball.next_member().map_err(read_error)? {
        meter.count(member.size, 1)?;
        let [name, link] =
            [&member.path, &member.link].map(|text| String::from_utf8_lossy(text).into_owned());
        let (is_short, name) = (name.len().max(link.len()) <= MAX_NAME_BYTES, normalize(&name));
        let part = match member.kind {
            EntryType::Regular => Part::File { offset: member.offset, size: member.size },
            EntryType::Symlink => Part::Link(normalize(name.with_file_name(link))),
            EntryType::Link => Part::Link(normalize(link)),
            _ => continue,
        };
        if is_short && name.iter().count() <= MAX_DEPTH && parts.len() < MAX_PARTS {
            parts.insert(name, part);
        }
    }
    if meter.entries.get() == 0 { Err(bad_image("the archive is empty")) } else { Ok(parts) }
}
