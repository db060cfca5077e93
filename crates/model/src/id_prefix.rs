//! The rule for abbreviating an id of the form `NODE-RANDOM`. The gate uses it to find a Run, both in the
//! store and in the audit log.

use super::ID_ALPHABET;

/// How many characters of an id's random part make a match by chance unlikely.
pub const MIN_RANDOM_CHARS: usize = 4;

/// The start of an id that reaches into its random part, or the start of the random part alone.
#[derive(Clone, Copy)]
pub struct IdPrefix<'a> {
    text: &'a str,
    node: Option<&'a str>,
    random: &'a str,
}

impl<'a> IdPrefix<'a> {
    /// Returns `None` if `text` cannot be a prefix on the node `own_node`.
    ///
    /// The node's name, or a start of it, is never a prefix. Neither is a short word such as `db`, which
    /// could be the name of a Run that is gone.
    pub fn parse(text: &'a str, own_node: &str) -> Option<Self> {
        let (node, random) = text.rsplit_once('-').map_or((None, text), |(node, rest)| (Some(node), rest));
        let min_chars = if node.is_some() { 1 } else { MIN_RANDOM_CHARS };
        let is_valid = random.len() >= min_chars
            && random.bytes().all(|byte| ID_ALPHABET.contains(&byte))
            && !own_node.starts_with(text);
        is_valid.then_some(Self { text, node, random })
    }

    pub fn as_str(&self) -> &'a str {
        self.text
    }

    pub fn has_node(&self) -> bool {
        self.node.is_some()
    }

    /// Whether the prefix could easily match by chance. Such a prefix applies only to the caller's own Runs.
    pub fn is_short(&self) -> bool {
        self.random.len() < MIN_RANDOM_CHARS
    }

    pub fn matches(&self, id: &str) -> bool {
        let (node, random) = id.rsplit_once('-').unwrap_or(("", id));
        self.node.is_none_or(|wanted| wanted == node) && random.starts_with(self.random)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_must_reach_the_random_part_even_if_the_node_has_a_hyphen() {
        let id = "test-a-test456789abcdef";
        let matches = |text| IdPrefix::parse(text, "test-a").is_some_and(|prefix| prefix.matches(id));
        for text in ["test-a-t", "test-a-test4", "test4"] {
            assert!(matches(text), "{text}");
        }
        for text in ["", "t", "test", "test-", "test-a", "test-a-", "test-t", "a-test4"] {
            assert!(!matches(text), "{text}");
        }
    }
}
