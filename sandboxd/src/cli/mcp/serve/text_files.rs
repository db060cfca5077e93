//! The text operations behind the tools `read_file` and `edit_file`. They work on bytes, so that an edit
//! changes nothing else in a file that has a BOM or is not UTF-8.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

use super::paging::{add_note, lossy_text, page};

/// Fails if `data`, which is part of a file, has a NUL. That is also how git and grep recognize binary files.
pub fn ensure_text(data: &[u8]) -> Result<()> {
    ensure!(
        !data.contains(&0),
        "the file is binary, or text in UTF-16; inspect it with run_command (`file`, `od`, `iconv`), or \
         display an image with run_code"
    );
    Ok(())
}

/// Replaces the only occurrence of `old` in `content`. Returns the new content, and the number of the line
/// on which `old` began.
///
/// A model writes LF whatever the file has. So LF matches CRLF, and `new` gets the line endings of its place.
pub fn replace_once(content: &[u8], old: &str, new: &str) -> Result<(Vec<u8>, usize)> {
    ensure_text(content)?;
    ensure!(!old.is_empty(), "old_text is empty; to create a file, use write_file");
    let is_cr_of_crlf = |at: usize| content[at..].starts_with(b"\r\n");
    let kept_positions = || (0..content.len()).filter(|at| !is_cr_of_crlf(*at));
    let (text, old) = (Vec::from_iter(kept_positions().map(|at| content[at])), old.replace("\r\n", "\n"));
    let line_at = |at: usize| 1 + text[..at].iter().filter(|byte| **byte == b'\n').count();

    let mut matches = (0..text.len()).filter(|at| text[*at..].starts_with(old.as_bytes()));
    let first = match (matches.next(), matches.next()) {
        (Some(first), None) => first,
        (None, _) => {
            bail!("the file does not contain old_text; read it, and copy the text with its whitespace")
        }
        (Some(first), Some(second)) => bail!(
            "the file contains old_text more than once, as on lines {} and {}; include more of the text \
             around it",
            line_at(first),
            line_at(second)
        ),
    };
    // A position in `text` stands for the place just after the previous byte, so a CR stays with its LF.
    let place =
        |at: usize| at.checked_sub(1).and_then(|last| kept_positions().nth(last)).map_or(0, |at| at + 1);
    let (start, end) = (place(first), place(first + old.len()));

    let is_newline = |at: &usize| content[*at] == b'\n';
    let nearest_newline = (start..content.len()).find(is_newline).or_else(|| (0..start).rfind(is_newline));
    let new = match nearest_newline.is_some_and(|at| content[..at].ends_with(b"\r")) {
        true => new.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => new.into(),
    };
    Ok(([&content[..start], new.as_bytes(), &content[end..]].concat(), line_at(first)))
}

/// Collects a range of lines, up to one page, from the pieces of a file.
pub struct LineRange {
    wanted: RangeInclusive<u64>,
    page_size: usize,
    /// The number of the line to which the next byte belongs.
    line: u64,
    skipped_bytes: u64,
    /// The wanted lines so far. This is longer than a page if they do not fit in one.
    data: Vec<u8>,
}

impl LineRange {
    pub fn new(wanted: RangeInclusive<u64>, page_size: usize) -> Self {
        Self { wanted, page_size, line: 1, skipped_bytes: 0, data: Vec::new() }
    }

    pub fn needs_more(&self) -> bool {
        self.line <= *self.wanted.end() && self.data.len() <= self.page_size
    }

    pub fn push(&mut self, piece: &[u8]) -> Result<()> {
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            if !self.needs_more() {
                break;
            }
            ensure_text(part)?;
            match self.wanted.contains(&self.line) {
                true => self.data.extend(part),
                false => self.skipped_bytes += part.len() as u64,
            }
            self.line += u64::from(part.ends_with(b"\n"));
        }
        Ok(())
    }

    pub fn into_text(mut self) -> String {
        let (first, is_cut) = (*self.wanted.start(), self.data.len() > self.page_size);
        let is_at_end = self.needs_more();
        if is_cut {
            self.data.truncate(self.page_size);
            match self.data.iter().rposition(|byte| *byte == b'\n') {
                Some(at) => self.data.truncate(at + 1),
                // A line that is longer than a page can be read only by its bytes.
                None => return page(&self.data, self.skipped_bytes, None),
            }
        }
        let next = first + self.data.split_inclusive(|byte| *byte == b'\n').count() as u64;
        let note = match () {
            () if self.data.is_empty() => format!("The file ends before line {first}"),
            () if is_cut => format!("Lines {first} to {}. To read on: start_line {next}", next - 1),
            () if is_at_end => format!("Lines {first} to {}, which is the end", next - 1),
            () => format!("Lines {first} to {}", next - 1),
        };
        let mut text = lossy_text(&self.data);
        add_note(&mut text, &note);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_every_line_ending_and_gives_new_lines_those_of_their_place() {
        for (content, old, new, expected) in [
            ("a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", "x\r\ny\r\nz\r\nc\r\n"),
            ("a\r\nb\r\nc", "\nb", "", "a\r\nc"),
            ("a\r\nb\r\nc", "b\r\n", "", "a\r\nc"),
            ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
            ("a\r\nb\nc\r\n", "b", "x\ny", "a\r\nx\ny\nc\r\n"),
            ("\u{feff}a\n", "a", "b\nc", "\u{feff}b\nc\n"),
        ] {
            assert_eq!(
                replace_once(content.as_bytes(), old, new).unwrap().0,
                expected.as_bytes(),
                "{content:?}"
            );
        }
    }

    #[test]
    fn occurrences_that_overlap_are_not_unique() {
        assert!(replace_once(b"aaa", "aa", "b").unwrap_err().to_string().contains("more than once"));
    }
}
