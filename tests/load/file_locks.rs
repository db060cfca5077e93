//! Tests of jails that try to hide file locks from the daemon's count. These tests make the host's list of
//! locks very long, so they must run alone.

use sandboxd_tests::*;

const LOCKS: &str = "import errno, fcntl, mmap, os, struct, sys
def locked_file(command):
    file = os.memfd_create('locked')
    os.ftruncate(file, 1)
    for offset in range(0, 400, 2):
        fcntl.fcntl(file, command, struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, offset, 1, 0))
    return file
";

#[tokio::test]
async fn ofd_locks_with_no_open_descriptor_run_out_and_those_that_were_released_do_not_count() {
    let daemon = Daemon::start();
    let program = "import ctypes
for _ in range(200): os.close(locked_file(fcntl.F_OFD_SETLK))
try:
    for files in range(200):
        file = locked_file(fcntl.F_OFD_SETLK)
        ctypes.CDLL(None).mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file, 0)
        os.close(file)
except OSError as error:
    print(errno.errorcode[error.errno], files)";
    let outcome = daemon.run().await.python(&format!("{LOCKS}{program}")).await;
    assert_eq!(outcome, format!("ENOLCK {}", 32_768 / 200));
}

#[tokio::test]
async fn a_jail_that_is_slow_to_count_is_frozen_and_counted() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    // The daemon examines the oldest threads first, so it has to go through these processes and their
    // descriptors before it finds the locks.
    let program = "spare = [os.dup(0) for _ in range(4000)]
for _ in range(40):
    if os.fork() == 0: sys.exit(sys.stdin.read())
if os.fork() == 0: files = [locked_file(fcntl.F_SETLK) for _ in range(350)]
sys.stdin.read()";
    let command = Command { open_stdin: true, ..argv(&["python3", "-c", &format!("{LOCKS}{program}")]) };
    let message = run.stream(command).await.finish().await.result.message;
    assert!(message.contains("file locks"), "{message}");
}
