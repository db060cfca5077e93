//! A bounded copy of a call's stdout or stderr. When a stream is too long, its head and its tail are kept and
//! its middle is dropped.

use bytes::Bytes;

/// One output stream of a call, either complete or with its middle missing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Excerpt {
    /// The head, followed directly by the tail.
    pub data: Bytes,
    /// The length of the whole stream, including any missing bytes.
    pub total: u64,
    /// The position in `data` at which bytes are missing, which is the length of the head. Absent if the
    /// stream is complete.
    pub cut_at: Option<usize>,
}

impl Excerpt {
    /// Shortens the excerpt to at most `limit` bytes. The result has the same head and tail as an agent would
    /// return for that limit, as far as this excerpt contains them.
    pub fn truncated_to(&self, limit: u64) -> Self {
        let (length, limit) = (self.data.len(), limit as usize);
        if length <= limit {
            return self.clone();
        }
        let head = (limit / 2).min(self.cut_at.unwrap_or(length));
        let tail = (length - limit.div_ceil(2)).max(self.cut_at.unwrap_or(0));
        Self {
            data: [&self.data[..head], &self.data[tail..]].concat().into(),
            total: self.total,
            cut_at: Some(head),
        }
    }

    /// Returns the head and the tail, each with its offset in the stream.
    pub fn parts(&self) -> [(u64, Bytes); 2] {
        let mut head = self.data.clone();
        let tail = head.split_off(self.cut_at.unwrap_or(head.len()).min(head.len()));
        [(0, head), (self.total.saturating_sub(tail.len() as u64), tail)]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn however_often_it_is_cut_each_part_is_what_the_stream_had_there(total in 0..40u8, limits: [u8; 2]) {
            let stream = Bytes::from_iter(0..total);
            let whole = Excerpt { data: stream.clone(), total: total.into(), cut_at: None };
            let limits = limits.map(|limit| u64::from(limit % 50));
            let excerpt = whole.truncated_to(limits[0]).truncated_to(limits[1]);
            prop_assert_eq!(&excerpt, &whole.truncated_to(limits[0].min(limits[1])));
            for (offset, part) in excerpt.parts() {
                prop_assert!(stream[offset as usize..].starts_with(&part));
            }
        }
    }
}
