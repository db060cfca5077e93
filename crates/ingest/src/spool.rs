//! A file to which one thread downloads a blob, while another reads what has arrived so far.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use tokio::sync::watch;

use super::job::Job;
use sandboxd_backend::image::WorkDir;
use sandboxd_model::Result;
use sandboxd_model::units::MIB;
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::read_error;

const CHECK_INTERVAL_BYTES: u64 = 16 * MIB;

pub struct Spool {
    file: File,
    state: watch::Sender<State>,
    _folder: WorkDir,
}

#[derive(Default)]
struct State {
    bytes: u64,
    /// How the download has ended, if it has.
    outcome: Option<Result<()>>,
}

/// Reads a spool from its start. It waits for data, and ends as the download does.
pub struct SpoolReader<'a> {
    job: &'a Job,
    spool: &'a Spool,
    offset: u64,
}

impl Spool {
    /// Makes an empty spool in `folder`, which it holds until it is dropped.
    pub fn new(folder: WorkDir) -> Result<Self> {
        let file = File::create_new(folder.new_path()).map_err(anyhow::Error::from)?;
        Ok(Self { file, state: watch::Sender::default(), _folder: folder })
    }

    /// Copies all of `source` to the spool. Any error goes to the readers.
    pub fn fill(&self, job: &Job, source: Result<impl Read>) {
        let outcome = source.and_then(|source| self.copy(job, source));
        self.state.send_modify(|state| state.outcome = Some(outcome));
    }

    fn copy(&self, job: &Job, mut source: impl Read) -> Result<()> {
        let (mut buffer, mut bytes, mut next_check) = (vec![0; BUFFER_BYTES], 0, 0);
        while let count @ 1.. = source.read(&mut buffer).map_err(read_error)? {
            if bytes >= next_check {
                next_check = bytes + CHECK_INTERVAL_BYTES;
                job.check()?;
            }
            (&self.file).write_all(&buffer[..count]).map_err(anyhow::Error::from)?;
            bytes += count as u64;
            self.state.send_modify(|state| state.bytes = bytes);
        }
        Ok(())
    }

    pub fn reader<'a>(&'a self, job: &'a Job) -> SpoolReader<'a> {
        SpoolReader { job, spool: self, offset: 0 }
    }
}

impl SpoolReader<'_> {
    fn read_or_wait(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let (mut changes, offset) = (self.spool.state.subscribe(), self.offset);
        let ready = changes.wait_for(|state| state.bytes > offset || state.outcome.is_some());
        let outcome = self.job.wait(ready)?.map_err(anyhow::Error::from)?.outcome.clone();
        outcome.transpose()?;
        let count = self.spool.file.read_at(buffer, offset).map_err(anyhow::Error::from)?;
        self.offset += count as u64;
        Ok(count)
    }
}

impl Read for SpoolReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_or_wait(buffer).map_err(io::Error::other)
    }
}
