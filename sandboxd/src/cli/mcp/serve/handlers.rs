//! Implements the tools of `mcp serve` through the daemon's API, and writes the text that the model receives.
//!
//! `tools` calls one method here for each tool call. `execute` runs commands, `code` runs code,
//! `text_files` edits text, and `paging` formats long results.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::stream;
use sandboxd_proto::v1::attach_call_response::Event;
use sandboxd_proto::v1::write_file_request::{Part, Start};
use sandboxd_proto::v1::{self, Ending, FileType};
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::code::{CodeOutput, run_code};
use super::execute::execute;
use super::paging::{add_note, excerpt, page};
use super::text_files::{LineRange, ensure_text, replace_once};
use crate::cli::client::Client;
use crate::cli::flags::to_proto_duration;
use sandboxd_model::Escaped;
use sandboxd_model::units::{format_duration, format_size};

/// The shell session that all commands share, which carries the working directory and variables between them.
const SESSION: &str = "mcp";
// The shells have absolute paths, because the model may have broken the session's PATH.
const BASH: &str = "/bin/bash";
const SH: &str = "/bin/sh";
/// The largest file that can be edited. An edit holds the whole file in this process's memory.
const MAX_EDITED_BYTES: usize = 16 << 20;
const CHUNK_BYTES: usize = 1 << 20;
/// The estimated length of one line of a folder listing, which converts the page size to a number of entries.
const ENTRY_BYTES: usize = 64;

/// The implementation of the tools, for one Run.
pub struct ToolHandlers {
    client: Client,
    run: v1::Run,
    default_timeout: Duration,
    max_timeout: Duration,
    /// The most bytes of output or file content in one result.
    page_size: usize,
    shell: &'static str,
    /// Held while a file is written or edited, so that parallel tool calls do not undo each other's changes.
    writing: Mutex<()>,
}

impl ToolHandlers {
    pub async fn new(client: Client, run: v1::Run, profile: &v1::Profile, page_size: usize) -> Self {
        let [default_timeout, max_timeout] = [&profile.defaults, &profile.max]
            .map(|allowance| allowance.as_ref()?.timeout?.try_into().ok())
            .map(Option::unwrap_or_default);
        let location = Some(v1::Location { run_id: run.id.clone(), path: BASH.into(), ..Default::default() });
        let has_bash =
            client.files().stat_file(v1::StatFileRequest { location, follow_symlink: true }).await.is_ok();
        let shell = if has_bash { BASH } else { SH };
        Self { client, run, default_timeout, max_timeout, page_size, shell, writing: Mutex::new(()) }
    }

    /// Returns the MCP server's instructions, which tell the model about the sandbox's limits, network and
    /// mounts.
    pub fn instructions(&self) -> String {
        let (caps, defaults) =
            (self.run.caps.unwrap_or_default(), self.run.defaults.clone().unwrap_or_default());
        let egress = self.run.egress.clone().unwrap_or_default();
        let host_ports = egress.host_ports.iter().map(|port| format!("localhost:{port}"));
        let network = match Vec::from_iter(egress.allow.into_iter().chain(host_ports)).join(", ") {
            hosts if hosts.is_empty() => "It has no network".into(),
            hosts => format!("It can connect only to {hosts}"),
        };
        let mounts = self.run.mounts.iter().map(|mount| match mount.writable {
            true => format!(
                " {} is the user's real files, and what you change there lasts. You {} commit to its git repositories.",
                mount.target,
                if mount.allow_commits { "can" } else { "cannot" },
            ),
            false => format!(" {} shows the user's files, read-only.", mount.target),
        });
        let mounts: String = mounts.collect();
        // The image `host` takes sudo from the host's /usr, where setuid bits have no effect.
        let no_new_privs = self.run.enforcement.as_ref().is_none_or(|enforcement| enforcement.no_new_privs);
        let sudo = if no_new_privs || self.run.image == sandboxd_model::HOST_IMAGE {
            "; sudo does not work"
        } else {
            ""
        };
        format!(
            "These tools work in one Linux sandbox, which is deleted when this connection ends. You are the user {} \
             there, in {}{sudo}. Commands run in {}. It has {} CPUs, {} of memory and {} of disk. \
             {network}. A command has {} unless you give it more, up to {}. No tool can raise \
             these limits.{mounts}",
            defaults.user,
            defaults.workdir,
            self.shell,
            caps.cpus(),
            format_size(caps.memory_bytes() as u64),
            format_size(caps.disk_bytes() as u64),
            format_duration(self.default_timeout),
            format_duration(self.max_timeout),
        )
    }

