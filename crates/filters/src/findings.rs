//! The matches of one scan, and their redaction.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use sandboxd_model::Filter;

/// A scan stops after this many matches, which bounds its memory and the growth of a redacted message.
pub const MAX_MATCHES: usize = 100_000;

/// How many times each filter has matched.
pub type Counts = BTreeMap<Filter, usize>;

/// The matches in one text. They hold positions, so they are valid only together with that text.
#[derive(Default)]
pub struct Findings {
    pub(crate) matches: Vec<Match>,
}

pub(crate) struct Match {
    pub filter: Filter,
    pub range: Range<usize>,
    /// What replaces the range, if the plain placeholder would break the JSON around it.
    pub replacement: Option<String>,
}

impl Findings {
    pub fn is_empty(&self) -> bool {
        self.matches.is_empty()
    }

    /// Whether the scan stopped at [`MAX_MATCHES`]. The text must then be withheld as a whole.
    pub fn is_incomplete(&self) -> bool {
        self.matches.len() >= MAX_MATCHES
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::new();
        self.matches.iter().for_each(|found| *counts.entry(found.filter).or_default() += 1);
        counts
    }

    /// Returns `text` with a placeholder for each match of the filters that `is_selected` accepts. Matches
    /// that overlap share one placeholder. All other bytes stay as they are.
    pub fn redact(&self, text: &str, is_selected: impl Fn(Filter) -> bool) -> String {
        let (mut redacted, mut copied) = (String::with_capacity(text.len()), 0);
        for found in self.matches.iter().filter(|found| is_selected(found.filter)) {
            if found.range.start >= copied {
                redacted.push_str(&text[copied..found.range.start]);
                match &found.replacement {
                    Some(replacement) => redacted.push_str(replacement),
                    None => redacted.push_str(&placeholder(found.filter)),
                }
            }
            copied = copied.max(found.range.end);
        }
        redacted + &text[copied..]
    }

    pub(crate) fn add(&mut self, filter: Filter, range: Range<usize>) {
        if !self.is_incomplete() {
            self.matches.push(Match { filter, range, replacement: None });
        }
    }

    /// Sorts the matches by position, and joins those of one filter that overlap, so that each counts once.
    pub(crate) fn normalize(&mut self) {
        if self.is_incomplete() {
            return self.matches.sort_by_key(|found| found.range.start);
        }
        self.matches.sort_by_key(|found| (found.filter, found.range.start));
        self.matches.dedup_by(|next, kept| {
            let overlaps = next.filter == kept.filter && next.range.start < kept.range.end;
            if overlaps {
                kept.range.end = kept.range.end.max(next.range.end);
            }
            overlaps
        });
        self.matches.sort_by_key(|found| (found.range.start, Reverse(found.range.end)));
    }
}

/// Returns the text that stands in for a match. It needs no escapes in JSON, and no detector matches it.
pub fn placeholder(filter: Filter) -> String {
    format!("[REDACTED {}]", names(filter)[0])
}

/// Describes matches for a person or a model, as in "1 credential and 2 email addresses".
pub fn describe(counts: &Counts) -> String {
    let phrase = |(filter, count): (&Filter, &usize)| match filter {
        Filter::Oversize => names(*filter)[0].into(),
        _ => format!("{count} {}", names(*filter)[usize::from(*count != 1)]),
    };
    let mut phrases: Vec<String> = counts.iter().map(phrase).collect();
    let last = phrases.pop().unwrap_or_default();
    if phrases.is_empty() { last } else { format!("{} and {last}", phrases.join(", ")) }
}

/// Returns the singular and the plural for what a filter matches.
fn names(filter: Filter) -> [&'static str; 2] {
    match filter {
        Filter::Credentials => ["credential", "credentials"],
        Filter::EmailAddresses => ["email address", "email addresses"],
        Filter::PhoneNumbers => ["phone number", "phone numbers"],
        Filter::CardNumbers => ["card number", "card numbers"],
        Filter::AccountNumbers => ["account number", "account numbers"],
        Filter::HiddenUnicode => ["run of hidden characters", "runs of hidden characters"],
        Filter::Injection => ["injection pattern", "injection patterns"],
        Filter::ShellMetacharacters => {
            ["value with shell metacharacters", "values with shell metacharacters"]
        }
        Filter::Oversize => ["more data than max_size allows"; 2],
    }
}
