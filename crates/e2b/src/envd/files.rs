//! What all of `envd`'s file requests share: how a path is resolved, whose permissions apply, and how a file
//! is described.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandboxd_proto::v1::file_service_client::FileServiceClient;
use sandboxd_proto::v1::{FileInfo, FileType, Location, StatFileRequest};
use serde::Serialize;

use crate::client::Transport;
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;

/// E2B keeps a file's metadata in the extended attributes whose names start with this.
pub const METADATA_PREFIX: &str = "user.e2b.";

/// A sandbox's files, as one user reaches them.
#[derive(Clone)]
pub struct Files {
    sandbox: Sandbox,
    user: String,
}

impl Files {
    pub fn new(sandbox: Sandbox, user: String) -> Self {
        Self { sandbox, user }
    }

    pub fn client(&self) -> FileServiceClient<Transport> {
        self.sandbox.client.files()
    }

    pub fn location(&self, path: &str) -> Result<Option<Location>> {
        Ok(Some(Location {
            run_id: self.sandbox.id.clone(),
            path: native_path(path)?,
            user: self.user.clone(),
            // At E2B, the user only owns what is created, and may access any path. The same holds here,
            // unless the Run may not have root.
            root_permissions: self.sandbox.root_allowed,
        }))
    }

    pub async fn stat(&self, path: &str) -> Result<FileInfo> {
        let request = StatFileRequest { location: self.location(path)?, follow_symlink: false };
        Ok(self.client().stat_file(request).await?.into_inner().info.unwrap_or_default())
    }
}

/// Returns the daemon's form of a path. At E2B, a relative path starts at the user's home, and only the empty
/// path means the working directory.
pub fn native_path(path: &str) -> Result<String> {
    match path.as_bytes() {
        [] => Ok(".".into()),
        [b'/', ..] | [b'~'] | [b'~', b'/', ..] => Ok(path.into()),
        [b'~', ..] => Err(Error::invalid(format!(
            "{path:?}: `~` cannot name another user's home; start the path with ./ if it is a file's name"
        ))),
        _ => Ok(format!("~/{path}")),
    }
}

/// E2B's description of a file.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    pub path: String,
    r#type: &'static str,
    size: i64,
    mode: i32,
    permissions: String,
    owner: String,
    group: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    modified_time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

impl From<&FileInfo> for Entry {
    fn from(info: &FileInfo) -> Self {
        // A symlink has the type, the mode and the metadata of the file that it leads to, if there is one.
        let target = info.target.as_deref().unwrap_or(info);
        let name_or_id = |name: &str, id: i64| if name.is_empty() { id.to_string() } else { name.into() };
        let metadata = target.attributes.iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(METADATA_PREFIX)?.into(), String::from_utf8_lossy(value).into()))
        });
        Self {
            name: info.name.clone(),
            // This drops doubled slashes and `.` components.
            path: Path::new(&info.path).components().collect::<PathBuf>().to_string_lossy().into(),
            r#type: match target.r#type() {
                FileType::Regular => "FILE_TYPE_FILE",
                FileType::Directory => "FILE_TYPE_DIRECTORY",
                FileType::Symlink => "FILE_TYPE_SYMLINK",
                FileType::Other | FileType::Unspecified => "FILE_TYPE_UNSPECIFIED",
            },
            size: info.size_bytes,
            mode: target.mode & 0o777,
            permissions: permissions(info),
            owner: name_or_id(&info.user, info.uid),
            group: name_or_id(&info.group, info.gid),
            modified_time: info.modify_time.map(|time| time.to_string()),
            symlink_target: (info.r#type() == FileType::Symlink)
                .then(|| info.target.as_ref().map_or(&info.symlink_target, |target| &target.path).clone()),
            metadata: metadata.collect(),
        }
    }
}

/// Writes a mode as E2B does: letters for the type and the special bits, or a dash, and then `rwxrwxrwx`.
fn permissions(info: &FileInfo) -> String {
    let has = |bit: i32| info.mode & bit != 0;
    let flags = [
        (info.r#type() == FileType::Directory, 'd'),
        (info.r#type() == FileType::Symlink, 'L'),
        (has(0o4000), 'u'),
        (has(0o2000), 'g'),
        (has(0o1000), 't'),
    ];
    let mut text: String =
        flags.into_iter().filter_map(|(is_set, letter)| is_set.then_some(letter)).collect();
    if text.is_empty() {
        text.push('-');
    }
    text.extend("rwxrwxrwx".chars().zip(0..).map(|(letter, at)| if has(0o400 >> at) { letter } else { '-' }));
    text
}
