//! Reads the members of a tar stream, for the `worker` crate.
//!
//! The `tar` crate is used only to decode the fields of a header. Its own reader would hold an extended
//! header of any size in memory, and it fails on an attribute whose value contains a newline.

use std::collections::BTreeMap;
use std::io::{self, Read, Take};

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use sandboxd_model::clip;

const BLOCK_BYTES: u64 = 512;
/// The limit on the total size of one member's extended headers.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// The names and values of PAX records or extended attributes.
type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// One entry of an archive, with its extended headers applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub kind: EntryType,
    pub path: Vec<u8>,
    /// The target of a symlink or a hard link.
    pub link: Vec<u8>,
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    pub modified: Timespec,
    /// The extended attributes.
    pub attributes: Records,
    pub size: u64,
    /// The position of the member's content in the stream.
    pub offset: u64,
}

/// A tar stream. Reading from it gives the content of the member that [`Tarball::next_member`] last returned.
pub struct Tarball<R> {
    source: Take<R>,
    /// The position in the stream at which the current header or content ends.
    end: u64,
}

impl Member {
    /// Returns an empty member that belongs to root, has the mode 0644, and dates from 1970.
    pub fn new(kind: EntryType, path: &[u8]) -> Self {
        Self {
            kind,
            path: path.into(),
            link: Vec::new(),
            mode: 0o644,
            uid: 0,
            gid: 0,
            modified: Timespec { tv_sec: 0, tv_nsec: 0 },
            attributes: Records::new(),
            size: 0,
            offset: 0,
        }
    }
}

impl<R: Read> Tarball<R> {
    pub fn new(source: R) -> Self {
        Self { source: source.take(0), end: 0 }
    }

    /// Skips the rest of the current member and returns the next one, or `None` at the end of the archive.
    pub fn next_member(&mut self) -> io::Result<Option<Member>> {
        let (mut records, mut remaining) = (Records::new(), MAX_EXTENSION_BYTES);
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            let name: &[u8] = match kind {
                EntryType::GNULongName => b"path",
                EntryType::GNULongLink => b"linkpath",
                EntryType::XHeader | EntryType::XGlobalHeader => b"",
                _ => {
                    let member = parse_member(&header, records, self.end)?;
                    return self.allow_reading(member.size).map(|()| Some(member));
                }
            };
            let (size, mut content) = (header.entry_size()?, Vec::new());
            remaining = remaining
                .checked_sub(size.saturating_add(BLOCK_BYTES))
                .ok_or_else(|| io::Error::other("a member has over 1MiB of extended headers"))?;
            self.allow_reading(size)?;
            self.read_to_end(&mut content)?;
            match kind {
                EntryType::XGlobalHeader => {}
                EntryType::XHeader => read_records(&content, &mut records)
                    .ok_or_else(|| io::Error::other("an extended header is malformed"))?,
                _ => {
                    content.truncate(memchr::memchr(0, &content).unwrap_or(content.len()));
                    records.insert(name.into(), content);
                }
            }
        }
        Ok(None)
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        // The padding may be missing, because some programs end an archive at the last byte of its last file.
        let (padding, mut bytes) =
            (self.end.next_multiple_of(BLOCK_BYTES) - self.end, Vec::with_capacity(1024));
        self.allow_reading(padding + BLOCK_BYTES)?;
        self.source.read_to_end(&mut bytes)?;
        let block = bytes.get(padding as usize..).unwrap_or_default();
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let header = (block.len() as u64 == BLOCK_BYTES).then(|| Header::from_byte_slice(block).clone());
        let has_valid_checksum = |header: &Header| {
            let mut again = header.clone();
            again.set_cksum();
            header.cksum().ok() == again.cksum().ok()
        };
        header
            .filter(has_valid_checksum)
            .map(Some)
            .ok_or_else(|| io::Error::other("it is not a tar archive, or is damaged"))
    }

    /// Allows the next `bytes` of the stream to be read.
    fn allow_reading(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.end.checked_add(bytes).filter(|end| i64::try_from(*end).is_ok());
        self.end = end.ok_or_else(|| io::Error::other("a member's size is too large"))?;
        self.source.set_limit(bytes);
        Ok(())
    }
}

impl<R: Read> Read for Tarball<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.source.read(buffer)? {
            0 if !buffer.is_empty() && self.source.limit() > 0 => Err(io::Error::other("it is cut short")),
            count => Ok(count),
        }
    }
}

