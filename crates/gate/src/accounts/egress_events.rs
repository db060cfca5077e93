//! Decides which of a Run's egress events get their own audit record, so that a Run cannot fill the disk with
//! records. `run_account` consults it for each lookup, connection and use of a secret.
//!
//! The first [`ALWAYS_RECORDED`] events each get a record. After that, an event gets a record only if no
//! equal event has had one. The other events are only counted.

use std::collections::HashMap;

const ALWAYS_RECORDED: usize = 1000;
/// The most distinct denied events that are tracked. Further denials are counted without their destination.
const MAX_DISTINCT_DENIED: usize = 1000;
/// The most distinct allowed events. Further new events are refused, because every destination that a Run
/// reaches must appear in the audit log.
pub const MAX_DISTINCT_ALLOWED: usize = 25_000;

/// A DNS lookup, a connection or a use of a secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Event {
    pub action: &'static str,
    pub target: String,
    /// The name of the secret for an allowed event, or the reason for a denied event. It may be empty.
    pub detail: String,
}

/// The egress events of one Run.
#[derive(Default)]
pub struct EventCounter {
    /// How many events have had their own record.
    recorded: usize,
    /// Maps each distinct event to the number of times that it has occurred without a record.
    allowed: HashMap<Event, u64>,
    denied: HashMap<Event, u64>,
}

/// What to do with an event that the egress rules allow.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Write an audit record, and then let the event proceed.
    Record,
    /// Let the event proceed. It has been counted, and needs no record.
    Counted,
    /// Refuse the event, because the Run has had too many distinct events.
    Refuse,
}

impl EventCounter {
    /// Handles an allowed event. After [`Verdict::Record`], write the record and, if that succeeds, call
    /// [`EventCounter::mark_recorded`].
    pub fn allow(&mut self, event: &Event) -> Verdict {
        let is_full = self.allowed.len() >= MAX_DISTINCT_ALLOWED;
        match self.allowed.get_mut(event) {
            Some(count) if self.recorded >= ALWAYS_RECORDED => {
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

    /// Handles a denied event. Returns whether the event should get its own record.
    pub fn deny(&mut self, event: &Event) -> bool {
        let is_known = self.denied.contains_key(event);
        if !is_known && self.denied.len() >= MAX_DISTINCT_DENIED {
            *self.denied.entry(Event { target: String::new(), ..event.clone() }).or_default() += 1;
            return false;
        }
        let is_recorded = !is_known || self.recorded < ALWAYS_RECORDED;
        self.recorded += usize::from(is_recorded);
        *self.denied.entry(event.clone()).or_default() += u64::from(!is_recorded);
        is_recorded
    }

    /// Returns and resets the counts of the events that had no record, as `(is_allowed, event, count)`.
    pub fn take_counts(&mut self) -> Vec<(bool, Event, u64)> {
        let allowed = self.allowed.iter_mut().map(|entry| (true, entry));
        let counted = allowed
            .chain(self.denied.iter_mut().map(|entry| (false, entry)))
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
        let mut event_counter = EventCounter::default();
        let recorded = (0..50_000).filter(|number| event_counter.deny(&event(number / 3))).count();
        let counts = event_counter.take_counts();
        assert!(recorded <= ALWAYS_RECORDED + MAX_DISTINCT_DENIED && counts.len() <= MAX_DISTINCT_DENIED + 1);
        assert_eq!(recorded as u64 + counts.iter().map(|(_, _, count)| count).sum::<u64>(), 50_000);
    }

    #[test]
    fn every_destination_that_is_reached_has_a_record() {
        let mut event_counter = EventCounter::default();
        for number in 0..MAX_DISTINCT_ALLOWED {
            assert_eq!(event_counter.allow(&event(number)), Verdict::Record);
            event_counter.mark_recorded(event(number));
        }
        assert_eq!(
            [0, MAX_DISTINCT_ALLOWED].map(|number| event_counter.allow(&event(number))),
            [Verdict::Counted, Verdict::Refuse]
        );
    }
}
