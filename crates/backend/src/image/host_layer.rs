//! Defines the contents of the built-in image `host`: the host's programs, and only as much of /etc as they
//! need.
//!
//! The programs are bound from the host and not copied. The sibling module `host` decides when to write the
//! layer.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sandboxd_host::fingerprint;

/// The names that are copied from the host's /etc, one on each line. The file explains its syntax.
const ETC_ALLOWLIST: &str = include_str!("../../../../images/host/etc.allow");

/// The files whose content is fixed, and not taken from the host.
const FIXED_FILES: &[(&str, &str)] = &[
    ("etc/environment", ""),
    ("etc/fstab", ""),
    ("etc/host.conf", "multi on\n"),
    ("etc/timezone", "Etc/UTC\n"),
    ("etc/group", include_str!("../../../../images/host/etc/group")),
    ("etc/nsswitch.conf", include_str!("../../../../images/host/etc/nsswitch.conf")),
    ("etc/pam.d/other", include_str!("../../../../images/host/etc/pam.d/other")),
    ("etc/passwd", include_str!("../../../../images/host/etc/passwd")),
    ("etc/profile", include_str!("../../../../images/host/etc/profile")),
];

/// The empty folders of the layer. They include the mount points, so that no Run has to create those on its
/// disk.
const FOLDERS: &[&str] = &[
    "dev",
    "etc/skel",
    "home/sandbox",
    "media",
    "mnt",
    "opt",
    "proc",
    "root",
    "run/lock",
    "srv",
    "sys",
    "tmp",
    "var/cache",
    "var/lib",
    "var/local",
    "var/log",
    "var/mail",
    "var/opt",
    "var/spool",
    "var/tmp",
    "workspace",
];
/// The folders in which every user may write, and those that belong to the default user. If a mode or an owner
/// were not right already, each Run would have to copy the folder to its disk to change that.
const PUBLIC_FOLDERS: [&str; 3] = ["run/lock", "tmp", "var/tmp"];
const USER_FOLDERS: [&str; 2] = ["home/sandbox", "workspace"];
const USER_ID: u32 = 1000;
const LINKS: &[(&str, &str)] = &[
    ("etc/localtime", "../usr/share/zoneinfo/Etc/UTC"),
    ("etc/mtab", "../proc/self/mounts"),
    // The agent writes a new machine id for each Run.
    ("var/lib/dbus/machine-id", "../../../etc/machine-id"),
    ("var/lock", "../run/lock"),
    ("var/run", "../run"),
];
/// R needs this file, in which an operator may have set a token. In that case a link to the packaged version
/// takes its place.
const R_ENVIRONMENT: (&str, &str) = ("etc/R/Renviron", "usr/lib/R/etc/Renviron.ucf");
/// The folders that hold programs. On most hosts, all of them except `usr` are symlinks into /usr.
const PROGRAM_FOLDERS: [&str; 7] = ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"];

const MAX_FILE_BYTES: u64 = 8 << 20;

/// A value that changes when a package is installed or removed, and is cheap enough to compute for every Run.
#[derive(Hash, PartialEq)]
pub struct PackageStamp([Option<SystemTime>; 4]);

impl PackageStamp {
    pub fn take() -> Self {
        Self(
            ["/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs", "/var/lib/dpkg/status"]
                .map(|path| fs::metadata(path).ok()?.modified().ok()),
        )
    }
}

#[derive(Hash)]
enum Entry {
    Folder,
    File { bytes: Vec<u8>, executable: bool },
    Link(PathBuf),
}

/// The config files as Debian's and Ubuntu's packages installed them, each as its MD5 sum and its absolute
/// path. A file that still has that content holds nothing that an operator has added.
struct ShippedFiles(HashSet<(String, PathBuf)>);

