//! Passes file descriptors over a Unix socket with `SCM_RIGHTS`.
//!
//! The daemon sends a sandbox's descriptors this way after its `LaunchPlan`, and a launcher's to the fork server.
//! A stream socket cannot carry descriptors without data, so each batch of them is attached to one byte. That
//! byte is 1 if another batch follows, and otherwise 0.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// The kernel's limit on the number of descriptors in one message.
const MAX_FDS: usize = 253;
const CONTROL_BUFFER_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// Sends `fds`, which must not be empty.
pub fn send(to: &UnixStream, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut batches = fds.chunks(MAX_FDS).peekable();
    while let Some(batch) = batches.next() {
        let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(batch));
        let has_more = [batches.peek().is_some().into()];
        rustix::net::sendmsg(to, &[IoSlice::new(&has_more)], &mut control, SendFlags::NOSIGNAL)?;
    }
    Ok(())
}

/// Receives the descriptors from one [`send`]. Returns the first `N` as an array and the rest as a vector.
pub fn receive<const N: usize>(from: &UnixStream) -> io::Result<([OwnedFd; N], Vec<OwnedFd>)> {
    let too_few = || io::Error::other("received too few descriptors");
    let (mut all, mut has_more) = (Vec::new(), [1]);
    while has_more != [0] {
        let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(&mut has_more)];
        let flags = rustix::net::recvmsg(from, data, &mut control, RecvFlags::CMSG_CLOEXEC)?.flags;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(batch)) if !flags.contains(ReturnFlags::CTRUNC) => {
                all.extend(batch);
            }
            _ => return Err(too_few()),
        }
    }
    let rest = all.split_off(N.min(all.len()));
    Ok((all.try_into().map_err(|_| too_few())?, rest))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn more_descriptors_than_fit_in_one_message_arrive_in_order() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let inode = |fd: BorrowedFd| {
            let file = std::fs::File::from(fd.try_clone_to_owned().unwrap());
            std::os::unix::fs::MetadataExt::ino(&file.metadata().unwrap())
        };
        for count in [MAX_FDS, MAX_FDS + 1] {
            let mut sent = vec![sender.as_fd(); count - 1];
            sent.push(receiver.as_fd());
            send(&sender, &sent).unwrap();
            let ([first], rest) = receive(&receiver).unwrap();
            assert!([first].iter().chain(&rest).map(|fd| inode(fd.as_fd())).eq(sent.into_iter().map(inode)));
        }
    }
}
