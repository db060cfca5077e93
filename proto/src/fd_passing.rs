//! Passes file descriptors over a Unix socket with `SCM_RIGHTS`.
//!
//! The daemon sends a sandbox's descriptors this way after its `JailPlan` or `VmmSupervisorPlan`. They are
//! attached to one dummy byte, because a stream socket cannot carry descriptors without data.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

/// The kernel's limit on the number of descriptors in one message.
const MAX_FDS: usize = 253;
const CONTROL_BUFFER_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// Sends all of `fds` in one message.
pub fn send(to: &UnixStream, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    rustix::net::sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives the descriptors from one [`send`]. Returns the first `N` as an array and the rest as a vector.
pub fn receive<const N: usize>(from: &UnixStream) -> io::Result<([OwnedFd; N], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let too_few = || io::Error::other("received too few descriptors");
    let Some(RecvAncillaryMessage::ScmRights(mut all)) = control.drain().next() else {
        return Err(too_few());
    };
    let first = all.by_ref().take(N).collect::<Vec<_>>().try_into().map_err(|_| too_few())?;
    Ok((first, all.collect()))
}
