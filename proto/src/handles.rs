//! Passes the descriptors that follow a plan. They travel with one byte.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

/// The kernel's limit for one message.
const MAX_HANDLES: usize = 253;
const SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_HANDLES));

pub fn send(to: &UnixStream, handles: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(handles));
    rustix::net::sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Returns the first `N`, and the rest.
pub fn receive<const N: usize>(from: &UnixStream) -> io::Result<([OwnedFd; N], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let too_few = || io::Error::other("too few descriptors came");
    let Some(RecvAncillaryMessage::ScmRights(mut all)) = control.drain().next() else {
        return Err(too_few());
    };
    let first = all.by_ref().take(N).collect::<Vec<_>>().try_into().map_err(|_| too_few())?;
    Ok((first, all.collect()))
}
