//! Splits a Dockerfile into statements: it joins continued lines, drops comments and collects here-documents.
//!
//! The `parse-dockerfile` crate gets one statement at a time, because on a whole file it misses
//! here-documents such as the one in `RUN cat <<EOF`, and leaves continuations and comments in a shell
//! command.

use std::ops::Range;

use super::syntax::SyntaxError;
use sandboxd_model::clip;

const SUMMARY_CHARS: usize = 120;

/// One instruction, before it is parsed.
#[derive(Clone)]
pub struct Statement {
    pub line: u32,
    /// The instruction on a single line, with no space around it.
    pub text: String,
    pub documents: Vec<HereDocument>,
}

#[derive(Clone)]
pub struct HereDocument {
    /// The word that opens the document, such as `<<-"EOF"`.
    pub opener: String,
    /// The delimiter, without quotes.
    pub name: String,
    /// The lines before the delimiter, as they were written.
    pub body: String,
    pub strips_tabs: bool,
    pub expands: bool,
}

impl Statement {
    /// Returns the keyword in upper case, and the text after it.
    pub fn split_keyword(&self) -> (String, &str) {
        let (keyword, rest) = split_first_word(&self.text);
        (keyword.to_ascii_uppercase(), rest)
    }

    /// Returns `text` followed by the statement's here-documents.
    pub fn with_documents(&self, text: &str) -> String {
        let documents = self.documents.iter().flat_map(|document| ["\n", &document.body, &document.name]);
        [text].into_iter().chain(documents).collect()
    }

    /// Returns the statement for display, without its here-documents.
    pub fn summary(&self) -> String {
        let words = self.text.split_whitespace();
        clip(&words.take(SUMMARY_CHARS).collect::<Vec<_>>().join(" "), SUMMARY_CHARS)
    }
}

impl HereDocument {
    /// Returns the body, without leading tabs if the document was opened with `<<-`.
    pub fn content(&self) -> String {
        self.body.split_inclusive('\n').map(|line| self.strip(line)).collect()
    }

    fn strip<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }
}

pub fn statements(text: &str, escape: char) -> impl Iterator<Item = Result<Statement, SyntaxError>> {
    let mut lines = text.split_terminator('\n').zip(1..);
    std::iter::from_fn(move || {
        let (line, text) = join_continued(&mut lines, escape)?;
        let mut documents = find_documents(&text);
        for document in &mut documents {
            if read_body(&mut lines, document).is_none() {
                let problem = format!(
                    "no line ends the here-document {}; that line can have no space before or after the word",
                    clip(&document.name, 100)
                );
                return Some(Err(SyntaxError { line, problem }));
            }
        }
        Some(Ok(Statement { line, text, documents }))
    })
}

/// Returns the next instruction as one line, with the number of its first line.
fn join_continued<'a>(
    lines: &mut impl Iterator<Item = (&'a str, u32)>,
    escape: char,
) -> Option<(u32, String)> {
    let (mut first, mut text) = (None, String::new());
    for (line, number) in lines {
        if line.trim_start().starts_with('#') || line.trim_start().is_empty() {
            continue;
        }
        let continued = line.trim_end_matches([' ', '\t']).strip_suffix(escape);
        let continued = continued.filter(|rest| !rest.ends_with(escape));
        let part = continued.unwrap_or(line);
        if first.is_none() && !part.trim_start().is_empty() {
            first = Some(number);
        }
        text.push_str(part);
        if continued.is_none() {
            break;
        }
    }
    Some((first?, text.trim().into()))
}

fn read_body<'a>(
    lines: &mut impl Iterator<Item = (&'a str, u32)>,
    document: &mut HereDocument,
) -> Option<()> {
    loop {
        let (line, _) = lines.next()?;
        if document.strip(line) == document.name {
            return Some(());
        }
        document.body.extend([line, "\n"]);
    }
}

/// Returns the here-documents that a statement opens, with empty bodies.
fn find_documents(text: &str) -> Vec<HereDocument> {
    let (mut keyword, rest) = split_first_word(text);
    if keyword.eq_ignore_ascii_case("ONBUILD") {
        keyword = split_first_word(rest).0;
    }
    let mut documents = Vec::new();
    if !["RUN", "COPY", "ADD"].iter().any(|known| keyword.eq_ignore_ascii_case(known)) {
        return documents;
    }
    let (mut words, mut is_arithmetic) = (word_ranges(text, '\\').into_iter(), false);
    while let Some(mut range) = words.next() {
        let word = &text[range.clone()];
        // In `$((1 << 2))`, the operator is a shift.
        if !word.starts_with(['"', '\'']) && (word.contains("((") || word.contains("))")) {
            is_arithmetic = word.rfind("((") > word.rfind("))");
            continue;
        }
        let redirection = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
        let Some(rest) = redirection.filter(|_| !is_arithmetic) else { continue };
        let mut delimiter = rest.strip_prefix('-').unwrap_or(rest);
        if delimiter.is_empty()
            && let Some(next) = words.next()
        {
            (range.end, delimiter) = (next.end, &text[next]);
        }
        let name = delimiter.replace(['"', '\'', '\\'], "");
        if !name.is_empty() && !name.contains('<') {
            documents.push(HereDocument {
                opener: text[range].into(),
                name,
                body: String::new(),
                strips_tabs: rest.starts_with('-'),
                expands: !delimiter.contains(['"', '\'']),
            });
        }
    }
    documents
}

/// Splits `text` at the spaces that are neither quoted nor escaped.
pub fn word_ranges(text: &str, escape: char) -> Vec<Range<usize>> {
    let (mut words, mut start, mut quote) = (Vec::new(), None, None);
    let mut chars = text.char_indices();
    while let Some((offset, c)) = chars.next() {
        if quote.is_none() && c.is_whitespace() {
            words.extend(start.take().map(|start| start..offset));
            continue;
        }
        start.get_or_insert(offset);
        if c == escape && quote != Some('\'') {
            chars.next();
        } else if quote == Some(c) {
            quote = None;
        } else if quote.is_none() && matches!(c, '"' | '\'') {
            quote = Some(c);
        }
    }
    words.extend(start.map(|start| start..text.len()));
    words
}

pub fn split_first_word(text: &str) -> (&str, &str) {
    text.split_once(|c: char| c.is_ascii_whitespace())
        .map_or((text, ""), |(first, rest)| (first, rest.trim_start()))
}