impl ShippedFiles {
    fn read(root: &Path) -> Self {
        let read =
            |path| String::from_utf8_lossy(&fs::read(root.join(path)).unwrap_or_default()).into_owned();
        // dpkg has a line ` PATH SUM` for each config file, and ucf has `SUM  PATH`.
        let (dpkg, ucf) = (read("var/lib/dpkg/status"), read("var/lib/ucf/hashfile"));
        let from_dpkg = dpkg.lines().filter(|line| line.starts_with(" /etc/")).filter_map(|line| {
            let mut words = line.split_whitespace();
            words.next().zip(words.next()).map(|(path, sum)| (sum, path))
        });
        let from_ucf = ucf.lines().filter_map(|line| line.split_once("  "));
        Self(from_dpkg.chain(from_ucf).map(|(sum, path)| (sum.into(), path.into())).collect())
    }

    fn contains(&self, path: &Path, bytes: &[u8]) -> bool {
        self.0.contains(&(format!("{:x}", md5::compute(bytes)), Path::new("/").join(path)))
    }
}

/// The entries of the layer, keyed by their paths relative to the root.
pub struct HostLayer(BTreeMap<PathBuf, Entry>);

impl HostLayer {
    pub fn scan() -> Self {
        Self::scan_root(Path::new("/"))
    }

    fn scan_root(root: &Path) -> Self {
        let mut layer = Self(BTreeMap::new());
        let (names, shipped) = (list(root, "etc".as_ref()), ShippedFiles::read(root));
        for line in ETC_ALLOWLIST.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (pattern, required) = match line.strip_suffix(" unchanged") {
                Some(pattern) => (pattern, Some(&shipped)),
                None => (line, None),
            };
            for path in expand(pattern, &names).into_iter().filter(|path| is_in_public_folder(root, path)) {
                layer.copy(root, path, required);
            }
        }
        if root.join(R_ENVIRONMENT.1).exists() {
            layer.add(R_ENVIRONMENT.0.into(), Entry::Link(Path::new("/").join(R_ENVIRONMENT.1)));
        }
        for name in PROGRAM_FOLDERS.into_iter().filter(|name| root.join(name).exists()) {
            layer.add(name.into(), fs::read_link(root.join(name)).map_or(Entry::Folder, Entry::Link));
        }
        for &(path, text) in FIXED_FILES {
            layer.add(path.into(), Entry::File { bytes: text.into(), executable: false });
        }
        FOLDERS.iter().for_each(|&path| layer.add(path.into(), Entry::Folder));
        LINKS.iter().for_each(|&(path, target)| layer.add(path.into(), Entry::Link(target.into())));
        layer
    }

    /// Adds `path` from the host, recursively. It takes only what every user may read, and never a private
    /// key. If `required` is given, it takes only the files that are among those.
    fn copy(&mut self, root: &Path, path: PathBuf, required: Option<&ShippedFiles>) {
        let source = root.join(&path);
        let Ok(metadata) = source.symlink_metadata() else { return };
        if let Ok(target) = fs::read_link(&source) {
            self.add(path, Entry::Link(target));
        } else if metadata.is_dir() && metadata.mode() & 0o005 == 0o005 {
            list(root, &path).into_iter().for_each(|inner| self.copy(root, inner, required));
            self.add(path, Entry::Folder);
        } else if metadata.is_file()
            && metadata.mode() & 0o004 != 0
            && metadata.len() <= MAX_FILE_BYTES
            && let Ok(bytes) = fs::read(&source)
            && !String::from_utf8_lossy(&bytes).contains("PRIVATE KEY-----")
            && required.is_none_or(|shipped| shipped.contains(&path, &bytes))
        {
            self.add(path, Entry::File { bytes, executable: metadata.mode() & 0o001 != 0 });
        }
    }

    /// Adds an entry, and makes each of its parents a real folder, so that writing the layer follows no
    /// symlink.
    fn add(&mut self, path: PathBuf, entry: Entry) {
        let parents = path.ancestors().skip(1).map(|parent| (parent.to_owned(), Entry::Folder));
        self.0.extend(parents);
        self.0.entry(path).or_insert(entry);
    }

    pub fn fingerprint(&self) -> String {
        fingerprint((&self.0, PUBLIC_FOLDERS, USER_FOLDERS))
    }

    /// Returns the host's program folders that are real folders, which a jail must bind over the layer.
    pub fn binds(&self) -> Vec<String> {
        let is_folder = |name: &&str| matches!(self.0.get(Path::new(name)), Some(Entry::Folder));
        PROGRAM_FOLDERS.into_iter().filter(is_folder).map(|name| format!("/{name}")).collect()
    }

    pub fn write(&self, root: &Path) -> io::Result<()> {
        // The map is sorted, so each folder comes before its contents.
        for (path, entry) in &self.0 {
            let path = root.join(path);
            let set_mode = |mode| fs::set_permissions(&path, Permissions::from_mode(mode));
            match entry {
                Entry::Folder => fs::create_dir(&path).and_then(|()| set_mode(0o755))?,
                Entry::File { bytes, executable } => {
                    fs::write(&path, bytes)
                        .and_then(|()| set_mode(if *executable { 0o755 } else { 0o644 }))?;
                }
                Entry::Link(target) => symlink(target, &path)?,
            }
        }
        for folder in PUBLIC_FOLDERS {
            fs::set_permissions(root.join(folder), Permissions::from_mode(0o1777))?;
        }
        USER_FOLDERS.iter().try_for_each(|folder| lchown(root.join(folder), Some(USER_ID), Some(USER_ID)))
    }
}