    /// Runs a shell script, and returns its output. Dropping the future cancels the command. Unless the
    /// command exits with status 0, the output is returned as the message of an error.
    pub async fn run_command(&self, script: String, timeout: Option<Duration>) -> Result<String> {
        self.check_timeout(timeout)?;
        let command = v1::Command {
            argv: vec![self.shell.into(), "-c".into(), script],
            session: SESSION.into(),
            timeout: timeout.map(to_proto_duration),
            merge_stderr: true,
            ..Default::default()
        };
        let (call, stdout) = execute(&self.client, &self.run.id, command, self.page_size).await?;
        let (mut text, result) = (excerpt(&stdout, &call.id), call.result.unwrap_or_default());
        add_note(&mut text, &describe_ending(&result));
        ensure!(result.ending() == Ending::Exited && result.exit_code() == 0, text);
        Ok(text)
    }

    pub async fn run_code(
        &self,
        code: String,
        language: String,
        timeout: Option<Duration>,
    ) -> Result<CodeOutput> {
        self.check_timeout(timeout)?;
        let (run_id, timeout) = (self.run.id.clone(), timeout.map(to_proto_duration));
        let request = v1::RunCodeRequest { run_id, code, language, timeout, ..Default::default() };
        run_code(&self.client, request, self.page_size).await
    }

    /// Enforces the profile's maximum, because the daemon lets an admin exceed it. The model must not get
    /// more time just because an admin started this server.
    fn check_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        ensure!(
            timeout.is_none_or(|timeout| timeout <= self.max_timeout),
            "timeout_seconds may be at most {}; run longer work in the background",
            self.max_timeout.as_secs()
        );
        Ok(())
    }

    pub async fn read_output(&self, call_id: String, offset: u64) -> Result<String> {
        let run_id = self.run.id.clone();
        let call = v1::GetCallRequest { run_id: run_id.clone(), call_id: call_id.clone() };
        let call = self.client.calls().get_call(call).await?.into_inner().call;
        let Some(result) = call.and_then(|call| call.result) else { bail!("that command is still running") };
        let (total, stdout_offset) = (result.stdout_bytes as u64, offset.try_into()?);
        let request =
            v1::AttachCallRequest { run_id, call_id, stdout_offset, no_follow: true, ..Default::default() };
        let mut events = self.client.calls().attach_call(request).await?.into_inner();

        // A page is one contiguous range of the output. It starts after `offset` if the Run did not keep the
        // middle of the output.
        let (mut start, mut data) = (total.max(offset), Vec::new());
        while data.len() < self.page_size
            && let Some(Event::Output(chunk)) = events.message().await?.and_then(|response| response.event)
        {
            if data.is_empty() {
                start = chunk.offset as u64;
            } else if chunk.offset as u64 != start + data.len() as u64 {
                break;
            }
            data.extend(chunk.data);
        }
        data.truncate(self.page_size);
        let mut text = String::new();
        if start > offset {
            add_note(
                &mut text,
                &format!("Bytes {offset} to {start} were not kept. Send output this long to a file"),
            );
        }
        Ok(text + &page(&data, start, Some(total)))
    }

    pub async fn read_file(&self, path: String, offset: u64) -> Result<String> {
        let mut data = self.read_bytes(&path, offset, self.page_size).await?;
        ensure_text(&data)?;
        let request = v1::StatFileRequest { location: self.location_of(path), follow_symlink: true };
        let stat = self.client.files().stat_file(request).await?;
        let (size, end) =
            (stat.into_inner().info.unwrap_or_default().size_bytes as u64, offset + data.len() as u64);
        let total = match data.len() {
            0 => Some(size.min(offset)),
            length if length > self.page_size => (size >= end).then_some(size),
            _ => Some(end),
        };
        data.truncate(self.page_size);
        Ok(page(&data, offset, total))
    }

    pub async fn read_lines(&self, path: String, wanted: RangeInclusive<u64>) -> Result<String> {
        let request = v1::ReadFileRequest { location: self.location_of(path), ..Default::default() };
        let mut parts = self.client.files().read_file(request).await?.into_inner();
        let mut lines = LineRange::new(wanted, self.page_size);
        while lines.needs_more()
            && let Some(part) = parts.message().await?
        {
            lines.push(&part.data)?;
        }
        Ok(lines.into_text())
    }

    /// Reads `max_bytes` of a file, and one more byte if there is one. That byte shows whether more follows,
    /// because files in /proc do not report their real size.
    async fn read_bytes(&self, path: &str, offset: u64, max_bytes: usize) -> Result<Vec<u8>> {
        let (location, limit_bytes) = (self.location_of(path.into()), Some(max_bytes as i64 + 1));
        let request = v1::ReadFileRequest { location, offset: offset.try_into()?, limit_bytes };
        let (mut parts, mut data) = (self.client.files().read_file(request).await?.into_inner(), Vec::new());
        while data.len() <= max_bytes
            && let Some(part) = parts.message().await?
        {
            data.extend(part.data);
        }
        Ok(data)
    }

    pub async fn write_file(
        &self,
        path: String,
        content: String,
        canceled: &CancellationToken,
    ) -> Result<String> {
        let _writing = self.wait_for_other_writes(canceled).await?;
        self.write_bytes(&path, content.as_bytes()).await?;
        Ok(format!("Wrote {} bytes to {path}", content.len()))
    }

    pub async fn edit_file(
        &self,
        path: String,
        old_text: String,
        new_text: String,
        canceled: &CancellationToken,
    ) -> Result<String> {
        let _writing = self.wait_for_other_writes(canceled).await?;
        let content = self.read_bytes(&path, 0, MAX_EDITED_BYTES).await?;
        ensure!(
            content.len() <= MAX_EDITED_BYTES,
            "the file is larger than {}; edit it with run_command",
            format_size(MAX_EDITED_BYTES as u64)
        );
        let (edited, line) = replace_once(&content, &old_text, &new_text)?;
        self.write_bytes(&path, &edited).await?;
        Ok(format!("Replaced the text at line {line} of {path}"))
    }

    /// A canceled call leaves the queue, so that it changes no file later and its content is not kept.
    async fn wait_for_other_writes(&self, canceled: &CancellationToken) -> Result<MutexGuard<'_, ()>> {
        canceled.run_until_cancelled(self.writing.lock()).await.context("the call was canceled")
    }

    async fn write_bytes(&self, path: &str, content: &[u8]) -> Result<()> {
        let data = content.chunks(CHUNK_BYTES).map(|part| Part::Data(Bytes::copy_from_slice(part)));
        let start = Part::Start(Start { location: self.location_of(path.into()), ..Default::default() });
        let parts = [start].into_iter().chain(data).chain([Part::Finish(v1::Finish {})]);
        let requests = Vec::from_iter(parts.map(|part| v1::WriteFileRequest { part: Some(part) }));
        self.client.files().write_file(stream::iter(requests)).await?;
        Ok(())
    }

    pub async fn list_files(&self, path: String, page_token: String) -> Result<String> {
        let page_size = (self.page_size / ENTRY_BYTES).min(1000) as i32;
        let request = v1::ListDirectoryRequest { location: self.location_of(path), page_size, page_token };
        let listed = self.client.files().list_directory(request).await?.into_inner();
        let mut text: String = listed.entries.iter().map(entry_line).collect();
        if !listed.next_page_token.is_empty() {
            add_note(
                &mut text,
                &format!("There are more. To read on: page_token \"{}\"", listed.next_page_token),
            );
        } else if text.is_empty() {
            add_note(&mut text, "It is empty");
        }
        Ok(text)
    }

    fn location_of(&self, path: String) -> Option<v1::Location> {
        Some(v1::Location { run_id: self.run.id.clone(), path, ..Default::default() })
    }
}

