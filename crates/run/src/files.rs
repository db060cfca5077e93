//! File operations in a Run. The agent carries out each one in a helper process. The daemon forwards paths as
//! text, and resolves nothing in them except a leading `~`, which [`home`] expands. [`listing`] lists
//! folders, and [`watch`] streams their changes.

mod home;
mod listing;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sandboxd_proto::agent::file_operation::{Action, Create, Read, Remove, Rename, Stat};
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::agent::{Empty, FileOperation, Identity};
use sandboxd_proto::frame::CHUNK_BYTES;
use sandboxd_proto::protocol_version;
use sandboxd_proto::v1::{FileInfo, SkippedFiles};

use super::agent::{Connection, DONE, unexpected_reply};
use super::lifecycle::Run;
use super::mount_hint;
use sandboxd_model::{Error, Reason, Result};

/// How long an operation may go without progress. It is long because the helper shares the Run's CPU cap and
/// may be removing a large tree.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(300);

/// A path in a Run, and the user to act as.
#[derive(Clone)]
pub struct FileTarget {
    pub run: Arc<Run>,
    pub path: String,
    pub user: String,
    /// Whether to act with root's permissions. What is created still belongs to `user`.
    pub root_permissions: bool,
}

/// The connection to the agent for one file operation.
struct FileConnection {
    run: Arc<Run>,
    connection: Connection,
    skipped: Option<SkippedFiles>,
}

/// The contents of a file or an archive that is being read from a Run.
pub struct Download(FileConnection);

/// A file or an archive that is being written to a Run. If it is dropped before `finish`, the file that it
/// was writing stays unchanged.
pub struct Upload(FileConnection);

/// The result of an upload.
pub struct Uploaded {
    pub info: FileInfo,
    /// The entries of an archive that were not unpacked.
    pub skipped: Option<SkippedFiles>,
}

impl FileTarget {
    /// Returns the path as the Run's default user accesses it.
    pub fn new(run: Arc<Run>, path: &str) -> Self {
        Self { run, path: path.into(), user: String::new(), root_permissions: false }
    }

    pub async fn read(self, offset: u64, limit_bytes: Option<u64>) -> Result<Download> {
        self.begin(Action::Read(Read { offset, limit_bytes })).await.map(Download)
    }

    /// Reads the path as a tar archive.
    pub async fn pack(self) -> Result<Download> {
        self.begin(Action::Pack(Empty {})).await.map(Download)
    }

    pub async fn write(self, mode: Option<u32>) -> Result<Upload> {
        self.write_with(Create { mode, ..Create::default() }).await
    }

    /// Like `write`, with all the options that the agent has.
    pub async fn write_with(self, options: Create) -> Result<Upload> {
        if !options.attributes.is_empty() {
            self.require_agent_support("set extended attributes")?;
        }
        self.begin(Action::Write(options)).await.map(Upload)
    }

    /// Extracts a tar archive at the path.
    pub async fn unpack(self) -> Result<Upload> {
        self.begin(Action::Unpack(Empty {})).await.map(Upload)
    }

    pub async fn stat(self, follow_symlink: bool) -> Result<FileInfo> {
        self.begin(Action::Stat(Stat { follow_symlink })).await?.file_info().await
    }

    pub async fn make_directory(self, mode: Option<u32>) -> Result<FileInfo> {
        self.begin(Action::MakeDirectory(Create { mode, ..Create::default() })).await?.file_info().await
    }

    pub async fn remove(self, recursive: bool) -> Result<()> {
        self.begin(Action::Remove(Remove { recursive })).await?.receive().await.map(drop)
    }

    pub async fn rename(self, new_path: String) -> Result<FileInfo> {
        self.require_agent_support("rename a file")?;
        self.begin(Action::Rename(Rename { new_path })).await?.file_info().await
    }

    /// Fails if the Run's agent is from before [`protocol_version::NETWORKS_AND_WATCHES`].
    fn require_agent_support(&self, purpose: &str) -> Result<()> {
        if self.run.record().enforcement.protocol_version < protocol_version::NETWORKS_AND_WATCHES {
            let message = format!(
                "the Run's agent is from an earlier release, and cannot {purpose}; create a new Run that is \
                 not a copy of an old microVM"
            );
            return Err(Error::new(Reason::AgentTooOld, message));
        }
        Ok(())
    }

    async fn begin(self, action: Action) -> Result<FileConnection> {
        self.run.ensure_not_ended_or_paused()?;
        if self.root_permissions {
            self.require_agent_support("give a user root's permissions")?;
        }
        let identity = Identity { root_permissions: self.root_permissions, ..self.run.identity(self.user) };
        let connection = self.run.request(AgentRequest::StartFileHelper(identity)).await?;
        let mut file_connection = FileConnection { run: self.run, connection, skipped: None };
        file_connection
            .send(AgentRequest::FileOperation(FileOperation { path: self.path, action: Some(action) }))
            .await?;
        Ok(file_connection)
    }
}

impl FileConnection {
    async fn send(&mut self, operation: AgentRequest) -> Result<()> {
        let Err(send_error) = self.connection.send_within(PROGRESS_TIMEOUT, operation).await else {
            return Ok(());
        };
        // When an operation fails, the agent sends the reason and then closes the connection.
        let reported = self.connection.receive_within(Duration::from_secs(1)).await.err();
        let reported = reported.map(|error| mount_hint::add_to_error(&self.run, error));
        Err(reported
            .filter(|error| error.reason != Reason::RunUnresponsive)
            .unwrap_or(self.run.explain_error(send_error)))
    }

    async fn receive(&mut self) -> Result<Kind> {
        let mut reply = self.connection.receive_within(PROGRESS_TIMEOUT).await;
        if let Ok(Kind::SkippedFiles(skipped)) = &mut reply
            && self.skipped.is_none()
        {
            self.skipped = Some(std::mem::take(skipped));
            reply = self.connection.receive_within(PROGRESS_TIMEOUT).await;
        }
        let reply = reply.map_err(|error| self.run.explain_error(error));
        let is_final_reply = match &reply {
            Ok(kind) => !matches!(kind, Kind::Data(_)),
            Err(error) => error.reason != Reason::RunUnresponsive,
        };
        if is_final_reply {
            // The agent sends one more message when the helper has exited. Until then, the helper counts
            // against the Run's process cap.
            let _ = self.connection.receive_within(PROGRESS_TIMEOUT).await;
            self.run.ensure_disk_intact().await?;
        }
        reply.map_err(|error| mount_hint::add_to_error(&self.run, error))
    }

    async fn file_info(&mut self) -> Result<FileInfo> {
        match self.receive().await? {
            Kind::FileInfo(info) => Ok(info),
            _ => Err(unexpected_reply()),
        }
    }
}

impl Download {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        match self.0.receive().await? {
            Kind::Data(data) => Ok(Some(data)),
            Kind::Done(_) => Ok(None),
            _ => Err(unexpected_reply()),
        }
    }

    /// Returns the files that were left out of an archive. They are known once `next` has returned `None`.
    pub fn into_skipped(self) -> Option<SkippedFiles> {
        self.0.skipped
    }
}

impl Upload {
    pub async fn send(&mut self, mut data: Bytes) -> Result<()> {
        // The frames are small, because the receiver's memory counts against the Run's cap.
        while !data.is_empty() {
            self.0.send(AgentRequest::Data(data.split_to(data.len().min(CHUNK_BYTES)))).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Uploaded> {
        self.0.send(DONE).await?;
        Ok(Uploaded { info: self.0.file_info().await?, skipped: self.0.skipped })
    }
}
