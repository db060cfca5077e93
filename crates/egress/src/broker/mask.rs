//! Overwrites any secret that a server echoes with the same number of `*`, so the response keeps its length.
//! `exchange.rs` makes one mask for each response, and `patterns.rs` lists the encodings to search for.
//!
//! The bytes received so far may end with the start of a secret, so the mask holds back the last, unfinished
//! word. It never compares that word with a secret to decide whether to hold it. If it did, a Run could have
//! a guess echoed, and learn from what arrives, or when, that the guess is a correct prefix.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};

use super::patterns::{self, BasicCredentials, Pattern};
use sandboxd_model::SecretValue;

/// When a stream pauses, an unfinished word up to this length is released, because the server may be waiting
/// for the Run to see it. A longer word is held until it ends.
const MAX_PAUSED_WORD_BYTES: usize = 6;
const MIN_WINDOW_BYTES: usize = 512;

/// A callback that gets the name of a masked secret whose value could also be ordinary text.
pub type MaskCallback = Box<dyn FnOnce(&str) + Send>;

/// Hides secrets in one response or one WebSocket.
pub struct Mask {
    /// The patterns to hide. A pattern has its secret's name if a match should be reported.
    patterns: Vec<(Pattern, Option<String>)>,
    report: Option<MaskCallback>,
    /// Returns whether a byte is part of a word. It is true for every byte that a pattern can contain.
    is_in_word: fn(&u8) -> bool,
    /// An upper bound on the length of a pattern.
    window: usize,
    /// The most recent bytes of the stream, unmasked.
    recent: Vec<u8>,
    /// How many bytes of `recent` have been released. They are kept in order to recognize a secret that
    /// starts in them.
    released: usize,
}

impl Mask {
    pub fn new<'a>(
        secrets: impl Iterator<Item = (&'a str, &'a SecretValue)>,
        basic: &[BasicCredentials],
        report: MaskCallback,
    ) -> Self {
        let (mut all, mut longest, mut are_tokens) = (Vec::new(), 0, true);
        for (name, value) in secrets {
            let (text, name) = (value.without_scheme(), (!value.looks_random()).then(|| name.to_owned()));
            all.extend(patterns::for_value(text).into_iter().map(|pattern| (pattern, name.clone())));
            longest = longest.max(text.len());
            are_tokens &= text.as_bytes().iter().all(is_in_token);
        }
        for credentials in basic {
            all.extend(patterns::for_basic(credentials).into_iter().map(|pattern| (pattern, None)));
            longest = longest.max(credentials.token.len());
        }
        Self {
            patterns: all,
            report: Some(report),
            is_in_word: if are_tokens { is_in_token } else { is_in_line },
            // The size is rounded up so that it does not reveal a secret's length.
            window: (3 * longest).next_power_of_two().max(MIN_WINDOW_BYTES),
            recent: Vec::new(),
            released: 0,
        }
    }

    /// Masks a complete text, such as a header value. It does not affect the state of the stream.
    pub fn hide(&mut self, text: &[u8]) -> Vec<u8> {
        let mut masked = text.to_vec();
        for (pattern, name) in &self.patterns {
            for range in pattern.find_in(text) {
                masked[range].fill(b'*');
                if let Some(name) = name
                    && let Some(report) = self.report.take()
                {
                    report(name);
                }
            }
        }
        masked
    }

    pub fn hide_in_headers(&mut self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            *value = HeaderValue::from_bytes(&self.hide(value.as_bytes()))
                .unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// Adds the next bytes of the stream, and returns the masked bytes that can be released.
    pub fn on_data(&mut self, data: &[u8]) -> Bytes {
        self.recent.extend_from_slice(data);
        self.release(self.last_word_bytes().min(self.held_bytes()))
    }

    /// Releases all held bytes. Call it only where no secret can continue, or if the held word is short.
    pub fn flush(&mut self) -> Bytes {
        self.release(0)
    }

    /// Returns whether the caller should call [`Self::flush`] if the stream pauses now.
    pub fn holds_short_word(&self) -> bool {
        self.held_bytes() > 0 && self.last_word_bytes() <= MAX_PAUSED_WORD_BYTES
    }

    /// Returns how many bytes on each side of a range are needed to recognize any secret that overlaps it.
    pub fn window(&self) -> usize {
        self.window
    }

    pub fn held_bytes(&self) -> usize {
        self.recent.len() - self.released
    }

    fn last_word_bytes(&self) -> usize {
        self.recent.iter().rev().take(self.window).take_while(|byte| (self.is_in_word)(byte)).count()
    }

    /// Masks and returns the unreleased bytes, except for the last `hold` of them.
    fn release(&mut self, hold: usize) -> Bytes {
        let mut recent = std::mem::take(&mut self.recent);
        let end = recent.len() - hold;
        let released = Bytes::from(self.hide(&recent)).slice(self.released..end);
        let forgotten = end.saturating_sub(self.window);
        recent.drain(..forgotten);
        (self.recent, self.released) = (recent, end - forgotten);
        released
    }
}

/// Matches the characters of a bearer token (RFC 6750), and those that escape them in a URL or in JSON.
fn is_in_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~+/=%\\".contains(byte)
}