/// Says how a command ended. For a timeout or an out-of-memory kill, this replaces the daemon's message,
/// which suggests detaching the call or creating a larger Run. The model can do neither.
fn describe_ending(result: &v1::CallResult) -> String {
    let advice = match result.ending() {
        Ending::TimedOut => {
            "The command timed out, and all its processes were killed. Raise timeout_seconds, or run it in the background."
        }
        Ending::OutOfMemory => "The command ran out of memory. Use less at a time.",
        _ => return result.message.clone(),
    };
    let advice = format!("{advice} {}", result.hint).trim_end().to_owned();
    result
        .denials
        .first()
        .map_or(advice.clone(), |denial| format!("{advice} Meanwhile sandboxd {}.", denial.message))
}

/// Formats a folder entry as exactly one line. Newlines and other control characters in its name are escaped.
fn entry_line(entry: &v1::FileInfo) -> String {
    let name = Escaped(&entry.name);
    match entry.r#type() {
        FileType::Directory => format!("{name}/\n"),
        FileType::Regular => format!("{name} ({} bytes)\n", entry.size_bytes),
        FileType::Symlink => format!("{name} -> {}\n", Escaped(&entry.symlink_target)),
        FileType::Other | FileType::Unspecified => format!("{name} (a device, socket or pipe)\n"),
    }
}
