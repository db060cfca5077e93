//! Finds a user in a Run's `/etc/passwd`. The agent uses this to start a process, and the daemon to expand
//! `~`, so both must pick the same record.

use crate::ids::parse_id;

/// The part of `/etc/passwd` or `/etc/group` that is read.
pub const MAX_BYTES: usize = 1 << 20;
/// The `HOME` of a uid that is not in `/etc/passwd`.
pub const UNLISTED_USER_HOME: &str = "/tmp";

/// One line of `/etc/passwd`.
pub struct Record<'a> {
    pub name: &'a str,
    pub uid: u32,
    pub gid: u32,
    pub home: &'a str,
}

/// Converts the first [`MAX_BYTES`] of `/etc/passwd` or `/etc/group` to text without NULs.
pub fn decode(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]).replace('\0', "")
}

/// Returns the lines of `/etc/passwd` and `/etc/group` with which the agent adds a user, without newlines.
pub fn lines_for(name: &str, id: u32) -> [String; 2] {
    [format!("{name}:x:{id}:{id}::/home/{name}:/bin/sh"), format!("{name}:x:{id}:")]
}

/// Returns the first valid record for `user`, which is a name or a uid.
pub fn find<'a>(passwd: &'a str, user: &str) -> Option<Record<'a>> {
    let wanted_uid = parse_id(user);
    passwd.lines().find_map(|line| {
        let fields: Vec<_> = line.split(':').take(6).collect();
        let [name, _, uid, gid, _, home] = fields[..] else { return None };
        let (uid, gid) = (parse_id(uid)?, parse_id(gid)?);
        wanted_uid.map_or(name == user, |wanted| wanted == uid).then_some(Record { name, uid, gid, home })
    })
}
