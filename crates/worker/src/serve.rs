//! The main function of a worker. It confines itself, reads its request, does the job and answers.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::confine::{confine, open_mount_root};
use super::protocol::{Failure, Inputs};
use super::{copy, decompress, index, pack, sys, unpack, volumes};
use sandboxd_model::Result;
use sandboxd_proto::fd_passing;

/// Does the job with this name. It must be called before the process opens a file or starts a thread.
pub fn serve(job: &str) -> anyhow::Result<()> {
    sys::close_inherited_descriptors()?;
    let control = &UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    match job {
        copy::COPY_JOB => answer(control, copy::copy_work),
        copy::FOLDERS_JOB => answer(control, copy::folders_work),
        copy::HASH_JOB => answer(control, copy::hash_work),
        decompress::JOB => answer(control, decompress::work),
        index::JOB => answer(control, index::work),
        pack::JOB => answer(control, pack::work),
        unpack::JOB => answer(control, unpack::work),
        volumes::JOB => answer(control, volumes::work),
        _ => Err(anyhow!("there is no such job")),
    }
}

/// `work` consumes its inputs, so the data socket is closed before the answer is sent. The daemon may not
/// read the answer until then.
fn answer<R: DeserializeOwned, A: Serialize>(
    mut control: &UnixStream,
    work: fn(R, Inputs) -> Result<A>,
) -> anyhow::Result<()> {
    let started = start(control).context("confine a worker");
    let outcome = started.map_err(Into::into).and_then(|(request, inputs)| work(request, inputs));
    Ok(control.write_all(&serde_json::to_vec(&outcome.map_err(Failure::from))?)?)
}

fn start<R: DeserializeOwned>(mut control: &UnixStream) -> anyhow::Result<(R, Inputs)> {
    let ([data], mounts) = fd_passing::receive(control)?;
    let folders = mounts.iter().map(open_mount_root).collect::<anyhow::Result<Vec<_>>>()?;
    let confined = confine(folders.first(), control);
    // The request is read even after a failure, or the daemon would only see that it cannot be sent.
    let mut request = Vec::new();
    control.read_to_end(&mut request)?;
    confined?;
    Ok((serde_json::from_slice(&request)?, Inputs { data: data.into(), folders }))
}
