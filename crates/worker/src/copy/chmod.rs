//! Parses and applies the value of `--chmod`, which is a mode as `chmod` takes it with a umask of 0.

const EXECUTE: u32 = 0o111;
const STICKY: u32 = 0o1000;
const ALL: u32 = 0o7777;

pub enum Chmod {
    Octal(u32),
    Symbolic(Vec<Action>),
}

/// One operator of a symbolic mode, such as the `+x` in `u+x-w`.
pub struct Action {
    /// The bits that it may change.
    scope: u32,
    operator: char,
    letters: String,
}

impl Chmod {
    pub fn parse(text: &str) -> Option<Self> {
        if text.starts_with(|first: char| first.is_ascii_digit()) {
            return u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= ALL).map(Self::Octal);
        }
        let (operators, mut actions) = (['+', '-', '='], Vec::new());
        for clause in text.split(',') {
            let (who, rest) = clause.split_at(clause.find(operators)?);
            let scope =
                who.chars().try_fold(if who.is_empty() { ALL } else { 0 }, |scope, letter| match letter {
                    'u' => Some(scope | 0o4700),
                    'g' => Some(scope | 0o2070),
                    'o' => Some(scope | STICKY | 0o007),
                    'a' => Some(ALL),
                    _ => None,
                })?;
            let of_clause = rest.chars().filter(|letter| operators.contains(letter));
            for (operator, letters) in of_clause.zip(rest.split(operators).skip(1)) {
                letters.chars().all(|letter| "rwxXstugo".contains(letter)).then_some(())?;
                actions.push(Action { scope, operator, letters: letters.into() });
            }
        }
        Some(Self::Symbolic(actions))
    }

    pub fn apply(&self, original: u32, is_folder: bool) -> u32 {
        let actions = match self {
            Self::Octal(mode) => return *mode,
            Self::Symbolic(actions) => actions,
        };
        actions.iter().fold(original, |mode, Action { scope, operator, letters }| {
            let bits = letters.chars().map(|letter| match letter {
                'r' => 0o444,
                'w' => 0o222,
                'X' if !is_folder && original & EXECUTE == 0 && *operator != '-' => 0,
                'x' | 'X' => EXECUTE,
                's' => 0o6000,
                't' => STICKY,
                'u' => ((mode >> 6) & 7) * EXECUTE,
                'g' => ((mode >> 3) & 7) * EXECUTE,
                _ => (mode & 7) * EXECUTE,
            });
            let bits = bits.fold(0, |all, bits| all | bits) & scope;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => (mode & !scope) | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_gives_what_chmod_gives() {
        for (text, original, is_folder, expected) in [
            ("0755", 0o4600, false, 0o755),
            ("4750", 0o644, false, 0o4750),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o700, false, 0o755),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u,o=", 0o754, false, 0o770),
            ("u+s-w,a+t", 0o644, true, 0o5444),
        ] {
            assert_eq!(Chmod::parse(text).unwrap().apply(original, is_folder), expected, "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "8", "17777", "7a", "u", "u+x,", "z+x", "u+q", "+755", "rwx"] {
            assert!(Chmod::parse(text).is_none(), "{text}");
        }
    }
}
