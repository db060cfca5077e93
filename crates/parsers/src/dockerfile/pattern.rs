//! The patterns of `${name#pattern}`, `${name%pattern}` and `${name/pattern/text}`. As in Docker, only `*`
//! and `?` are wildcards, and a backslash makes the next character literal.

use super::budget::Budget;

/// What comparing one token counts for in the budget. It takes longer than copying a byte.
const COMPARISON_COST: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Literal(char),
    AnyChar,
    AnyText,
}

pub struct Pattern<'a> {
    tokens: Vec<Token>,
    budget: &'a Budget,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &str, budget: &'a Budget) -> Self {
        let mut chars = text.chars();
        let next_token = || {
            Some(match chars.next()? {
                '*' => Token::AnyText,
                '?' => Token::AnyChar,
                '\\' => Token::Literal(chars.next().unwrap_or('\\')),
                c => Token::Literal(c),
            })
        };
        Self { tokens: std::iter::from_fn(next_token).collect(), budget }
    }

    pub fn strip_prefix(self, value: &str, longest: bool) -> Result<String, String> {
        Ok(value[self.match_start(value.chars(), longest)?.unwrap_or(0)..].into())
    }

    pub fn strip_suffix(mut self, value: &str, longest: bool) -> Result<String, String> {
        self.tokens.reverse();
        Ok(value[..value.len() - self.match_start(value.chars().rev(), longest)?.unwrap_or(0)].into())
    }

    /// Replaces the first match, or all of them.
    pub fn replace(self, mut value: &str, replacement: &str, all: bool) -> Result<String, String> {
        let mut result = String::new();
        while let Some(first) = value.chars().next() {
            if let Some(length @ 1..) = self.match_start(value.chars(), true)? {
                self.budget.spend(replacement.len())?;
                result.push_str(replacement);
                value = &value[length..];
                if !all {
                    break;
                }
            } else {
                result.push(first);
                value = &value[first.len_utf8()..];
            }
        }
        Ok(result + value)
    }

    /// Returns the length in bytes of the shortest or longest start of `text` that matches. It follows all
    /// the ways to match at once, so it never backtracks.
    fn match_start(
        &self,
        mut text: impl Iterator<Item = char>,
        longest: bool,
    ) -> Result<Option<usize>, String> {
        let count = self.tokens.len();
        // `reached[n]` says whether the first n tokens can match the text that has been read.
        let mut reached = vec![false; count + 1];
        reached[0] = true;
        let (mut length, mut found) = (0, None);
        while reached.contains(&true) {
            self.budget.spend(COMPARISON_COST * reached.len())?;
            for (index, token) in self.tokens.iter().enumerate() {
                reached[index + 1] |= reached[index] && *token == Token::AnyText;
            }
            if reached[count] {
                found = Some(length);
            }
            let Some(c) = text.next().filter(|_| longest || found.is_none()) else { break };
            length += c.len_utf8();
            for (index, token) in self.tokens.iter().enumerate().rev() {
                reached[index + 1] = match token {
                    Token::AnyText => reached[index + 1],
                    Token::AnyChar => reached[index],
                    Token::Literal(own) => reached[index] && *own == c,
                };
            }
            reached[0] = false;
        }
        Ok(found)
    }
}
