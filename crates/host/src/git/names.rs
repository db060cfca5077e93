//! Recognizes the paths that lead into a git directory or out of a work tree, for `index` and the CLI's
//! downloads.

const MAX_PATH_BYTES: usize = 4096;

/// Whether any filesystem treats this name as `.git`.
pub fn is_dot_git(name: &str) -> bool {
    // HFS+ ignores these characters. NTFS has streams and short names, and drops dots and spaces at the end.
    let is_ignored = |c| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String =
        name.chars().filter(|c| !is_ignored(*c)).take_while(|c| !matches!(c, ':' | '\\')).collect();
    [".git", "git~1"].iter().any(|spelling| name.trim_end_matches(['.', ' ']).eq_ignore_ascii_case(spelling))
}

/// Whether a path from the index stays in the work tree and out of `.git`.
pub fn is_in_work_tree(path: &[u8]) -> bool {
    let text = String::from_utf8_lossy(path);
    let leaves =
        text.starts_with(['/', '\\']) || text.split(['/', '\\']).any(|name| name == ".." || is_dot_git(name));
    path.len() <= MAX_PATH_BYTES && !leaves
}
