//! Normalizes the paths in an archive's index and in a Dockerfile's instructions.

use std::path::{Component, Path, PathBuf};

/// Removes each `.` and `..` without looking at any file, as Docker does. The result is relative.
pub fn normalize(path: impl AsRef<Path>) -> PathBuf {
    let mut normalized = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => _ = normalized.pop(),
            _ => {}
        }
    }
    normalized
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_normalized_path_never_climbs_above_the_root() {
        for (text, expected) in [("/", ""), ("./a//b/.", "a/b"), ("../../a", "a"), ("a/b/../../../c/", "c")] {
            assert_eq!(normalize(text), Path::new(expected));
        }
    }
}
