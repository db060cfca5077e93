//! Tracks the colours and emphasis that a Run's output sets with SGR ("select graphic rendition") escape
//! sequences. The output filter uses this to pass on only the harmless SGR codes.

use std::collections::BTreeSet;

use anstyle_parse::{Params, ParamsIter};

pub const RESET: &str = "\x1b[0m";

/// A text style. Each field holds the SGR codes that set it, and is empty for the terminal's default.
#[derive(Default, PartialEq)]
pub struct Style {
    /// Bold, faint, italic, underlined, inverse or struck through.
    emphasis: BTreeSet<u16>,
    foreground: Vec<u16>,
    background: Vec<u16>,
}

impl Style {
    /// Returns the sequence that takes a terminal from its default to this style.
    pub fn sequence(&self) -> String {
        sequence(self.emphasis.iter().chain(&self.foreground).chain(&self.background))
    }

    /// Applies an SGR sequence, and returns it without the codes that are not allowed, such as those that
    /// conceal text or change the font.
    pub fn apply(&mut self, parameters: &Params) -> String {
        let (mut parameters, mut kept) = (parameters.iter(), Vec::new());
        while let Some(&[code, ref details @ ..]) = parameters.next() {
            let mut codes = vec![code];
            if matches!(code, 38 | 48 | 58) {
                // Stop at a malformed colour, because it is then unknown where the next code begins.
                let Some(colour) = extended_colour(details, &mut parameters) else { break };
                codes.extend(colour);
            } else if code == 4 && details == [0] {
                codes = vec![24];
            }
            match codes[0] {
                0 => *self = Self::default(),
                1..=4 | 7 | 9 => _ = self.emphasis.insert(code),
                22 => self.emphasis.retain(|set| *set > 2),
                off @ (23 | 24 | 27 | 29) => _ = self.emphasis.remove(&(off - 20)),
                30..=38 | 90..=97 => self.foreground.clone_from(&codes),
                39 => self.foreground.clear(),
                40..=48 | 100..=107 => self.background.clone_from(&codes),
                49 => self.background.clear(),
                _ => continue,
            }
            kept.extend(codes);
        }
        sequence(kept.iter())
    }
}

/// Parses the `5;INDEX` or `2;RED;GREEN;BLUE` part of a 256-colour or RGB code. The numbers are in `details`
/// if they were separated by colons, and in `rest` if they were separated by semicolons.
fn extended_colour(details: &[u16], rest: &mut ParamsIter) -> Option<Vec<u16>> {
    let mut next = || rest.next()?.first().copied();
    let colour = match *details {
        [] => match next()? {
            5 => vec![5, next()?],
            2 => vec![2, next()?, next()?, next()?],
            _ => return None,
        },
        [5, index] => vec![5, index],
        [2, red, green, blue] | [2, _, red, green, blue] => vec![2, red, green, blue],
        _ => return None,
    };
    colour.iter().all(|part| *part <= 255).then_some(colour)
}

fn sequence<'a>(codes: impl Iterator<Item = &'a u16>) -> String {
    let codes: Vec<_> = codes.map(u16::to_string).collect();
    if codes.is_empty() { String::new() } else { format!("\x1b[{}m", codes.join(";")) }
}
