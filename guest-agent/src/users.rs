//! Resolves the user that a call or a file operation runs as, from the Run's current `/etc/passwd` and
//! `/etc/group`.
//!
//! The agent looks the user up again for each call and file operation, and `jail` adds the default user to an
//! image that lacks it. The Run can modify both files, so they are read as untrusted input.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::fs::OFlags;
use sandboxd_proto::agent::IdMap;
use sandboxd_proto::ids::{COMMON_IDS, parse_id};
use sandboxd_proto::marks;
use sandboxd_proto::passwd::{self, Record, UNLISTED_USER_HOME};

use crate::rootfs::{mark, mark_folder, open_in_run, open_regular_in_run};

const FIRST_ORDINARY_ID: u32 = 1000;
const NOBODY: u32 = 65534;
const MAX_GROUPS: usize = 256;
const MAX_NAME_BYTES: usize = 256;

/// A user, with ids as they appear inside the Run.
#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    pub home: String,
}

/// Looks up `NAME`, `UID`, `NAME:GROUP` or `UID:GID`. The error message names the unknown user, group or id.
/// This process must be in the Run's user namespace.
pub fn look_up(wanted: &str) -> Result<User, String> {
    let ids = LazyCell::new(|| IdMap::parse(&fs::read_to_string("/proc/self/uid_map").unwrap_or_default()));
    let has_id = |id| id < COMMON_IDS || ids.to_host(id).is_some();
    find(wanted, &read_database("/etc/passwd"), &read_database("/etc/group"), has_id)
}

/// Like [`look_up`], for a process outside the Run's user namespace, whose map is `ids`.
pub fn look_up_in(wanted: &str, ids: &IdMap) -> Result<User, String> {
    find(wanted, &read_database("/etc/passwd"), &read_database("/etc/group"), |id| ids.to_host(id).is_some())
}

/// Whether `/etc/passwd` has a user of this name.
pub fn is_listed(name: &str) -> bool {
    passwd::find(&read_database("/etc/passwd"), name).is_some()
}

/// Returns the first name that `/etc/passwd` or `/etc/group` has for each id.
pub fn names_by_id(path: &str) -> HashMap<u32, String> {
    let mut names = HashMap::new();
    for record in records(&read_database(path)) {
        if let [name, _, id, ..] = record[..]
            && let Some(id) = parse_id(id).filter(|_| name.len() <= MAX_NAME_BYTES)
        {
            names.entry(id).or_insert_with(|| name.into());
        }
    }
    names
}

/// Adds an ordinary user and a group of the same name, with the first id that is free in both files. It does
/// not create the home directory.
pub fn add(name: &str) -> io::Result<User> {
    let databases = ["/etc/passwd", "/etc/group"].map(|path| (path, read_database(path)));
    let taken: HashSet<_> = databases
        .iter()
        .flat_map(|(_, text)| records(text))
        .filter_map(|record| parse_id(record.get(2)?))
        .collect();
    let id = (FIRST_ORDINARY_ID..NOBODY)
        .find(|id| !taken.contains(id))
        .ok_or(io::Error::other("no id is free"))?;
    for ((path, text), line) in databases.iter().zip(passwd::lines_for(name, id)) {
        let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY;
        let mut file = File::from(open_in_run(Path::new(path), flags)?);
        file.write_all(format!("{separator}{line}\n").as_bytes())?;
        mark(file, marks::USER, id.to_string());
    }
    // Programs such as `useradd` replace the files, which then lose their marks.
    mark_folder("/etc", marks::USER, id.to_string())?;
    Ok(User { name: name.into(), uid: id, gid: id, groups: Vec::new(), home: format!("/home/{name}") })
}

/// Reads a user database, or returns an empty string if it is not a readable regular file. Root in the Run
/// may have put anything at `path`, such as a pipe, a huge file, or a link to one of the agent's descriptors.
fn read_database(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    if let Ok(file) = open_regular_in_run(Path::new(path)) {
        // A read error is ignored: the unread part is treated as having no entries.
        let _ = file.take(passwd::MAX_BYTES as u64).read_to_end(&mut bytes);
    }
    passwd::decode(&bytes)
}