/// Returns the paths that a pattern of the allowlist stands for. `names` are the entries of /etc.
fn expand(pattern: &str, names: &[PathBuf]) -> Vec<PathBuf> {
    let pattern = format!("etc/{pattern}");
    let Some((prefix, rest)) = pattern.split_once('*') else { return vec![pattern.into()] };
    let matches = names.iter().filter_map(|name| name.to_str()).filter(|name| name.starts_with(prefix));
    matches.map(|name| format!("{name}{rest}").into()).collect()
}

/// Whether every user may enter the folders between /etc and `path`.
fn is_in_public_folder(root: &Path, path: &Path) -> bool {
    let mut folders = path.ancestors().skip(1).take_while(|folder| *folder != Path::new("etc"));
    folders.all(|folder| root.join(folder).metadata().is_ok_and(|found| found.mode() & 0o001 != 0))
}

fn list(root: &Path, folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(root.join(folder))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| folder.join(entry.file_name()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_public_files_without_keys_are_copied() {
        let root = tempfile::tempdir().unwrap();
        let plant = |path: &str, text: &str, mode: u32| {
            let path = root.path().join("etc").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            for folder in path.ancestors().skip(1).take_while(|folder| *folder != root.path()) {
                fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
            }
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        };
        plant("ssl/certs/public.pem", "certificate", 0o644);
        plant("java-17/canary-net.properties", "a proxy's password", 0o644);
        plant("java-17/security/policy/public", "setting", 0o644);
        plant("ssl/certs/canary-closed.pem", "certificate", 0o640);
        plant("ssl/certs/canary-key.pem", "-----BEGIN EC PRIVATE KEY-----", 0o644);
        plant("canary-unlisted.conf", "token", 0o644);
        plant("maven/public.xml", "shipped", 0o644);
        plant("R/public", "shipped", 0o644);
        plant("maven/canary-edited.xml", "shipped, and then given a password", 0o644);
        plant("maven/canary-added.xml", "shipped", 0o644);
        plant("texmf/web2c/canary-in-closed-folder", "setting", 0o644);
        fs::set_permissions(root.path().join("etc/texmf"), Permissions::from_mode(0o750)).unwrap();
        let sum = format!("{:x}", md5::compute("shipped"));
        let status =
            format!("Conffiles:\n /etc/maven/public.xml {sum}\n /etc/maven/canary-edited.xml {sum}\n");
        plant("../var/lib/dpkg/status", &status, 0o644);
        plant("../var/lib/ucf/hashfile", &format!("{sum}  /etc/R/public\n"), 0o644);

        let paths: Vec<_> =
            HostLayer::scan_root(root.path()).0.into_keys().map(|p| p.display().to_string()).collect();
        assert_eq!(paths.iter().filter(|path| path.contains("public")).count(), 4, "{paths:?}");
        assert!(!paths.iter().any(|path| path.contains("canary")), "{paths:?}");
    }
}
