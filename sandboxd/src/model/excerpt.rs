use bytes::Bytes;

/// One stream of a call, whole or with its middle missing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Excerpt {
    pub data: Bytes,
    pub total: u64,
    /// The length of the head, if anything is missing.
    pub cut: Option<usize>,
}

impl Excerpt {
    /// The same head and tail as an agent would give for that limit, as far as they are here.
    pub fn within(&self, limit: u64) -> Self {
        let (length, limit) = (self.data.len(), limit as usize);
        if length <= limit {
            return self.clone();
        }
        let head = (limit / 2).min(self.cut.unwrap_or(length));
        let tail = (length - limit.div_ceil(2)).max(self.cut.unwrap_or(0));
        Self {
            data: [&self.data[..head], &self.data[tail..]].concat().into(),
            total: self.total,
            cut: Some(head),
        }
    }

    /// The head and the tail, each with its offset in the stream.
    pub fn parts(&self) -> [(u64, Bytes); 2] {
        let mut head = self.data.clone();
        let tail = head.split_off(self.cut.unwrap_or(head.len()).min(head.len()));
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
            let whole = Excerpt { data: stream.clone(), total: total.into(), cut: None };
            let limits = limits.map(|limit| u64::from(limit % 50));
            let excerpt = whole.within(limits[0]).within(limits[1]);
            prop_assert_eq!(&excerpt, &whole.within(limits[0].min(limits[1])));
            for (offset, part) in excerpt.parts() {
                prop_assert!(stream[offset as usize..].starts_with(&part));
            }
        }
    }
}
