//! Decides which of a Run's egress events get a record of their own, so that it cannot fill the disk with them.
//!
//! The first so many do. After those, the first of each kind does, and the rest are counted.

use std::collections::HashMap;

const EACH_RECORDED: usize = 1000;
/// Beyond these, a denial is counted with no destination.
const MAX_DENIED_KINDS: usize = 1000;
/// Beyond these, a Run reaches nothing new, because nothing may pass unrecorded.
pub const MAX_ALLOWED_KINDS: usize = 25_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Event {
    pub action: &'static str,
    pub target: String,
    /// The name of the secret that it uses, or why it was denied.
    pub about: String,
}

#[derive(Default)]
pub struct Tally {
    recorded: usize,
    /// Each kind that has a record, with how many more there have been.
    allowed: HashMap<Event, u64>,
    denied: HashMap<Event, u64>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Record,
    Counted,
    Refuse,
}

impl Tally {
    /// After [`Verdict::Record`], call [`Tally::mark_recorded`] if that succeeds.
    pub fn allow(&mut self, event: &Event) -> Verdict {
        let is_full = self.allowed.len() >= MAX_ALLOWED_KINDS;
        match self.allowed.get_mut(event) {
            Some(count) if self.recorded >= EACH_RECORDED => {
                *count += 1;
                Verdict::Counted
            }
            None if is_full => Verdict::Refuse,
            _ => Verdict::Record,
        }
    }

    pub fn mark_recorded(&mut self, event: Event) {
        self.recorded += 1;
        self.allowed.entry(event).or_default();
    }

    /// Returns whether it is to be recorded.
    pub fn deny(&mut self, event: &Event) -> bool {
        let is_known = self.denied.contains_key(event);
        if !is_known && self.denied.len() >= MAX_DENIED_KINDS {
            *self.denied.entry(Event { target: String::new(), ..event.clone() }).or_default() += 1;
            return false;
        }
        let is_recorded = !is_known || self.recorded < EACH_RECORDED;
        self.recorded += usize::from(is_recorded);
        *self.denied.entry(event.clone()).or_default() += u64::from(!is_recorded);
        is_recorded
    }

    /// Takes what has been counted since this was last called, each with whether it was allowed.
    pub fn take_counts(&mut self) -> Vec<(bool, Event, u64)> {
        let allowed = self.allowed.iter_mut().map(|kind| (true, kind));
        let counted = allowed
            .chain(self.denied.iter_mut().map(|kind| (false, kind)))
            .filter(|(_, (_, count))| **count > 0);
        counted
            .map(|(is_allowed, (event, count))| (is_allowed, event.clone(), std::mem::take(count)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(number: usize) -> Event {
        Event { target: number.to_string(), ..Event::default() }
    }

    #[test]
    fn every_denial_is_recorded_or_counted_and_few_are_recorded() {
        let mut tally = Tally::default();
        let recorded = (0..50_000).filter(|number| tally.deny(&event(number / 3))).count();
        let counts = tally.take_counts();
        assert!(recorded <= EACH_RECORDED + MAX_DENIED_KINDS && counts.len() <= MAX_DENIED_KINDS + 1);
        assert_eq!(recorded as u64 + counts.iter().map(|(_, _, count)| count).sum::<u64>(), 50_000);
    }

    #[test]
    fn every_destination_that_is_reached_has_a_record() {
        let mut tally = Tally::default();
        for number in 0..MAX_ALLOWED_KINDS {
            assert_eq!(tally.allow(&event(number)), Verdict::Record);
            tally.mark_recorded(event(number));
        }
        assert_eq!(
            [0, MAX_ALLOWED_KINDS].map(|number| tally.allow(&event(number))),
            [Verdict::Counted, Verdict::Refuse]
        );
    }
}
