//! The generated code for sandboxd's gRPC API ([`v1`]) and for the private protocol between the daemon and a
//! Run's agent ([`agent`]).
//!
//! The crate also holds what the daemon and the agent must agree on: message framing ([`frame`]), passing
//! file descriptors ([`fd_passing`]), the layout of a Run's disk ([`ext4`]), looking up a user
//! ([`passwd`]), a Run's uids and gids ([`ids`]), the record of the agent's own changes ([`marks`]), the
//! limits of processes ([`ulimits`]), and the constants below.

pub mod ext4;
pub mod fd_passing;
pub mod frame;
pub mod ids;
pub mod marks;
pub mod passwd;
pub mod ulimits;

// The modules are nested like the proto packages, because generated code refers to other packages by relative
// path.
#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/sandboxd.v1.rs"));
    }
    pub mod agent {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/sandboxd.agent.v1.rs"));
        }
    }
}

pub use generated::agent::v1 as agent;
pub use generated::v1;

/// The public API as an encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.binpb"));

/// The `domain` of the `google.rpc.ErrorInfo` in every error.
pub const ERROR_DOMAIN: &str = "sandboxd";

/// The request header in which a client names the step of its task that a request belongs to. The value is
/// recorded in the audit log.
pub const STEP_HEADER: &str = "sandboxd-step";

/// The user that calls run as when no other user is specified. It is added to an image that lacks it.
pub const DEFAULT_USER: &str = "sandbox";

/// The users that are added to an image which lacks them, if one of them is a Run's default user. Programs that
/// were written for E2B expect the second.
pub const ADDED_USERS: [&str; 2] = [DEFAULT_USER, "user"];

/// The default `PATH` of a call.
pub const BASE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The path, in a Run that has secrets, of the credential broker's CA certificate. That CA signs the
/// certificates for the hosts to which the secrets are bound.
pub const BROKER_CERTIFICATE: &str = "/etc/sandboxd/broker-ca.pem";
/// The path, in a Run that has secrets, of a bundle that holds the image's trusted certificates followed by
/// the broker's.
pub const TRUSTED_CERTIFICATES: &str = "/etc/sandboxd/ca-bundle.pem";

/// The common name in the broker's CA certificate, by which a commit recognizes that certificate.
pub const BROKER_SUBJECT: &str = "sandboxd credential broker";
/// What `openssl x509 -subject_hash` prints for that certificate.
pub const BROKER_SUBJECT_HASH: &str = "f99750dd";

/// How many ended calls an agent remembers. If an agent does not know a call, and fewer calls than this have
/// ended since the call was sent, then the call never started.
pub const REMEMBERED_CALLS: usize = 1000;

/// How long a workload may take to freeze for a pause or a snapshot.
pub const FREEZE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

/// The version of the set of protections ("guards") that a new sandbox gets. A sandbox reports it once it is
/// built.
///
/// Increase it whenever you add a protection that existing sandboxes cannot get. The Runs that an upgraded
/// daemon adopts then report that they lack it.
pub const GUARDS_VERSION: u32 = 1;

/// The oldest Landlock ABI that a jail can use. Earlier versions forbid every rename into another folder.
pub const MIN_LANDLOCK_ABI: i32 = 2;

/// The name of a file in a jail's folder on the host. When the agent ends its Run for filling the filesystem
/// behind a mount, it sets this file's length to the mount's index plus one.
pub const FULL_MOUNT_FILE: &str = "full-mount";

/// The default ratio of bytes to inodes in ext4. It is used to derive a mount's reserve of inodes from its
/// reserve of bytes.
pub const BYTES_PER_INODE: u64 = 16 << 10;

/// Returns the minimum reserve, in bytes or inodes, on the filesystem behind a writable mount. `total` is the
/// filesystem's capacity in the same unit.
///
/// The minimum applies however little is free. The daemon refuses the mount if less than the minimum is free.
pub fn mount_reserve_floor(configured: u64, total: u64) -> u64 {
    configured.min(total / 20)
}

/// Returns the limit on socket buffers under a memory cap, for cgroup v1, which counts them separately.
pub const fn v1_socket_buffer_bytes(memory_cap: u64) -> u64 {
    memory_cap / 4
}

/// The versions of the agent's private protocol.
///
/// An agent states its version once, when its sandbox is ready, and the daemon stores that with the Run. A live Run
/// and a microVM snapshot keep the agent that they had, so the protocol may only grow: give each addition the next
/// version here, and send it only to an agent that has at least that version. The agent of release 0.1.0 states no
/// version, which counts as 0.
pub mod protocol_version {
    /// A microVM's init can list the free space of its disk.
    pub const LIST_FREE_SPACE: u32 = 1;
    /// The agent reports `Ended.causes`. The calls of an older agent get no hints about caps, scripts or
    /// ports. The daemon never compares a version with this one, because it only receives the field.
    pub const CALL_CAUSES: u32 = 2;
    /// The agent gives programs what Docker's defaults give them, such as setuid programs and `splice`.
    pub const DOCKER_PARITY: u32 = 3;
    /// All of the Run's own files are on one overlay, the agent [marks](crate::marks) its changes to them, and
    /// a microVM's init can pack them.
    pub const LAYERS: u32 = 4;
    /// A microVM can join private networks. The agent reports a call's pid and its short output, sets ulimits,
    /// renames files and watches folders.
    pub const NETWORKS_AND_WATCHES: u32 = 5;

    /// The version of the agent in this build.
    pub const CURRENT: u32 = NETWORKS_AND_WATCHES;
}
