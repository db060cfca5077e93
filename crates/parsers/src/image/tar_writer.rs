//! Writes the members of a tar archive in the PAX format, for exports.
//!
//! The `tar` crate is used only to encode the fields of a header. Its own writer normalizes the targets of
//! symlinks, and takes only UTF-8 as the names of attributes.

use std::io::{self, Read, Write};

use tar::{EntryType, Header};

use super::tarball::{Member, display_path};

const BLOCK_BYTES: u64 = 512;
pub const END_OF_ARCHIVE: [u8; 1024] = [0; 1024];

/// Writes a member with its content, which must have exactly the member's size.
pub fn write_member(out: &mut impl Write, member: &Member, mut content: impl Read) -> io::Result<()> {
    write_header(out, member)?;
    if io::copy(&mut content, out)? != member.size {
        return Err(io::Error::other("its size changed while it was read"));
    }
    write_padding(out, member.size)
}

/// Writes everything of a member that comes before its content.
pub fn write_header(out: &mut impl Write, member: &Member) -> io::Result<()> {
    let (mut header, mut records) = (Header::new_ustar(), Vec::new());
    let fields = header.as_old_mut();
    for (key, field, text) in
        [("path", &mut fields.name, &member.path), ("linkpath", &mut fields.linkname, &member.link)]
    {
        field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
        if text.len() > field.len() {
            add_record(&mut records, key.as_bytes(), text);
        }
    }
    let (seconds, nanos) = (member.modified.tv_sec, member.modified.tv_nsec);
    if seconds < 0 {
        add_record(&mut records, b"mtime", seconds.to_string().as_bytes());
    } else if nanos != 0 {
        add_record(&mut records, b"mtime", format!("{seconds}.{nanos:09}").as_bytes());
    }
    for (name, value) in &member.attributes {
        if name.contains(&b'=') {
            return Err(io::Error::other(format!("tar cannot hold its attribute {}", display_path(name))));
        }
        add_record(&mut records, &[b"SCHILY.xattr.", &name[..]].concat(), value);
    }
    if !records.is_empty() {
        let extension =
            Member { size: records.len() as u64, ..Member::new(EntryType::XHeader, b"PaxHeader") };
        write_member(out, &extension, &records[..])?;
    }
    header.set_entry_type(member.kind);
    header.set_mode(member.mode);
    header.set_uid(member.uid);
    header.set_gid(member.gid);
    header.set_size(member.size);
    header.set_mtime(seconds.max(0) as u64);
    header.set_cksum();
    out.write_all(header.as_bytes())
}

/// Writes the zeros that follow content of this size.
pub fn write_padding(out: &mut impl Write, size: u64) -> io::Result<()> {
    out.write_all(&END_OF_ARCHIVE[..(size.next_multiple_of(BLOCK_BYTES) - size) as usize])
}

/// Appends the record `LENGTH NAME=VALUE\n`, where LENGTH counts the whole record, and so its own digits.
fn add_record(records: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    let (rest, digits) = (name.len() + value.len() + 3, |number: usize| number.to_string().len());
    let length = rest + digits(rest + digits(rest));
    records.extend([format!("{length} ").as_bytes(), name, b"=", value, b"\n"].concat());
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use rustix::fs::Timespec;

    use super::super::tarball::Tarball;
    use super::*;

    proptest! {
        #[test]
        fn a_written_member_reads_back(
            path in vec(1..=255u8, 1..200), link in vec(1..=255u8, 0..200), value in vec(any::<u8>(), 0..1100),
            uid: u32, tv_sec in 0..1i64 << 34, tv_nsec in 0..1_000_000_000i64,
        ) {
            let member = Member {
                link,
                uid: uid.into(),
                modified: Timespec { tv_sec, tv_nsec },
                attributes: [(b"user.\xff".to_vec(), value)].into(),
                ..Member::new(EntryType::Symlink, &path)
            };
            let mut bytes = Vec::new();
            write_member(&mut bytes, &member, io::empty()).unwrap();
            let read = Tarball::new(&bytes[..]).next_member().unwrap().unwrap();
            prop_assert_eq!(Member { offset: 0, ..read }, member);
        }
    }
}
