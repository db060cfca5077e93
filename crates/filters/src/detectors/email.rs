//! Finds email addresses. The search starts at each `@` and stops at the next one, so it is linear.

use super::Report;

/// These end the names of files such as `logo@2x.png`, and are not top-level domains.
const FILE_EXTENSIONS: [&str; 16] = [
    "css", "gif", "html", "jpeg", "jpg", "js", "json", "patch", "png", "service", "socket", "svg", "tgz",
    "ts", "txt", "webp",
];

pub fn detect(text: &str, report: Report) {
    for at in memchr::memchr_iter(b'@', text.as_bytes()) {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let outside = before.trim_end_matches(|c| is_letter_or_digit(c) || "._%+-'".contains(c));
        let local = before[outside.len()..].trim_start_matches(['.', '\'', '-', '+']);
        let rest = after.trim_start_matches(|c| is_letter_or_digit(c) || ".-".contains(c));
        let domain = after[..after.len() - rest.len()].trim_end_matches(['.', '-']);
        let is_git_remote = local == "git" && rest.starts_with([':', '/']);
        if !local.is_empty() && is_domain(domain) && !is_git_remote && !is_in_url_authority(outside) {
            report(at - local.len()..at + 1 + domain.len());
        }
    }
}

/// The scripts that are written without spaces are left out, or a match would take its whole sentence.
fn is_letter_or_digit(character: char) -> bool {
    character.is_alphanumeric() && character < '\u{e00}'
}

fn is_domain(domain: &str) -> bool {
    domain.rsplit_once('.').is_some_and(|(name, top_level)| {
        !name.split('.').any(str::is_empty)
            && top_level.len() >= 2
            && (top_level.chars().all(char::is_alphabetic) || top_level.starts_with("xn--"))
            && !FILE_EXTENSIONS.contains(&top_level)
    })
}

/// Whether `before` ends with the likes of `https://` or `https://user:`, so that a host follows the `@`.
fn is_in_url_authority(before: &str) -> bool {
    let near = &before[before.ceil_char_boundary(before.len().saturating_sub(64))..];
    let without_user = near
        .strip_suffix(':')
        .map(|near| near.trim_end_matches(|c| is_letter_or_digit(c) || "._-".contains(c)));
    without_user.unwrap_or(near).ends_with("://")
}
