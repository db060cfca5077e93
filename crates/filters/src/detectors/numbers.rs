//! Finds phone, card and account numbers. A pattern of bounded length finds the candidates, and a library
//! checks each one against the numbering plans, the card issuers' ranges or the IBAN registry, with its
//! checksum.

use std::sync::LazyLock;

use card_validate::{Type, Validate};
use regex::Regex;

use super::{Report, compile};

const PHONE_LABEL: &str = r"(?:phone|\btel|mobile|\bcell|\bfax)(?:[ _-]?(?:number|no))?";

static CARD: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?-u:\b)[2-6][0-9]{3}(?:[0-9]{9,15}|(?:[ \u{a0}-][0-9]{3,6}){2,4})"));
static IBAN: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?-u:\b)[A-Za-z]{2}[0-9]{2}(?:[ \u{a0}-]?[A-Za-z0-9]){11,30}"));
static INTERNATIONAL_PHONE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\+[1-9](?:[ \u{a0}()./-]{0,2}[0-9]){6,16}"));
static NORTH_AMERICAN_PHONE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[.-])[0-9]{3}[.-][0-9]{4}"));
static LABELLED_PHONE: LazyLock<Regex> =
    LazyLock::new(|| compile(&format!(r#"(?i-u){PHONE_LABEL}\b[ \t"'.:=]{{1,6}}"#)));
static PHONE_KEY: LazyLock<Regex> = LazyLock::new(|| compile(&format!("(?i-u){PHONE_LABEL}s?$")));
static NATIONAL_PHONE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"^[(+]{0,2}[0-9](?:[ ()./-]{0,2}[0-9]){6,14}"));

pub fn detect_cards(text: &str, report: Report) {
    let has_length = |digits: &str, issuer: Type| {
        // These issuers also have longer numbers than the library knows.
        let may_be_long = matches!(issuer, Type::Visa | Type::Discover | Type::DinersClub | Type::JCB);
        Validate::is_length_valid(digits, &issuer) || (may_be_long && (16..=19).contains(&digits.len()))
    };
    find_valid(&CARD, text, report, |digits| {
        digits.len() >= 13
            && Validate::is_luhn_valid(digits)
            && Validate::evaluate_type(digits).is_ok_and(|issuer| has_length(digits, issuer))
    });
}

pub fn detect_accounts(text: &str, report: Report) {
    find_valid(&IBAN, text, report, |iban| iban.len() >= 15 && iban.parse::<iban::Iban>().is_ok());
}

/// A national number says nothing about its country, and most runs of digits are valid in some country. So
/// apart from the North American notation, such a number counts only if it has a label.
pub fn detect_phones(key: &str, text: &str, report: Report) {
    let is_valid = |prefix: &str, digits: &str| phonelib::is_valid_phone_number(&[prefix, digits].concat());
    find_valid(&INTERNATIONAL_PHONE, text, report, |digits| is_valid("+", digits));
    find_valid(&NORTH_AMERICAN_PHONE, text, report, |digits| digits.len() == 10 && is_valid("+1", digits));
    let after_key = PHONE_KEY.is_match(key).then_some(0);
    for start in after_key.into_iter().chain(LABELLED_PHONE.find_iter(text).map(|label| label.end())) {
        if let Some(number) = NATIONAL_PHONE.find(&text[start..]) {
            report(start..start + number.end());
        }
    }
}

/// Reports the candidates of `pattern` that `is_valid` accepts. It gets their letters and digits, in upper
/// case. A candidate may have run on into the next word or number, so its shorter prefixes are tried too.
fn find_valid(pattern: &Regex, text: &str, report: Report, is_valid: impl Fn(&str) -> bool) {
    let mut position = 0;
    while let Some(candidate) = pattern.find_at(text, position) {
        let (start, mut compact, mut longest) = (candidate.start(), String::new(), None);
        if !continues_number(text[..start].bytes().rev()) {
            for (offset, byte) in candidate.as_str().bytes().enumerate() {
                if byte.is_ascii_alphanumeric() {
                    compact.push(byte.to_ascii_uppercase().into());
                    let end = start + offset + 1;
                    if !continues_number(text[end..].bytes()) && is_valid(&compact) {
                        longest = Some(end);
                    }
                }
            }
        }
        longest.into_iter().for_each(|end| report(start..end));
        position = longest.unwrap_or(start + 1);
    }
}

/// Whether the bytes that lead away from a candidate make it part of a longer word or of a decimal fraction.
fn continues_number(mut outward: impl Iterator<Item = u8>) -> bool {
    match outward.next() {
        Some(b'.') => outward.next().is_some_and(|byte| byte.is_ascii_digit()),
        byte => byte.is_some_and(|byte| byte.is_ascii_alphanumeric()),
    }
}
