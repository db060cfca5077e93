//! Formats part of a command's output or of a file as text for a model, for `handlers`.
//!
//! The text is cut only between UTF-8 characters, and has a note that says what is missing and how to read
//! it.

use sandboxd_proto::v1;

/// Removes an incomplete UTF-8 character from the end of `bytes`.
fn trim_partial_last_char(bytes: &[u8]) -> &[u8] {
    let invalid = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_incomplete = str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
    if is_incomplete { &bytes[..bytes.len() - invalid.len()] } else { bytes }
}

/// Removes from the start of `bytes` the continuation bytes of a UTF-8 character that began earlier.
fn trim_partial_first_char(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count()..]
}

/// Appends a note from sandboxd to `text`, in brackets and on its own line.
pub fn add_note(text: &mut String, note: &str) {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text.push_str(&format!("[{note}]\n"));
}

/// Formats a call's output. Truncated output is shown as its head and tail, with a note between them.
pub fn excerpt(output: &v1::Output, call_id: &str) -> String {
    if !output.truncated {
        return String::from_utf8_lossy(&output.data).into();
    }
    let (head, tail) = output.data.split_at(output.data.len().min(output.head_bytes as usize));
    let (head, tail, total) =
        (trim_partial_last_char(head), trim_partial_first_char(tail), output.total_bytes);
    let mut text = String::from_utf8_lossy(head).into_owned();
    let missing = (total as usize).saturating_sub(head.len() + tail.len());
    if missing > 0 {
        let instruction = format!("read_output with call_id \"{call_id}\" and offset {}", head.len());
        add_note(
            &mut text,
            &format!("{missing} of {total} bytes are left out here. To read on: {instruction}"),
        );
    }
    text + &String::from_utf8_lossy(tail)
}

/// Keeps the beginning and the end of a text that arrives in pieces and cannot be read again.
pub struct HeadAndTail {
    data: Vec<u8>,
    max_bytes: usize,
    missing_bytes: usize,
}

impl HeadAndTail {
    pub fn new(max_bytes: usize) -> Self {
        Self { data: Vec::new(), max_bytes, missing_bytes: 0 }
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.data.extend(piece);
        let (middle, excess) = (self.max_bytes / 2, self.data.len().saturating_sub(self.max_bytes));
        if excess > 0 {
            self.missing_bytes += self.data.drain(middle..middle + excess).len();
        }
    }

    /// Adds `piece` on a line of its own.
    pub fn push_line(&mut self, piece: &[u8]) {
        if self.data.last().is_some_and(|byte| *byte != b'\n') {
            self.push(b"\n");
        }
        self.push(piece.trim_ascii_end());
        self.push(b"\n");
    }

    pub fn into_text(self) -> String {
        if self.missing_bytes == 0 {
            return String::from_utf8_lossy(&self.data).into();
        }
        let (head, tail) = self.data.split_at(self.max_bytes / 2);
        let (head, tail) = (trim_partial_last_char(head), trim_partial_first_char(tail));
        let missing = self.missing_bytes + self.data.len() - head.len() - tail.len();
        let mut text = String::from_utf8_lossy(head).into_owned();
        add_note(&mut text, &format!("{missing} bytes are left out here. Write output this long to a file"));
        text + &String::from_utf8_lossy(tail)
    }
}

/// Converts `data` to text, with a note if it is not all UTF-8.
pub fn lossy_text(data: &[u8]) -> String {
    let mut text = String::from_utf8_lossy(data).into_owned();
    if str::from_utf8(data).is_err() {
        add_note(&mut text, "Some bytes are not UTF-8, and are shown as \u{fffd}");
    }
    text
}

/// Formats one page. `data` starts at byte `offset` of content that is `total` bytes long. A `total` of
/// `None` means that the length is unknown but more data follows.
pub fn page(data: &[u8], offset: u64, total: Option<u64>) -> String {
    let is_last = total.is_some_and(|total| offset + data.len() as u64 >= total);
    let total = total.map_or("more".into(), |total| total.to_string());
    let shown =
        Some(trim_partial_last_char(data)).filter(|shown| !is_last && !shown.is_empty()).unwrap_or(data);
    let (mut text, end) = (lossy_text(shown), offset + shown.len() as u64);
    match (is_last, offset) {
        (true, 0) if data.is_empty() => add_note(&mut text, "It is empty"),
        (true, 0) => {}
        (true, _) if data.is_empty() => add_note(&mut text, &format!("It has only {total} bytes")),
        (true, _) => add_note(&mut text, &format!("Bytes {offset} to {end}, which is the end")),
        (false, _) => {
            add_note(&mut text, &format!("Bytes {offset} to {end} of {total}. To read on: offset {end}"))
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn pages_add_up_to_the_text_wherever_they_are_cut(text in "[aé€😀]{1,40}", size in 4..12usize) {
            let (bytes, mut read) = (text.as_bytes(), String::new());
            while read.len() < bytes.len() {
                let data = &bytes[read.len()..bytes.len().min(read.len() + size)];
                let page = page(data, read.len() as u64, Some(bytes.len() as u64));
                read.push_str(page.lines().next().unwrap());
                let names_next = page.ends_with(&format!("offset {}]\n", read.len()));
                prop_assert_eq!(names_next, read.len() < bytes.len());
            }
            prop_assert_eq!(read, text);
        }
    }

    #[test]
    fn an_excerpt_drops_broken_characters_at_its_cut_and_counts_them() {
        let data = b"ab\xe2\x82\xacyz"[..].into();
        let output = v1::Output { data, total_bytes: 100, truncated: true, head_bytes: 4 };
        let note =
            "[96 of 100 bytes are left out here. To read on: read_output with call_id \"c\" and offset 2]";
        assert_eq!(excerpt(&output, "c"), format!("ab\n{note}\nyz"));
    }
}