/// Matches every byte that any secret can contain, which is all except control characters.
fn is_in_line(byte: &u8) -> bool {
    !byte.is_ascii_control()
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "tok/en+\"0123456789";
    const TOKEN: &str = "tok~en~0123456789~abc";

    fn mask_for(secret: &str, basic: &[BasicCredentials]) -> Mask {
        Mask::new([("NAME", &SecretValue::new(secret).unwrap())].into_iter(), basic, Box::new(|_| ()))
    }

    /// Returns what the mask releases for each chunk and the pause after it, and then at the end.
    fn through_mask(secret: &str, text: &str, step: usize, pauses: bool) -> Vec<String> {
        let mut mask = mask_for(secret, &[]);
        let mut pieces = Vec::new();
        for chunk in text.as_bytes().chunks(step) {
            let at_once = mask.on_data(chunk);
            let later = if pauses && mask.holds_short_word() { mask.flush() } else { Bytes::new() };
            pieces.push([at_once, later].concat());
        }
        pieces.push(mask.flush().into());
        pieces.into_iter().map(|piece| String::from_utf8(piece).unwrap()).collect()
    }

    proptest! {
        #[test]
        fn a_secret_is_masked_wherever_it_is_cut(
            secret in prop::sample::select(vec![SECRET, TOKEN]),
            before in "[a-z]{0,1200}[ \n]?",
            after in "[a-z\n]{0,40}",
            step in 1..700usize,
        ) {
            let masked = through_mask(secret, &format!("{before}{secret}{secret}{after}"), step, false).concat();
            prop_assert_eq!(masked, format!("{before}{}{after}", "*".repeat(2 * secret.len())));
        }

        #[test]
        fn pauses_show_no_more_than_a_short_word(before in "[a-z \n]{0,20}", step in 1..30usize) {
            let masked = through_mask(TOKEN, &format!("{before}{TOKEN}"), step, true).concat();
            prop_assert!(masked[before.len() + MAX_PAUSED_WORD_BYTES..].bytes().all(|byte| byte == b'*'));
        }

        #[test]
        fn text_without_a_whole_secret_is_released_alike_for_any_secret(
            before in "[a-z \n]{0,20}", right in 0..TOKEN.len(), step in 1..50usize,
        ) {
            let text = format!("{before}{}", &TOKEN[..right]);
            let [guessed, other] = [TOKEN, "another-secret-of-another-length-9"]
                .map(|secret| through_mask(secret, &text, step, true));
            prop_assert_eq!(guessed, other);
        }

        #[test]
        fn no_bit_of_a_secret_shows_in_base64(before in "[a-z]{0,5}", after in "[a-z]{0,5}", step in 1..50usize) {
            for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
                let [one, other] = [TOKEN, "Another.0123456789.XY"].map(|secret| {
                    through_mask(secret, &engine.encode(format!("{before}{secret}{after}")), step, false).concat()
                });
                prop_assert_eq!(one, other);
            }
        }
    }

    #[test]
    fn escaped_forms_are_masked() {
        for form in ["tok%2Fen%2B%220123456789", r#"tok/en+\"0123456789"#, r#"tok\/en+\"0123456789"#] {
            assert_eq!(through_mask(SECRET, form, 5, false).concat(), "*".repeat(form.len()));
        }
    }

    #[test]
    fn a_value_that_includes_its_scheme_is_masked_without_it() {
        let masked = through_mask(&format!("Bearer {TOKEN}"), TOKEN, 5, false).concat();
        assert_eq!(masked, "*".repeat(TOKEN.len()));
    }

    #[test]
    fn base64_does_not_confirm_a_guess_that_lacks_a_byte() {
        for before in ["", "a", "ab"] {
            for guess in [format!("?{}", &TOKEN[1..]), format!("{}?", &TOKEN[..TOKEN.len() - 1])] {
                let text = BASE64_STANDARD.encode(format!("{before}{guess}"));
                assert_eq!(through_mask(TOKEN, &text, 100, false).concat(), text);
            }
        }
    }

    fn basic_mask(user: &str) -> (Mask, String) {
        let token = BASE64_STANDARD_NO_PAD.encode(format!("{user}:{TOKEN}"));
        (mask_for(TOKEN, &[BasicCredentials { token: token.clone(), chosen_user_bytes: user.len() }]), token)
    }

    #[test]
    fn a_password_after_a_user_name_is_masked_wherever_the_echo_ends() {
        for length in 1..=64 {
            // A `?` puts a `/` in the Base64 text, which an echo may escape.
            let (mut mask, token) = basic_mask(&"?".repeat(length));
            let known = 8 * (length + 1) / 6;
            let schemes = if length > 4 { &["Basic ", ""][..] } else { &["Basic "] };
            for (scheme, slash) in schemes.iter().flat_map(|scheme| [(scheme, "/"), (scheme, "\\/")]) {
                for end in known..token.len() {
                    let [name, password] =
                        [&token[..known], &token[known..end]].map(|part| part.replace('/', slash));
                    let masked = mask.hide(format!("\"{scheme}{name}{password}\"").as_bytes());
                    let expected = format!("\"{scheme}{name}{}\"", "*".repeat(password.len()));
                    assert_eq!(String::from_utf8(masked).unwrap(), expected);
                }
            }
        }
    }

    #[test]
    fn a_short_user_name_does_not_mask_ordinary_text() {
        let file = BASE64_STANDARD.encode("https://a/b x-access-token:example");
        for (user, text) in [("", "Basic Overview"), ("a", "YTD sales"), ("x-access-token", &file)] {
            assert_eq!(basic_mask(user).0.hide(text.as_bytes()), text.as_bytes());
        }
    }

    #[test]
    fn events_json_and_short_words_are_not_held() {
        for text in ["data: tok\n\n", r#"{"text":"tok~en~0123"}"#, "a message, tok"] {
            assert_eq!(through_mask(TOKEN, text, 100, true)[0], text);
        }
    }
}
