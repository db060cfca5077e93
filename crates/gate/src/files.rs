//! The gate's handlers for a Run's files. `api/src/files.rs` calls them, and they act through [`FileTarget`].

use std::sync::Arc;

use bytes::Bytes;
use sandboxd_proto::agent::file_operation::Create;
use sandboxd_proto::v1::{FileInfo, FileType};
use serde_json::{Value, json};

use super::admission::Permit;
use super::operation::Operation;
use super::{Gate, RequestContext, fields, policy};
use sandboxd_model::{Action, AuditEntry, Error, Hasher, Reason, Result, clip};
use sandboxd_run::{FileTarget, Upload, Uploaded};

/// A path in a Run, and the user as whom it is accessed. An empty `user` means the Run's default user.
pub struct Location {
    pub run_id: String,
    pub path: String,
    pub user: String,
    pub root_permissions: bool,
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

    /// Admits a watch, and returns the folder. It reveals names, so the policy must also permit a listing.
    pub async fn watch_directory(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        recursive: bool,
    ) -> Result<FileTarget> {
        let target = self.find_file(context, location, "watch").await?;
        let arguments =
            |operation| json!({"operation": operation, "path": target.path, "user": shown_user(&target)});
        // A recursive watch reveals the names in a whole tree, as packing it does.
        let implied = ["list"].into_iter().chain(recursive.then_some("pack"));
        let implied = implied.map(|operation| (Action::ReadFile, arguments(operation))).collect();
        let operation = Operation { implied, ..Operation::in_run(Action::ReadFile, &target.run) };
        self.admission.authorize_and_admit(context, operation, arguments("watch")).await?;
        Ok(target)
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

    /// Renames a file. The policy must also permit reading and removing the old path, and writing the new
    /// one.
    pub async fn rename_file(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        new_path: String,
    ) -> Result<FileInfo> {
        let target = self.find_file(context, location, "rename").await?;
        if new_path.is_empty() {
            return Err(Error::invalid("new_path", "it is empty; give the path that the file should get"));
        }
        fields::path("new_path", &new_path)?;
        let new_path = target.run.expand_home("new_path", new_path, &target.user).await?;
        context.update_audit_entry(|entry| {
            _ = entry.detail.insert("new_path".into(), clip(&new_path, 512).into())
        });

        let (path, user) = (&target.path, shown_user(&target));
        let implied = vec![
            (Action::ReadFile, json!({"operation": "read", "path": path, "user": user})),
            (
                Action::WriteFile,
                json!({"operation": "remove", "recursive": false, "path": path, "user": user}),
            ),
            (Action::WriteFile, json!({"operation": "write", "path": new_path, "user": user})),
        ];
        let operation = Operation { implied, ..Operation::in_run(Action::WriteFile, &target.run) };
        let current_policy = self.config.get().policy.clone();
        let has_rule_on_paths =
            current_policy.is_some_and(|current| policy::has_rule_on_paths(&current, context, &operation));
        let arguments = json!({"operation": "rename", "path": path, "new_path": new_path, "user": user});
        let permit = self.admission.authorize_and_admit(context, operation, arguments).await?;
        // This comes after the policy, because it reveals what kind of file the path is.
        let checked = if has_rule_on_paths { refuse_folder(target.clone()).await } else { Ok(()) };
        let (permit, ()) = permit.roll_back_on_error(checked).await?;
        permit.record_result(target.rename(new_path).await)
    }

    pub async fn write_file(
        self: &Arc<Self>,
        context: &RequestContext,
        location: Location,
        options: Create,
    ) -> Result<AuditedUpload> {
        let (target, permit) = self
            .admit_file_operation(
                context,
                location,
                Action::WriteFile,
                json!({"operation": "write", "mode": options.mode}),
            )
            .await?;
        AuditedUpload::begin(target.write_with(options).await, permit)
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
        location: Location,
        action: Action,
        mut arguments: Value,
    ) -> Result<(FileTarget, Permit)> {
        let operation = arguments["operation"].as_str().unwrap_or_default();
        let target = self.find_file(context, location, operation).await?;
        arguments["path"] = target.path.clone().into();
        arguments["user"] = shown_user(&target).into();
        // An upload cannot be approved, because an approval cannot be bound to content that has not arrived.
        let can_await_approval = arguments["operation"] != "write" && arguments["operation"] != "unpack";
        let permit = self
            .admission
            .authorize_and_admit(
                context,
                Operation { can_await_approval, ..Operation::in_run(action, &target.run) },
                arguments,
            )
            .await?;
        Ok((target, permit))
    }

    /// Validates the location, expands a leading `~`, and adds the path and `operation` to the audit entry.
    async fn find_file(
        &self,
        context: &RequestContext,
        Location { run_id, path, user, root_permissions }: Location,
        operation: &str,
    ) -> Result<FileTarget> {
        let run = self.find_live_run(context, &run_id).await?;
        if path.is_empty() {
            return Err(Error::invalid("location.path", "it is empty; give \".\" for the working directory"));
        }
        fields::path("location.path", &path)?;
        fields::name("location.user", &user)?;
        let path = run.expand_home("location.path", path, &user).await?;
        context.update_audit_entry(|entry| {
            entry.target = clip(&path, 512);
            entry.detail.insert("operation".into(), operation.into());
        });
        Ok(FileTarget { run, path, user, root_permissions })
    }
}

/// Returns the user as the policy sees it.
fn shown_user(target: &FileTarget) -> &str {
    match &target.user[..] {
        _ if target.root_permissions => "root",
        "" => &target.run.spec.defaults.user,
        user => user,
    }
}

/// Fails if `target` is a folder. Renaming it would change the paths of files that the policy has not seen.
async fn refuse_folder(target: FileTarget) -> Result<()> {
    if target.stat(false).await?.r#type() == FileType::Directory {
        let message = "the policy has rules on paths, and cannot tell what renaming a folder would do to the \
                       files in it; rename the files one by one";
        return Err(Error::new(Reason::PolicyDenied, message));
    }
    Ok(())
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