/// Parses PAX records into `records`. Each has the form `LENGTH NAME=VALUE\n`, where LENGTH counts the whole
/// record.
fn read_records(mut rest: &[u8], records: &mut Records) -> Option<()> {
    while !rest.is_empty() {
        let space = memchr::memchr(b' ', rest)?;
        let record;
        (record, rest) = rest.split_at_checked(str::from_utf8(&rest[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair)?);
        records.insert(name.into(), value[1..].into());
    }
    Some(())
}

/// Builds a member from its header and its extended `records`, which override the header's fields.
fn parse_member(header: &Header, mut records: Records, offset: u64) -> io::Result<Member> {
    let mut take = |name: &str| records.remove(name.as_bytes());
    let path = take("path").unwrap_or_else(|| header.path_bytes().into());
    let link = take("linkpath").unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
    let refuse = |problem: &str| io::Error::other(format!("\"{}\" {problem}", display_path(&path)));
    // Some programs leave a field empty for zero.
    let mut number = |name, field: &[u8], parsed: io::Result<u64>| match take(name) {
        Some(text) => String::from_utf8_lossy(&text).parse().map_err(|_| refuse("has a bad number")),
        None if field.iter().all(|byte| b" \0".contains(byte)) => Ok(0),
        None => parsed,
    };
    let fields = header.as_old();
    let (uid, gid) = (number("uid", &fields.uid, header.uid())?, number("gid", &fields.gid, header.gid())?);
    let size = number("size", &fields.size, header.entry_size())?;
    let in_header = Timespec { tv_sec: header.mtime().unwrap_or(0) as i64, tv_nsec: 0 };
    let modified =
        take("mtime").and_then(|text| parse_time(str::from_utf8(&text).ok()?)).unwrap_or(in_header);

    let kind = match header.entry_type() {
        kind if kind.is_gnu_sparse() || records.keys().any(|name| name.starts_with(b"GNU.sparse.")) => {
            return Err(refuse("is a sparse file; pack it without --sparse"));
        }
        EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
        EntryType::Continuous => EntryType::Regular,
        kind => kind,
    };
    let attributes = records
        .into_iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(b"SCHILY.xattr.")?.into(), value)));
    Ok(Member {
        kind,
        mode: header.mode().unwrap_or(0) & 0o7777,
        uid,
        gid,
        modified,
        attributes: attributes.collect(),
        // Only a regular file has content, whatever size the header states.
        size: if kind.is_file() { size } else { 0 },
        offset,
        path,
        link,
    })
}

fn parse_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.into() })
}

/// Formats a path from an archive for an error message, clipped and escaped.
pub fn display_path(path: &[u8]) -> String {
    clip(&String::from_utf8_lossy(path), 120)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn archive(path: &str, attribute: &[u8], content: &[u8]) -> Vec<u8> {
        let (mut builder, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
        builder.append_pax_extensions([("SCHILY.xattr.user.a", attribute), ("mtime", b"7.25")]).unwrap();
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, path, content).unwrap();
        builder.into_inner().unwrap()
    }

    proptest! {
        #[test]
        fn a_member_reads_back_with_any_name_attribute_and_content(
            path in "[a-z \n=]{1,300}", attribute in vec(any::<u8>(), 0..300), content in vec(any::<u8>(), 0..1100),
        ) {
            let bytes = archive(&path, &attribute, &content);
            let (mut tarball, mut read) = (Tarball::new(&bytes[..]), Vec::new());
            let member = tarball.next_member().unwrap().unwrap();
            tarball.read_to_end(&mut read).unwrap();
            prop_assert_eq!((&member.path[..], &member.attributes[&b"user.a"[..]]), (path.as_bytes(), &attribute));
            prop_assert_eq!(member.modified, Timespec { tv_sec: 7, tv_nsec: 250_000_000 });
            prop_assert!(read == content && bytes[member.offset as usize..].starts_with(&content));
            prop_assert!(tarball.next_member().unwrap().is_none());
        }

        #[test]
        fn damage_gives_an_error_or_no_more_members(at in 0..2048usize, byte: u8, length in 0..3072usize) {
            let mut bytes = archive("a", b"b", b"c");
            bytes[at] = byte;
            let mut tarball = Tarball::new(&bytes[..length]);
            prop_assert!(std::iter::from_fn(|| tarball.next_member().ok()?).count() <= 1);
        }
    }
}
