//! The gate's handlers for a Run's files. `api/src/files.rs` calls them, and they act through [`FileTarget`].

use std::sync::Arc;

use bytes::Bytes;
use sandboxd_proto::v1::FileInfo;
use serde_json::{Value, json};

use super::admission::Permit;
use super::operation::Operation;
use super::{Gate, RequestContext, fields};
use sandboxd_model::{Action, AuditEntry, Error, Hasher, Result, clip};
use sandboxd_run::{FileTarget, Upload, Uploaded};

/// A path in a Run, and the user as whom it is accessed. An empty `user` means the Run's default user.
pub struct Location {
    pub run_id: String,
    pub path: String,
    pub user: String,
}

/// An upload in progress. When it finishes, its audit record gets the size and the hash of the data.
pub struct AuditedUpload {
    upload: Upload,
    permit: Permit,
    hasher: Hasher,
    bytes: u64,
}

impl Gate {
    /// Admits a read, and returns the file to read from. `operation` names the kind of read for the policy.
    pub async fn read_file(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        operation: &str,
    ) -> Result<FileTarget> {
        Ok(self
            .admit_file_operation(context, location, Action::ReadFile, json!({"operation": operation}))
            .await?
            .0)
    }

    pub async fn make_directory(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        mode: Option<u32>,
    ) -> Result<FileInfo> {
        let (target, permit) = self
            .admit_file_operation(
                context,
                location,
                Action::WriteFile,
                json!({"operation": "mkdir", "mode": mode}),
            )
            .await?;
        permit.record_result(target.make_directory(mode).await)
    }

    pub async fn remove_file(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        recursive: bool,
    ) -> Result<()> {
        let (target, permit) = self
            .admit_file_operation(
                context,
                location,
                Action::WriteFile,
                json!({"operation": "remove", "recursive": recursive}),
            )
            .await?;
        permit.record_result(target.remove(recursive).await)
    }

    pub async fn write_file(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        mode: Option<u32>,
        is_sparse: bool,
        modify_time: Option<i64>,
    ) -> Result<AuditedUpload> {
        let (target, permit) = self
            .admit_file_operation(
                context,
                location,
                Action::WriteFile,
                json!({"operation": "write", "mode": mode}),
            )
            .await?;
        AuditedUpload::begin(target.write_copy(mode, is_sparse, modify_time).await, permit)
    }

    pub async fn unpack(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
    ) -> Result<AuditedUpload> {
        let (target, permit) = self
            .admit_file_operation(context, location, Action::WriteFile, json!({"operation": "unpack"}))
            .await?;
        AuditedUpload::begin(target.unpack().await, permit)
    }

    /// Validates the location and admits the operation. The path, with a leading `~` expanded, and the user
    /// are added to `arguments`.
    async fn admit_file_operation(
        self: &Arc<Self>,
        context: &RequestContext,
        Location { run_id, path, user }: Location,
        action: Action,
        mut arguments: Value,
    ) -> Result<(FileTarget, Permit)> {
        let run = self.find_live_run(context, &run_id).await?;
        if path.is_empty() {
            return Err(Error::invalid("location.path", "it is empty; give \".\" for the working directory"));
        }
        fields::path("location.path", &path)?;
        fields::name("location.user", &user)?;
        let path = run.expand_home("location.path", path, &user).await?;
        arguments["path"] = path.clone().into();
        arguments["user"] = json!(if user.is_empty() { &run.spec.defaults.user } else { &user });
        context.update_audit_entry(|entry| {
            entry.target = clip(&path, 512);
            entry.detail.insert("operation".into(), arguments["operation"].clone());
        });
        // An upload cannot be approved, because an approval cannot be bound to content that has not arrived.
        let can_await_approval = arguments["operation"] != "write" && arguments["operation"] != "unpack";
        let permit = self
            .admission
            .authorize_and_admit(
                context,
                Operation { can_await_approval, ..Operation::in_run(action, &run) },
                arguments,
            )
            .await?;
        Ok((FileTarget { run, path, user }, permit))
    }
}

impl AuditedUpload {
    fn begin(upload: Result<Upload>, permit: Permit) -> Result<Self> {
        match upload {
            Ok(upload) => Ok(Self { upload, permit, hasher: Hasher::default(), bytes: 0 }),
            Err(error) => permit.record_result(Err(error)),
        }
    }

    pub async fn send(mut self, data: Bytes) -> Result<Self> {
        self.hasher.add(&data);
        self.bytes += data.len() as u64;
        match self.upload.send(data).await {
            Ok(()) => Ok(self),
            Err(error) => self.permit.record_result(Err(error)),
        }
    }

    pub async fn finish(self) -> Result<Uploaded> {
        let Self { upload, permit, hasher, bytes } = self;
        let uploaded = match upload.finish().await {
            Ok(uploaded) => uploaded,
            failed => return permit.record_result(failed),
        };
        permit.finish_with(|entry| {
            AuditEntry { result: Some(hasher.finish()), ..entry }
                .with_outcome("succeeded")
                .with("bytes", bytes)
        });
        Ok(uploaded)
    }
}
