//! Measures moving 1 GiB into and out of a Run, compared with a pipe to a local process.

use std::io::{Read, Write};
use std::path::Path;
use std::process::Stdio;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandboxd_tests::*;

use crate::baselines::bare;
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Times, show, show_target};

const ROUNDS: usize = 5;
const GIB: usize = 1 << 30;
static BLOCK: [u8; 1 << 20] = [b'x'; _];
const PRODUCER: [&str; 5] = ["dd", "if=/dev/zero", "bs=128K", "count=8192", "status=none"];

pub async fn measure() {
    let daemon = crate::daemon("");
    let mut times: [[Times; 2]; 3] = Default::default();
    let mut peaks = Vec::new();
    for _ in 0..ROUNDS {
        let [stdout, upload, download] = &mut times;
        // The default disk is too small for the file.
        let (run, folder) = (
            daemon.run_with(Caps { disk_bytes: Some(2048 * MIB), ..Default::default() }).await,
            scratch_dir(),
        );
        assert_eq!(stdout[0].time(stream_stdout(&run)).await, GIB);
        assert_eq!(stdout[1].time(async { read_pipe(&PRODUCER, folder.path()) }).await, GIB);
        assert_eq!(upload[0].time(write_file(&run)).await, GIB);
        assert_eq!(download[0].time(read_file(&run)).await, GIB);
        run.destroy().await.unwrap();
        daemon.assert_no_leftovers();
        upload[1].time(async { write_pipe(folder.path()) }).await;
        assert_eq!(download[1].time(async { read_pipe(&["cat", "file"], folder.path()) }).await, GIB);
        peaks.push(daemon.peak_memory_bytes() as f64 / MIB as f64);
    }
    for (work, [measured, pipe]) in
        ["1 GiB of stdout", "a 1 GiB file in", "the file out"].into_iter().zip(&times)
    {
        show(work, measured);
        show("through a local pipe", pipe);
        show_target("ratio of rates", pipe.median() / measured.median(), AtLeast(0.25));
    }
    show("the daemon's peak memory after each round, MiB", format!("{peaks:.1?}"));
    show_target("last over first", peaks[ROUNDS - 1] / peaks[0], AtMost(1.25));
}

async fn stream_stdout(run: &TestRun) -> usize {
    let request =
        StreamExecRequest { run_id: run.id.clone(), command: Some(argv(&PRODUCER)), ..Default::default() };
    let size = |response: StreamExecResponse| match response.event {
        Some(stream_exec_response::Event::Output(chunk)) => chunk.data.len(),
        _ => 0,
    };
    let responses = run.client.calls().stream_exec(request).await.unwrap().into_inner();
    responses.fold(0, async |total, response| total + size(response.unwrap())).await
}

async fn write_file(run: &TestRun) -> usize {
    use write_file_request::{Part, Start};
    let start = Part::Start(Start { location: run.location("file"), ..Default::default() });
    let data = std::iter::repeat_n(Part::Data(Bytes::from_static(&BLOCK)), GIB / BLOCK.len());
    let parts = [start].into_iter().chain(data).chain([Part::Finish(Finish {})]);
    let requests = stream::iter(parts).map(|part| WriteFileRequest { part: Some(part) });
    run.client.files().write_file(requests).await.unwrap().into_inner().info.unwrap().size_bytes as usize
}

async fn read_file(run: &TestRun) -> usize {
    let request = ReadFileRequest { location: run.location("file"), ..Default::default() };
    let chunks = run.client.files().read_file(request).await.unwrap().into_inner();
    chunks.fold(0, async |total, chunk| total + chunk.unwrap().data.len()).await
}

fn read_pipe(argv: &[&str], folder: &Path) -> usize {
    let mut child = bare(argv).current_dir(folder).stdout(Stdio::piped()).spawn().unwrap();
    let (mut pipe, mut buffer, mut total) = (child.stdout.take().unwrap(), vec![0; BLOCK.len()], 0);
    while let count @ 1.. = pipe.read(&mut buffer).unwrap() {
        total += count;
    }
    assert!(child.wait().unwrap().success());
    total
}

fn write_pipe(folder: &Path) {
    let mut child =
        bare(&["sh", "-c", "cat >file"]).current_dir(folder).stdin(Stdio::piped()).spawn().unwrap();
    (0..GIB / BLOCK.len()).for_each(|_| child.stdin.as_ref().unwrap().write_all(&BLOCK).unwrap());
    assert!(child.wait().unwrap().success());
}