fn records(database: &str) -> impl Iterator<Item = Vec<&str>> {
    database.lines().map(|line| line.split(':').collect())
}

/// Resolves `wanted` against the contents of `/etc/passwd` and `/etc/group`. `has_id` says whether an id
/// exists in the Run.
fn find(wanted: &str, passwd: &str, group: &str, has_id: impl Fn(u32) -> bool) -> Result<User, String> {
    let (wanted_user, wanted_group) = wanted.split_once(':').map_or((wanted, None), |(u, g)| (u, Some(g)));
    let wanted_uid = parse_id(wanted_user);
    let listed = passwd::find(passwd, wanted_user).map(|Record { name, uid, gid, home }| User {
        name: name.into(),
        uid,
        gid,
        groups: Vec::new(),
        home: home.into(),
    });
    // A uid that is not in /etc/passwd gets group 0, as in Docker. Images rely on that.
    let unlisted = |uid| User {
        name: wanted_user.into(),
        uid,
        gid: 0,
        groups: Vec::new(),
        home: UNLISTED_USER_HOME.into(),
    };
    let mut user = listed
        .or(wanted_uid.map(unlisted))
        .ok_or_else(|| format!("there is no user {wanted_user:?} in the Run's /etc/passwd"))?;

    let mut groups = records(group).filter_map(|record| {
        let [name, _, gid, members, ..] = record[..] else { return None };
        Some((name, parse_id(gid)?, members))
    });
    if let Some(wanted) = wanted_group {
        user.gid = parse_id(wanted)
            .or_else(|| groups.find(|(name, ..)| *name == wanted).map(|(_, gid, _)| gid))
            .ok_or_else(|| format!("there is no group {wanted:?} in the Run's /etc/group"))?;
    } else {
        let joined = groups.filter(|(.., members)| members.split(',').any(|member| member == user.name));
        // A group that the Run does not have can own no file, so leaving it out takes no right away.
        user.groups = joined.map(|(_, gid, _)| gid).filter(|gid| has_id(*gid)).take(MAX_GROUPS).collect();
    }
    if let Some(id) = [user.uid, user.gid].into_iter().find(|id| !has_id(*id)) {
        return Err(format!(
            "the Run does not have the id {id}; it has the ids up to {}, and those of its image and its \
             default user, so to use this id, create a jail with it as the default user",
            COMMON_IDS - 1
        ));
    }
    Ok(user)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "root:x:0:0::/root:/bin/sh\nbroken\nann:x:1000:100::/home/ann:/bin/sh\nbig:x:300000:0::/:\n";
    const GROUP: &str = "users:x:100:\nstaff:x:50:bob,ann\nother:x:51:anna\nfar:x:300000:ann\n";

    fn find(wanted: &str, passwd: &str, group: &str) -> Result<User, String> {
        super::find(wanted, passwd, group, |id| id < COMMON_IDS)
    }

    #[test]
    fn a_name_and_its_uid_give_the_same_user() {
        let ann =
            User { name: "ann".into(), uid: 1000, gid: 100, groups: vec![50], home: "/home/ann".into() };
        assert_eq!(find("ann", PASSWD, GROUP).as_ref(), Ok(&ann));
        assert_eq!(find("1000", PASSWD, GROUP), Ok(ann));
    }

    #[test]
    fn a_named_group_replaces_all_of_the_users_own() {
        let user = find("ann:other", PASSWD, GROUP).unwrap();
        assert_eq!((user.gid, user.groups), (51, vec![]));
    }

    #[test]
    fn an_unlisted_uid_works_and_has_a_writable_home() {
        let user = find("4242", PASSWD, GROUP).unwrap();
        assert_eq!((user.uid, user.gid, user.home.as_str()), (4242, 0, "/tmp"));
    }

    #[test]
    fn unknown_names_and_ids_outside_the_run_are_refused() {
        for wanted in ["nobody-here", "ann:nowhere", "big", "262144", "ann:far", "4294967295", "-1", ""] {
            assert!(find(wanted, PASSWD, GROUP).is_err(), "{wanted}");
        }
    }
}
