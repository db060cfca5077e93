//! Parses a `.dockerignore` file, and decides which paths of a build context it leaves out.
//!
//! The last pattern that matches a path or one of its folders decides. All patterns are compiled into one
//! nondeterministic automaton, whose state also tells whether anything beneath a folder can still be kept.
//! The SDK's `_dockerignore.py` does the same, and `sdk/python/tests/test_dockerignore.py` tests both.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::Chars;

const WILDCARDS: [char; 5] = ['*', '?', '[', ']', '\\'];

/// The compiled patterns of one file. The default ignores nothing.
#[derive(Default)]
pub struct IgnoreRules {
    /// The tokens of all patterns, in order, each with whether its pattern is an exception.
    tokens: Vec<(Token, bool)>,
    start: State,
}

/// The sorted positions in `tokens` that the text so far can lead to.
#[derive(Clone, Default)]
pub struct State(Vec<usize>);

enum Token {
    Slash,
    /// One character of a name that is in one of the ranges, or in none of them if the flag is set.
    One(Vec<RangeInclusive<char>>, bool),
    /// Any number of characters other than a slash.
    Name,
    /// Any number of characters.
    Anything,
    /// The next two tokens may be skipped together.
    Optional,
    End,
}

impl IgnoreRules {
    /// Parses a file. The error is the number of a line, and what is wrong with that line.
    pub fn parse(content: &[u8]) -> Result<Self, (usize, &'static str)> {
        let text = String::from_utf8_lossy(content).replace("\r\n", "\n");
        let mut rules = Self::default();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n', '\r'])) {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            } else if line.contains(['\0', char::REPLACEMENT_CHARACTER]) {
                return Err((number, "it is not UTF-8; save the file as UTF-8"));
            }
            let (pattern, is_exception) = match line.trim().strip_prefix('!') {
                Some("") => return Err((number, "`!` needs a pattern after it")),
                Some(pattern) => (pattern.trim(), true),
                None => (line.trim(), false),
            };
            rules.add(pattern, is_exception).map_err(|problem| (number, problem))?;
        }
        Ok(rules)
    }

    /// Adds a pattern, which takes precedence over the earlier ones. The error says what is wrong with it.
    pub fn add(&mut self, pattern: &str, is_exception: bool) -> Result<(), &'static str> {
        let first = self.tokens.len();
        self.tokens.extend(compile(&normalize(pattern))?.into_iter().map(|token| (token, is_exception)));
        let State(positions) = self.with_skips(vec![first]);
        self.start.0.extend(positions);
        Ok(())
    }

    /// Returns the state of the empty path.
    pub fn start(&self) -> &State {
        &self.start
    }

    /// Returns the state of the path that is the path of `state` followed by `text`.
    pub fn advance(&self, state: &State, text: &str) -> State {
        text.chars().fold(state.clone(), |state, character| {
            let next = state.0.into_iter().filter_map(|position| match &self.tokens[position].0 {
                Token::Slash => (character == '/').then_some(position + 1),
                Token::One(ranges, is_negated) => {
                    let is_listed = ranges.iter().any(|range| range.contains(&character));
                    (character != '/' && is_listed != *is_negated).then_some(position + 1)
                }
                Token::Name => (character != '/').then_some(position),
                Token::Anything => Some(position),
                Token::Optional | Token::End => None,
            });
            self.with_skips(next.collect())
        })
    }

    pub fn ignores(&self, path: &State) -> bool {
        matches!(self.latest_first(path).find(|(token, _)| matches!(token, Token::End)), Some((_, false)))
    }

    /// Returns whether everything is ignored in a folder, given the state of its path with a trailing slash.
    pub fn ignores_all_in(&self, folder: &State) -> bool {
        let decides = |(token, is_exception): &&(Token, bool)| *is_exception || matches!(token, Token::End);
        matches!(self.latest_first(folder).find(decides), Some((_, false)))
    }

    fn latest_first(&self, state: &State) -> impl Iterator<Item = &(Token, bool)> {
        state.0.iter().rev().map(|position| &self.tokens[*position])
    }

    /// Adds the positions that can be reached without reading a character.
    fn with_skips(&self, mut pending: Vec<usize>) -> State {
        let mut reached = BTreeSet::new();
        while let Some(position) = pending.pop() {
            match self.tokens[position].0 {
                _ if !reached.insert(position) => {}
                Token::Name | Token::Anything => pending.push(position + 1),
                Token::Optional => pending.extend([position + 1, position + 3]),
                Token::Slash | Token::One(..) | Token::End => {}
            }
        }
        State(reached.into_iter().collect())
    }
}

/// Resolves `.` and `..`, and removes the slashes that are repeated or at either end.
fn normalize(pattern: &str) -> String {
    let mut names = Vec::new();
    for name in pattern.split('/').filter(|name| !["", "."].contains(name)) {
        if name == ".." && names.last().map_or(pattern.starts_with('/'), |last| *last != "..") {
            names.pop();
        } else {
            names.push(name);
        }
    }
    // The context itself cannot be ignored, and no path in it is named `.`.
    if names.is_empty() { ".".into() } else { names.join("/") }
}

fn compile(pattern: &str) -> Result<Vec<Token>, &'static str> {
    let literal = |character| match character {
        '/' => Token::Slash,
        _ => Token::One(vec![character..=character], false),
    };
    let (mut tokens, mut rest) = (Vec::new(), pattern.chars());
    while let Some(character) = rest.next() {
        match character {
            '*' if skip(&mut rest, '*') => {
                let has_slash = skip(&mut rest, '/');
                // Docker reads a leading `**` before plain text, as in `**.log`, as any prefix.
                let is_prefix = tokens.is_empty() && !has_slash && !rest.as_str().contains(WILDCARDS);
                if is_prefix || rest.as_str().is_empty() {
                    tokens.push(Token::Anything);
                } else {
                    tokens.extend([Token::Optional, Token::Anything, Token::Slash]);
                }
            }
            '*' => tokens.push(Token::Name),
            '?' => tokens.push(Token::One(Vec::new(), true)),
            '[' => tokens.push(compile_class(&mut rest).ok_or("a `[` starts no valid set of characters")?),
            '\\' => tokens.push(literal(rest.next().ok_or("it ends with a backslash")?)),
            _ => tokens.push(literal(character)),
        }
    }
    // A pattern that matches a folder also matches all that is beneath it.
    tokens.extend([Token::Optional, Token::Slash, Token::Anything, Token::End]);
    Ok(tokens)
}

/// Compiles a set such as `[^a-z]`, whose opening bracket has been read.
fn compile_class(rest: &mut Chars) -> Option<Token> {
    let member = |rest: &mut Chars| match rest.next()? {
        '\\' => rest.next(),
        ']' | '-' => None,
        character => Some(character),
    };
    let (is_negated, mut ranges) = (skip(rest, '^'), Vec::new());
    while ranges.is_empty() || !skip(rest, ']') {
        let first = member(rest)?;
        let last = if skip(rest, '-') { member(rest).filter(|last| *last >= first)? } else { first };
        ranges.push(first..=last);
    }
    Some(Token::One(ranges, is_negated))
}

/// Reads the next character if it is `expected`, and returns whether it was.
fn skip(rest: &mut Chars, expected: char) -> bool {
    rest.as_str().starts_with(expected) && rest.next().is_some()
}
