//! Safe wrappers for the system calls that no library wraps safely. All of the daemon's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Mutex;

use linux_raw_sys::loop_device::{self as linux, loop_config, loop_info64};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

nix::ioctl_none_bad!(loop_ctl_get_free, linux::LOOP_CTL_GET_FREE);
nix::ioctl_write_ptr_bad!(loop_configure, linux::LOOP_CONFIGURE, loop_config);
nix::ioctl_read_bad!(loop_get_status, linux::LOOP_GET_STATUS64, loop_info64);
nix::ioctl_write_ptr_bad!(ext4_shutdown, nix::request_code_read!(b'X', 125, size_of::<u32>()), u32);
nix::ioctl_readwrite_bad!(tun_set_interface, libc::TUNSETIFF, libc::ifreq);
nix::ioctl_write_int_bad!(tun_set_owner, libc::TUNSETOWNER);
nix::ioctl_write_int_bad!(tun_set_persistent, libc::TUNSETPERSIST);

const DIRECT_IO: u32 = linux::LO_FLAGS_DIRECT_IO as u32;

/// Returns the number of a loop device that is free at this moment. Another process may still take it first.
pub fn free_loop_number(control: &File) -> io::Result<i32> {
    // SAFETY: the request takes no argument, and `control` is open.
    Ok(unsafe { loop_ctl_get_free(control.as_raw_fd()) }?)
}

/// Attaches `file` to the loop `device` until the device's last user closes it. Returns whether the device
/// uses direct I/O, which bypasses the page cache. The device has the size of the file, up to `size_limit`.
pub fn configure_loop(device: &File, file: &File, block_size: u32, size_limit: u64) -> io::Result<bool> {
    // SAFETY: `loop_config` holds only integers and arrays of them, for which zero is valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = file.as_raw_fd() as u32;
    config.block_size = block_size;
    config.info.lo_sizelimit = size_limit;
    config.info.lo_flags = linux::LO_FLAGS_AUTOCLEAR as u32 | DIRECT_IO;
    // SAFETY: the request reads one `loop_config`, and the descriptor in it is borrowed for the call.
    unsafe { loop_configure(device.as_raw_fd(), &config) }?;
    // SAFETY: the request writes one `loop_info64`, and `config.info` is one.
    unsafe { loop_get_status(device.as_raw_fd(), &mut config.info) }?;
    Ok(config.info.lo_flags & DIRECT_IO != 0)
}

/// Makes the ext4 filesystem that `root` is on fail all writes, including the pending ones.
pub fn shut_down_ext4(root: &OwnedFd) -> io::Result<()> {
    const WITHOUT_FLUSHING: u32 = 2;
    // SAFETY: the request reads one `u32`, and the pointer is to one.
    unsafe { ext4_shutdown(root.as_raw_fd(), &WITHOUT_FLUSHING) }?;
    Ok(())
}

/// Lets the runtime wait until a descriptor is readable.
pub fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives, and the daemon never swaps the
    // one inside an `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Creates a tap device that lasts as long as its network namespace, and that `owner` may open without
/// capabilities.
pub fn make_tap(tun: &File, name: &str, owner: u32) -> io::Result<()> {
    // SAFETY: `ifreq` holds only integers, arrays and a raw pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as libc::c_char);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    // SAFETY: the request reads and writes one `ifreq`, and `request` is one.
    unsafe { tun_set_interface(tun.as_raw_fd(), &mut request) }?;
    // SAFETY: the argument is a plain number, and not negative: a Run's uids are below 2^31.
    unsafe { tun_set_owner(tun.as_raw_fd(), owner.cast_signed()) }?;
    // SAFETY: the argument is a plain number.
    unsafe { tun_set_persistent(tun.as_raw_fd(), 1) }?;
    Ok(())
}

/// Takes the socket that systemd has passed to this process, if there is one. Only the first call can get it.
pub fn take_activation_socket() -> io::Result<Option<OwnedFd>> {
    const FIRST_PASSED: i32 = 3;
    static LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOCK.lock();
    // SAFETY: `F_GETFD` only reads a flag, and fails for a descriptor that is not open.
    if unsafe { libc::fcntl(FIRST_PASSED, libc::F_GETFD) } != 0 {
        return Ok(None);
    }
    match Vec::from_iter(sd_notify::listen_fds()?)[..] {
        [] => Ok(None),
        // SAFETY: the descriptor is open and had no close-on-exec flag, which this process sets on everything
        // that it opens. So the descriptor was inherited and has no owner. `listen_fds` has just set the
        // flag, so a later call cannot take the descriptor again.
        [FIRST_PASSED] => Ok(Some(unsafe { OwnedFd::from_raw_fd(FIRST_PASSED) })),
        _ => Err(io::Error::other("systemd has passed several sockets; give the unit one ListenStream")),
    }
}

/// Whether two threads share one descriptor table. Returns false if the kernel cannot tell.
pub fn share_descriptors(thread: i32, other: i32) -> bool {
    const KCMP_FILES: libc::c_int = 2;
    // SAFETY: the arguments are plain numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, thread, other, KCMP_FILES, 0usize, 0usize) == 0 }
}

/// Returns the newest Landlock ABI version that the kernel supports.
pub fn landlock_abi() -> io::Result<libc::c_long> {
    const ASK_FOR_VERSION: libc::c_uint = 1;
    // SAFETY: the arguments are plain numbers. With this flag, the kernel reads no memory and opens nothing.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION) };
    if abi < 0 { Err(io::Error::last_os_error()) } else { Ok(abi) }
}
