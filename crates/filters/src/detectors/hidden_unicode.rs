//! Finds characters that a model reads and a person does not see. Emoji and many scripts need one or two
//! invisible characters at a time, so a run counts only if it has no such ordinary use.

use super::Report;

/// The tags that follow a black flag in the flags of England, Scotland and Wales, without the final tag.
const FLAG_TAGS: [&str; 3] = ["gbeng", "gbsct", "gbwls"];
const TAG_BASE: u32 = 0xe0000;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    /// An invisible copy of an ASCII character.
    Tag,
    /// It makes text appear in another order than it is read.
    Override,
    /// It sets the direction of right-to-left text, in which several in a row are ordinary.
    Direction,
    /// It selects a variant of an ideograph.
    IdeographSelector,
    /// It marks where a word may be broken.
    SoftHyphen,
    /// A joiner, a space without width, a filler or another variation selector.
    ZeroWidth,
}

fn class(character: char) -> Option<Class> {
    Some(match character {
        '\0'..='\u{ac}' => return None,
        '\u{e0000}'..='\u{e007f}' => Class::Tag,
        '\u{202d}' | '\u{202e}' => Class::Override,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202c}' | '\u{2066}'..='\u{2069}' => {
            Class::Direction
        }
        '\u{e0100}'..='\u{e01ef}' => Class::IdeographSelector,
        '\u{ad}' => Class::SoftHyphen,
        '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}' => {
            Class::ZeroWidth
        }
        '\u{200b}'..='\u{200d}' | '\u{2060}'..='\u{2065}' | '\u{206a}'..='\u{206f}' | '\u{3164}' => {
            Class::ZeroWidth
        }
        '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{fff0}'..='\u{fffb}' => Class::ZeroWidth,
        '\u{1bca0}'..='\u{1bca3}' | '\u{1d173}'..='\u{1d17a}' | '\u{e0080}'..='\u{e0fff}' => Class::ZeroWidth,
        _ => return None,
    })
}

pub fn is_invisible(character: char) -> bool {
    class(character).is_some()
}

pub fn detect(text: &str, report: Report) {
    if text.is_ascii() {
        return;
    }
    let mut position = 0;
    while let Some(distance) = text[position..].find(is_invisible) {
        let start = position + distance;
        let after = text[start..].trim_start_matches(is_invisible);
        position = text.len() - after.len();
        if is_suspect(text[..start].chars().next_back(), &text[start..position], after.chars().next()) {
            report(start..position);
        }
    }
}

fn is_suspect(before: Option<char>, run: &str, after: Option<char>) -> bool {
    if before == Some('\u{1f3f4}') && is_flag(run) {
        return false;
    }
    let count = |wanted: Class| run.chars().filter(|character| class(*character) == Some(wanted)).count();
    let follows_ideograph = before.is_some_and(|before| before >= '\u{2e80}' && before.is_alphabetic());
    let splits_word = [before, after].iter().all(|side| side.is_some_and(|side| side.is_ascii_alphabetic()));
    count(Class::Tag) + count(Class::Override) > 0
        || count(Class::IdeographSelector) > usize::from(follows_ideograph)
        || count(Class::ZeroWidth) > if splits_word { 0 } else { 2 }
        || run.chars().count() > 5
}

fn is_flag(run: &str) -> bool {
    let tags = |name: &'static str| name.chars().chain(['\x7f']).map(|letter| TAG_BASE + u32::from(letter));
    FLAG_TAGS.into_iter().any(|name| run.chars().map(u32::from).eq(tags(name)))
}
