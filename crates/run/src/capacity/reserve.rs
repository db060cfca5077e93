//! Computes how much of the host's capacity one ordinary (non-admin) caller must leave free, so that other
//! callers and admins can still create a Run. The same rules apply separately to the number of Runs, to
//! memory and to disk.

/// On a large host, each of the two reserves is the capacity divided by this.
const FRACTION: u64 = 16;
/// A host that fits fewer default Runs than this has only one reserve, which admins share with other callers.
const RUNS_FOR_TWO_RESERVES: u64 = 6;

/// The reserves of one resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reserve {
    for_others: u64,
    for_admins: u64,
    /// A caller that holds no more than this amount may use the `for_others` reserve.
    small_share: u64,
}

impl Reserve {
    /// `default_run` is how much of the capacity a Run of the default profile takes.
    pub fn new(capacity: u64, default_run: u64) -> Self {
        let size = (capacity / FRACTION).max(default_run);
        let (for_others, for_admins) = match capacity / default_run.max(1) {
            0 => (capacity / 8, 0),
            // The reserve must not take the space of the only Run that fits.
            1 => ((capacity / 8).min(capacity - default_run), 0),
            2..RUNS_FOR_TWO_RESERVES => (size, 0),
            _ => (size, size),
        };
        Self { for_others, for_admins, small_share: (for_others / 2).max(default_run.min(for_others)) }
    }

    /// Returns how much must stay free if an ordinary caller would hold `held` while admins hold
    /// `held_by_admins`.
    pub fn required_free(self, held: u64, held_by_admins: u64) -> u64 {
        if held <= self.small_share {
            self.for_admins.saturating_sub(held_by_admins)
        } else {
            self.for_others + self.for_admins
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns the most that a caller can hold if it is the only caller on the host.
    fn max_held(capacity: u64, default_run: u64) -> u64 {
        let reserve = Reserve::new(capacity, default_run);
        (0..=capacity).rev().find(|held| held + reserve.required_free(*held, 0) <= capacity).unwrap()
    }

    #[test]
    fn one_caller_gets_the_documented_number_of_runs() {
        assert_eq!([1, 2, 5, 6, 8, 16, 1024].map(|runs| max_held(runs, 1)), [1, 1, 4, 4, 6, 14, 896]);
    }

    proptest! {
        #[test]
        fn whatever_one_caller_holds_another_can_have_a_default_run(default_run in 1..50u64, extra in 0..2000u64) {
            let capacity = 2 * default_run + extra;
            let (taken, reserve) = (max_held(capacity, default_run), Reserve::new(capacity, default_run));
            prop_assert!(taken + default_run + reserve.required_free(default_run, 0) <= capacity);
            prop_assert!(taken * 2 >= capacity);
        }
    }
}
