//! A position in a server's output. A relayed client gets one with each message, and gives the last one back
//! when it resumes its session, so that it neither misses nor repeats a message.

use bytes::{Buf, BufMut, Bytes};

#[derive(Clone, Copy, Default)]
pub struct Position {
    /// The instance whose output this is.
    pub generation: u64,
    pub stdout: u64,
    pub stderr: u64,
}

impl Position {
    /// Returns the position before all output of an instance.
    pub fn start_of(generation: u64) -> Self {
        Self { generation, ..Self::default() }
    }

    pub fn encode(self) -> Bytes {
        let mut bytes = Vec::new();
        [self.generation, self.stdout, self.stderr].into_iter().for_each(|number| bytes.put_u64(number));
        bytes.into()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut next = || bytes.try_get_u64().ok();
        Some(Self { generation: next()?, stdout: next()?, stderr: next()? })
    }
}
