//! Filters a Run's output so that it cannot control the user's terminal.
//!
//! If the destination is a terminal, the output is parsed, and only its text and colours are written out
//! again. Because the output is regenerated and not copied, a misparsed escape sequence cannot slip through.
//! Output to a file or a pipe is not changed. `style` tracks the colours, and `stdout` is an async writer
//! that applies the filter.

mod stdout;
mod style;

use std::borrow::Cow;
use std::io::IsTerminal;

use anstyle_parse::{Params, Parser, Perform};

pub use self::stdout::Stdout;
pub use self::style::RESET;
use self::style::Style;

/// An unterminated escape sequence is abandoned after this many bytes, or at the end of its line. Otherwise
/// it would hide all later output, and the parser would buffer that output in memory.
const MAX_SEQUENCE_BYTES: usize = 64 << 10;

/// The filter for one output stream. It holds `None` if the stream is passed through unchanged.
pub struct OutputFilter(Option<Box<TerminalFilter>>);

/// The parsing state for a stream that goes to a terminal.
#[derive(Default)]
struct TerminalFilter {
    parser: Parser,
    output: SafeOutput,
    /// The number of bytes that the parser has consumed since it last produced any output.
    dropped_bytes: usize,
}

/// Receives the parser's events, and keeps only the text and styles that are safe to show.
#[derive(Default)]
struct SafeOutput {
    /// The filtered text of the current chunk.
    text: String,
    style: Style,
}

impl OutputFilter {
    /// Returns a filter that is active only if `stream` is a terminal.
    pub fn for_stream(stream: &impl IsTerminal) -> Self {
        Self(stream.is_terminal().then(Box::default))
    }

    /// Returns a filter that changes nothing, for a call to which the user has given the terminal with
    /// `--tty`.
    pub fn unfiltered() -> Self {
        Self(None)
    }

    /// Returns the bytes to write for the next chunk of the stream.
    ///
    /// On a terminal, each chunk starts by restoring the stream's colours and ends by resetting them. The
    /// colours therefore never affect another stream, sandboxd's messages or the shell's prompt.
    pub fn filter<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        match &mut self.0 {
            Some(filter) => filter.filter(chunk).into_bytes().into(),
            None => chunk.into(),
        }
    }
}

impl TerminalFilter {
    fn filter(&mut self, chunk: &[u8]) -> String {
        self.output.text = self.output.style.sequence();
        for &byte in chunk {
            if byte == b'\n' || self.dropped_bytes >= MAX_SEQUENCE_BYTES {
                (self.parser, self.dropped_bytes) = (Parser::default(), 0);
            }
            let length = self.output.text.len();
            self.parser.advance(&mut self.output, byte);
            self.dropped_bytes = if self.output.text.len() == length { self.dropped_bytes + 1 } else { 0 };
        }
        if self.output.style != Style::default() {
            self.output.text.push_str(RESET);
        }
        std::mem::take(&mut self.output.text)
    }
}

impl Perform for SafeOutput {
    fn print(&mut self, character: char) {
        // Drop C1 controls, which the parser passes here when they are encoded as UTF-8. Also drop the
        // Unicode bidirectional controls, which make a terminal reorder a line.
        if !character.is_control() && !matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            self.text.push(character);
        }
    }

    /// Keeps only newline, carriage return and tab, because none of them can change an earlier line.
    fn execute(&mut self, byte: u8) {
        if b"\n\r\t".contains(&byte) {
            self.text.push(byte.into());
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], is_too_long: bool, action: u8) {
        if action == b'm' && intermediates.is_empty() && !is_too_long {
            self.text.push_str(&self.style.apply(parameters));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filtered(bytes: &[u8], step: usize) -> String {
        let mut filter = TerminalFilter::default();
        bytes.chunks(step).map(|chunk| filter.filter(chunk)).collect()
    }

    #[test]
    fn text_and_colours_are_kept() {
        let text = "\x1b[1;31mé\x1b[38;5;8m日本\x1b[48;2;8;8;8m\t\x1b[0m\r\n";
        assert_eq!(filtered(text.as_bytes(), 100), text);
        assert_eq!(filtered(b"\x1b[38:2::1:2:3ma\x1b[m", 100), "\x1b[38;2;1;2;3ma\x1b[0m");
    }

    #[test]
    fn a_colour_lasts_from_chunk_to_chunk_but_not_between_them() {
        assert_eq!(filtered(b"\x1b[31;8mab", 8), "\x1b[31ma\x1b[0m\x1b[31mb\x1b[0m");
    }

    #[test]
    fn other_sequences_are_dropped_at_any_chunk_size() {
        let sequences: [&[u8]; _] = [
            b"\x1b]52;c;aGk=\x07",
            b"\x1b]8;;https://example.com\x1b\\",
            b"\x1bP$qm\x1b\\",
            b"\x1b_G\x1b\\",
            b"\x1b[8m\x1b[008m\x1b[8:1m\x1b[11m\x1b[38;8m\x1b[38;5;256m\x1b[58;5;1m",
            b"\x1b[>4;2m\x1b[?1049h\x1b[2J\x1b[1A\x1b[6n",
            b"\x1bc\x1b(0\x0e\x07\x08\x05\x7f",
            b"\x9b\x9d\xc2\x9b\xc2\x9d\xe2\x80\xae",
        ];
        for sequence in sequences {
            for step in [1, 2, 100] {
                assert_eq!(filtered(&[b"a", sequence, b"b"].concat(), step), "ab", "{sequence:?}");
            }
        }
    }

    #[test]
    fn an_unterminated_string_hides_no_more_than_its_line() {
        assert_eq!(filtered(b"\x1b]0;title\nnext", 3), "\nnext");
        let endless = [&b"\x1b]"[..], &[b'x'; MAX_SEQUENCE_BYTES]].concat();
        assert_eq!(filtered(&endless, 1000), "xx");
    }

    proptest! {
        #[test]
        fn any_bytes_give_only_text_and_colours(
            bytes in prop::collection::vec(prop::sample::select(&b"\x1b\x1b[[]P\\;:0358mm\n\x07\x9b\xc2\xe2a"[..]), 0..60),
            step in 1..20usize,
        ) {
            let shown = filtered(&bytes, step);
            let mut parts = shown.split("\x1b[");
            let mut text = parts.next().unwrap().to_owned();
            for part in parts {
                let (codes, rest) = part.split_once('m').unwrap();
                prop_assert!(codes != "8" && codes.split(';').all(|code| code.parse::<u8>().is_ok()));
                text.push_str(rest);
            }
            prop_assert!(!text.replace('\n', "").contains(char::is_control));
        }
    }
}
