//! Implements `sandboxd mcp install`. It fetches a server's package in a temporary Run that has no secrets or
//! private data, and copies the files to the server store, so that later starts need no network.

use std::io;
use std::sync::Arc;

use futures_util::stream;
use sandboxd_proto::v1::{OutputChunk, Stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Servers;
use super::launch::Launch;
use super::package::{INSTALL_DIR, Launcher, NPX_SHELL, PROGRAM_FILE, Package};
use super::sandbox::{explain_denial, follow_output, streaming_call};
use sandboxd_host::unpack::{Symlinks, unpack};
use sandboxd_model::{Command, Ending, Error, Reason, Result, RunSpec, clip, parse_absolute_path};
use sandboxd_run::{Download, Event, FileTarget, OwnedRun, Run};

impl Servers {
    /// Installs the package that `launch` would run. `spec` describes the Run that fetches the package, and
    /// that Run's output is sent to `progress`.
    pub async fn install(
        &self,
        owner: &str,
        launch: &Launch,
        mut spec: RunSpec,
        progress: &mpsc::Sender<OutputChunk>,
    ) -> Result<()> {
        let package =
            Package::parse(&launch.entry.command).map_err(|problem| Error::invalid("server", problem))?;
        for (name, value) in package.fetch_variables() {
            spec.defaults.env.entry((*name).into()).or_insert((*value).into());
        }
        spec.defaults.workdir = INSTALL_DIR.into();
        let run = self.services.runs.create_owned(owner.into(), spec).await?;
        let fetch_and_save = async {
            let program = fetch(&run, &package, progress).await?;
            let (archive, max_bytes) = (file(&run, INSTALL_DIR).pack().await?, run.spec.granted.caps.disk);
            let archive =
                SyncIoBridge::new(StreamReader::new(Box::pin(stream::try_unfold(archive, next_chunk))));
            let fill = move |dir: &std::path::Path| unpack(archive, dir, Symlinks::All, max_bytes);
            self.services.store.save_installation(launch, &package, program, fill).await
        };
        fetch_and_save.await.and(run.destroy().await)
    }
}

/// Runs the launcher to fetch the package, and returns the path of the server's program inside the Run.
async fn fetch(run: &OwnedRun, package: &Package, progress: &mpsc::Sender<OutputChunk>) -> Result<String> {
    let mut shell = file(run, NPX_SHELL.0).write(Some(0o755)).await?;
    shell.send(NPX_SHELL.1.into()).await?;
    shell.finish().await?;

    let command = Command { argv: package.fetch_command(), ..Command::default() };
    let call = run.start_server_call(streaming_call(command, Some(run.spec.granted.timeout))).await?;
    let mut output = follow_output(&call).await?;
    while let Some(Event::Output(chunk)) = output.next().await? {
        let _ = progress.send(chunk).await;
    }
    let failed = |why: String| Error::new(Reason::InstallFailed, why);
    match call.ended().await.result {
        // An install script may have hidden its failure, so report any denied connections even after a
        // success.
        Some(result) if result.ending == Ending::Exited(0) => {
            for denial in &result.denials.listed {
                let data = format!("sandboxd: {}; see [mcp_install]\n", explain_denial(denial)).into();
                let chunk = OutputChunk { stream: Stream::Stderr.into(), data, ..OutputChunk::default() };
                let _ = progress.send(chunk).await;
            }
        }
        Some(result) if !result.denials.listed.is_empty() => {
            let denials: Vec<_> = result.denials.listed.iter().take(3).map(explain_denial).collect();
            return Err(failed(format!(
                "the fetch failed, and sandboxd had {}; see [mcp_install]",
                denials.join(", and ")
            )));
        }
        result => {
            return Err(failed(format!(
                "the fetch failed. {}",
                result.map(|result| result.message).unwrap_or_default()
            )));
        }
    }

    if package.launcher == Launcher::Npx {
        // Remove npm's download cache, which would double the size of the installation.
        let _ = file(run, &format!("{INSTALL_DIR}/_cacache")).remove(true).await;
    }
    let written =
        async { file(run, PROGRAM_FILE).read(0, Some(libc::PATH_MAX as u64)).await?.next().await }.await;
    let program = String::from_utf8_lossy(&written.ok().flatten().unwrap_or_default()).trim().to_owned();
    let name = clip(package.source.last().map_or("", String::as_str), 100);
    parse_absolute_path(&program)
        .map(|_| program)
        .map_err(|_| failed(format!("the package has no program for \"{name}\"")))
}

fn file(run: &Arc<Run>, path: &str) -> FileTarget {
    FileTarget::new(run.clone(), path)
}

async fn next_chunk(mut download: Download) -> io::Result<Option<(bytes::Bytes, Download)>> {
    Ok(download.next().await.map_err(io::Error::other)?.map(|chunk| (chunk, download)))
}
