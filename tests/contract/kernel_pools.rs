//! Tests the per-Run limits on resources that the kernel counts only for the whole host: asynchronous I/O
//! events and file locks. Ordinary use of them must still work.

use sandboxd_tests::*;
use tonic::Code;

/// Python code that defines `setup`, which calls `io_setup`, and `share`, which is one Run's limit on events.
const AIO: &str = "import ctypes, errno, platform
libc = ctypes.CDLL(None, use_errno=True)
SETUP, DESTROY = {'x86_64': (206, 207), 'aarch64': (0, 1)}[platform.machine()]
share = int(open('/proc/sys/fs/aio-max-nr').read()) // 16
def setup(events):
    context = ctypes.c_ulong()
    return context if libc.syscall(SETUP, events, ctypes.byref(context)) == 0 else errno.errorcode[ctypes.get_errno()]
";

#[tokio::test]
async fn a_run_has_a_sixteenth_of_the_asynchronous_io_events() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let python = async |program: &str| run.python(&format!("{AIO}{program}")).await;
    // Released events can be allocated again, both by the same process and by a later call.
    python("for _ in range(8): assert libc.syscall(DESTROY, setup(share // 2)) == 0").await;
    for _ in 0..2 {
        let program =
            "print(setup(share + 1), *(got for got in map(setup, [share // 4] * 5) if got == 'EAGAIN'))";
        assert_eq!(python(program).await, "EAGAIN EAGAIN");
    }

    let hold = format!("{AIO}print(type(setup(share)).__name__, flush=True); input()");
    let mut holder = run.stream(Command { open_stdin: true, ..argv(&["python3", "-c", &hold]) }).await;
    holder.read_until("c_ulong").await;
    assert_eq!(python("print(setup(1))").await, "EAGAIN");
    // While that Run holds its whole share, another Run can allocate its own share several times in one call.
    let neighbour = daemon.run().await;
    neighbour.write("server.py", format!("{AIO}assert setup(share) != 'EAGAIN'")).await.unwrap();
    neighbour.sh("python3 server.py && python3 server.py && python3 server.py").await;
}

/// Returns a program that takes 20,000 locks with this `fcntl` command, and then waits for its stdin to
/// close. The locks take 4 MiB of kernel memory.
fn take_locks(command: &str) -> Command {
    let program = format!(
        "import fcntl, os, struct, sys
for file in [os.memfd_create('locked') for _ in range(200)]:
    for offset in range(0, 200, 2):
        fcntl.fcntl(file, fcntl.{command}, struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, offset, 1, 0))
print('holding', flush=True)
sys.stdin.read()"
    );
    Command {
        open_stdin: true,
        timeout: proto_duration(scaled_secs(120)),
        ..argv(&["python3", "-c", &program])
    }
}

#[tokio::test]
async fn a_jail_that_hoards_file_locks_is_ended_and_its_neighbours_database_works() {
    let daemon = Daemon::start();
    let neighbour = daemon.run().await;
    let database = "import sqlite3
db = sqlite3.connect('db', isolation_level=None)
db.executescript('pragma journal_mode = wal; pragma synchronous = off; create table t (n)')
for n in range(200): db.execute('insert into t values (?)', [n])
print('open', flush=True)
input()
print(*db.execute('select count(*) from t').fetchone())";
    let mut database_call =
        neighbour.stream(Command { open_stdin: true, ..argv(&["python3", "-c", database]) }).await;
    database_call.read_until("open").await;

    for command in ["F_SETLK", "F_OFD_SETLK"] {
        let run = daemon.run().await;
        let mut events = run.stream(take_locks(command)).await;
        if on_microvm() {
            // A microVM's locks take only the guest's memory, so they are not limited.
            events.read_until("holding").await;
            run.destroy().await.unwrap();
            continue;
        }
        let result = events.finish().await.result;
        assert!(result.message.contains("more than 16384 file locks"), "{command}: {}", result.message);
        let status =
            assert_refused(run.try_exec(argv(&["true"])).await, Code::FailedPrecondition, "RUN_ENDED");
        assert_eq!(error_detail(&status, "cause"), "TOO_MANY_FILE_LOCKS");
    }
    neighbour.write_stdin(&database_call.received.call_id, "\n", None, true).await.unwrap();
    assert_eq!(database_call.finish().await.success(), "open\n200");
}

/// Cgroup v1 counts a socket's buffers only if the very cgroup of its process has a limit on them.
#[tokio::test]
async fn the_tcp_buffers_of_every_call_count_against_the_run() {
    let program = r#"
import contextlib, pathlib, socket
listener, connections = socket.create_server(("127.0.0.1", 0)), []
for _ in range(8):
    client = socket.create_connection(listener.getsockname())
    connections += [client, listener.accept()]
    client.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(16):
            client.send(bytes(65536))
v1 = pathlib.Path("/sys/fs/cgroup/memory/workload/memory.kmem.tcp.usage_in_bytes")
v2 = pathlib.Path("/sys/fs/cgroup/workload/memory.stat")
print(v1.read_text() if v1.exists() else v2.read_text().split("\nsock ")[1].split()[0])
"#;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let alone = run.python(program).await;
    run.start(argv(&["sleep", "600"])).await;
    for counted in [alone, run.python(program).await] {
        assert!(counted.trim().parse::<i64>().unwrap() > MIB, "{counted}");
    }
}
