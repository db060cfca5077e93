//! Makes a schema with lone surrogates readable. JavaScript writes one when it cuts a description in the
//! middle of an emoji. JSON allows that, but a Rust string cannot hold it.

/// Takes the place of each lone surrogate. It is a noncharacter, which ordinary text never has.
pub const SUBSTITUTE: char = '\u{fdd1}';

const ESCAPE_BYTES: usize = r"\ud800".len();

/// Returns `json` with [`SUBSTITUTE`] in place of each escape of a lone surrogate.
pub fn replace_lone_surrogates(json: &str) -> String {
    let (mut replaced, mut rest) = (String::new(), json);
    while let Some(start) = rest.find('\\') {
        replaced.push_str(&rest[..start]);
        rest = &rest[start..];
        let length = match (code_unit(rest, 0), code_unit(rest, ESCAPE_BYTES)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 2 * ESCAPE_BYTES,
            (Some(0xd800..=0xdfff), _) => {
                replaced.push(SUBSTITUTE);
                rest = &rest[ESCAPE_BYTES..];
                continue;
            }
            _ if rest.starts_with(r"\\") => 2,
            _ => 1,
        };
        replaced.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    replaced + rest
}

/// Reads the `\uXXXX` escape that begins at `start`, if there is one.
fn code_unit(text: &str, start: usize) -> Option<u16> {
    u16::from_str_radix(text.get(start..start + ESCAPE_BYTES)?.strip_prefix(r"\u")?, 16).ok()
}
