//! Removes the quotes and escapes from a word of a Dockerfile, and substitutes its variables.

use std::iter::Peekable;
use std::str::Chars;

use super::budget::Budget;
use super::pattern::Pattern;
use sandboxd_model::clip;

const MAX_DEPTH: usize = 32;

type Input<'a> = Peekable<Chars<'a>>;

#[derive(Clone, Copy)]
pub struct Expander<'a> {
    escape: char,
    lookup: &'a dyn Fn(&str) -> Option<String>,
    budget: &'a Budget,
    /// Quotes are ordinary characters in a here-document.
    has_quotes: bool,
    /// Escapes are kept in a pattern, where they make a wildcard literal.
    keeps_escapes: bool,
    /// The number of `${` that are open.
    depth: usize,
}

impl<'a> Expander<'a> {
    /// `lookup` returns the value of a variable, or `None` if it is not set.
    pub fn new(escape: char, lookup: &'a dyn Fn(&str) -> Option<String>, budget: &'a Budget) -> Self {
        Self { escape, lookup, budget, has_quotes: true, keeps_escapes: false, depth: 0 }
    }

    pub fn word(self, text: &str) -> Result<String, String> {
        self.until(&mut text.chars().peekable(), None)
    }

    pub fn here_document(self, text: &str) -> Result<String, String> {
        Self { escape: '\\', has_quotes: false, ..self }.word(text)
    }

    /// Expands the input up to and including the character `end`, or else all of it.
    fn until(self, input: &mut Input, end: Option<char>) -> Result<String, String> {
        let mut result = String::new();
        loop {
            match input.next() {
                next if next == end => break,
                None => return Err(missing(end.unwrap_or_default())),
                Some('$') => result += &self.variable(input)?,
                Some(quote @ ('"' | '\'')) if self.has_quotes => result += &self.quoted(input, quote)?,
                Some(c) if c == self.escape => {
                    result.extend(self.keeps_escapes.then_some('\\').into_iter().chain(input.next()));
                }
                Some(c) => result.push(c),
            }
        }
        self.budget.spend(result.len()).map(|()| result)
    }

    fn quoted(self, input: &mut Input, quote: char) -> Result<String, String> {
        let mut result = String::new();
        loop {
            match input.next().ok_or_else(|| missing(quote))? {
                c if c == quote => return Ok(result),
                '$' if quote == '"' => result += &self.variable(input)?,
                c if c == self.escape && quote == '"' => {
                    result.push(input.next_if(|next| ['"', '$', c].contains(next)).unwrap_or(c));
                }
                c => result.push(c),
            }
        }
    }

    /// Expands what follows a `$`.
    fn variable(self, input: &mut Input) -> Result<String, String> {
        let is_braced = input.next_if_eq(&'{').is_some();
        let name = read_name(input);
        match (is_braced, name.is_empty()) {
            (false, true) => Ok("$".into()),
            (false, false) => Ok(self.value(&name)?.unwrap_or_default()),
            (true, true) => Err("a variable's name is missing after `${`".into()),
            (true, false) if self.depth == MAX_DEPTH => Err(format!("`${{` is nested over {MAX_DEPTH} deep")),
            (true, false) => {
                Self { depth: self.depth + 1, keeps_escapes: false, ..self }.braced(input, &name)
            }
        }
    }

    /// Expands what follows `${name`.
    fn braced(self, input: &mut Input, name: &str) -> Result<String, String> {
        let has_colon = input.next_if_eq(&':').is_some();
        let operator = input.next().ok_or_else(|| missing('}'))?;
        let is_doubled = "#%/".contains(operator) && input.next_if_eq(&operator).is_some();
        let pattern = |input: &mut Input, end| {
            let text = Self { keeps_escapes: true, ..self }.until(input, Some(end))?;
            Ok::<_, String>(Pattern::new(&text, self.budget))
        };
        let value = || self.value(name).map(Option::unwrap_or_default);
        match (operator, has_colon) {
            ('}', false) => value(),
            ('-' | '+' | '?', _) => {
                let word = self.until(input, Some('}'))?;
                match (operator, self.value(name)?.filter(|value| !has_colon || !value.is_empty())) {
                    ('-', None) | ('+', Some(_)) => Ok(word),
                    ('?', None) if word.is_empty() => Err(format!("{} needs a value", clip(name, 100))),
                    ('?', None) => Err(format!("{}: {}", clip(name, 100), clip(&word, 200))),
                    (_, value) => Ok(value.unwrap_or_default()),
                }
            }
            ('#', false) => pattern(input, '}')?.strip_prefix(&value()?, is_doubled),
            ('%', false) => pattern(input, '}')?.strip_suffix(&value()?, is_doubled),
            ('/', false) => {
                let (pattern, replacement) = (pattern(input, '/')?, self.until(input, Some('}'))?);
                pattern.replace(&value()?, &replacement, is_doubled)
            }
            _ => Err(format!("this form of ${{{}…}} is not supported", clip(name, 100))),
        }
    }

    fn value(self, name: &str) -> Result<Option<String>, String> {
        let value = (self.lookup)(name);
        self.budget.spend(value.as_ref().map_or(0, String::len)).map(|()| value)
    }
}

/// Reads a name, a number, or one of the shell's special parameters such as `$@`.
fn read_name(input: &mut Input) -> String {
    if let Some(special) = input.next_if(|c| "@*#?-$!".contains(*c)) {
        return special.into();
    }
    let is_number = input.peek().is_some_and(char::is_ascii_digit);
    let is_part = |c: &char| if is_number { c.is_ascii_digit() } else { c.is_alphanumeric() || *c == '_' };
    std::iter::from_fn(|| input.next_if(is_part)).collect()
}

fn missing(closing: char) -> String {
    format!("a closing {closing} is missing")
}
