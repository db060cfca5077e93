//! Assertions about the hint in a call's result.

use sandboxd_tests::*;

/// Asserts that the hint has each of `texts`, and that the message ends with the hint.
#[track_caller]
pub fn assert_hint(outcome: &Outcome, texts: &[&str]) {
    let CallResult { hint, message, .. } = &outcome.result;
    let stderr = String::from_utf8_lossy(&outcome.stderr);
    assert!(
        texts.iter().all(|text| hint.contains(text)),
        "{texts:?}\n{message}\n{}\n{stderr}",
        outcome.text()
    );
    assert!(message.ends_with(hint), "{message}");
}

/// Asserts that a call failed, and that it got no hint.
#[track_caller]
pub fn assert_fails_without_hint(outcome: &Outcome) {
    assert_ne!(outcome.result.exit_code, Some(0));
    assert_eq!(outcome.result.hint, "", "{}", String::from_utf8_lossy(&outcome.stderr));
}
