//! Describes one COPY or ADD instruction, after its variables have been expanded.

use serde::{Deserialize, Serialize};

use super::chmod::Chmod;
use sandboxd_model::{Error, Reason, clip};
use sandboxd_parsers::dockerignore::IgnoreRules;

/// What to copy, where to, and how.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CopySpec {
    pub sources: Vec<CopySource>,
    /// An absolute path in the image. If it ends with a slash, it is a folder.
    pub destination: String,
    /// `USER` or `USER:GROUP`. Names are looked up in the image that is being built.
    pub chown: Option<String>,
    /// An octal or symbolic mode.
    pub chmod: Option<String>,
    /// Whether files keep their owners, as those from a stage do. Otherwise they belong to root.
    pub keep_owners: bool,
    /// Whether the destination gets the mode and the owner of a source that is a folder, as a mount has them.
    pub keep_top_folder: bool,
    /// Whether a source that is a tar archive is unpacked.
    pub unpack_archives: bool,
    /// Whether each source keeps the folders on its path, or those after a `/./` in it.
    pub parents: bool,
    /// The patterns of files to leave out, in the syntax of `.dockerignore`, relative to each source.
    pub exclude: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CopySource {
    /// A path that may have wildcards, in the syntax of Go's `filepath.Match`.
    Pattern(String),
    /// A path in which no character is special.
    Path(String),
    /// A here-document.
    Inline { name: String, content: String },
}

impl CopySpec {
    /// Finds the faults that do not depend on any file, so that a build can be refused before it starts.
    pub fn validate(&self) -> Result<(), String> {
        self.mode()?;
        self.exclusions()?;
        if let Some(owner) =
            self.chown.as_ref().filter(|owner| owner.starts_with(':') || owner.matches(':').count() > 1)
        {
            return Err(format!("--chown={} is not of the form USER or USER:GROUP", clip(owner, 80)));
        }
        for source in &self.sources {
            if let CopySource::Pattern(pattern) = source {
                pattern
                    .split('/')
                    .filter(|name| has_wildcards(name))
                    .try_for_each(|name| wildcard(name).map(drop))?;
            }
        }
        Ok(())
    }

    pub(super) fn mode(&self) -> Result<Option<Chmod>, String> {
        let parse = |text: &String| {
            Chmod::parse(text).ok_or_else(|| {
                format!(
                    "--chmod={} is neither an octal mode up to 7777 nor one like u+x,go-w",
                    clip(text, 80)
                )
            })
        };
        self.chmod.as_ref().map(parse).transpose()
    }

    pub(super) fn exclusions(&self) -> Result<IgnoreRules, String> {
        let mut rules = IgnoreRules::default();
        for pattern in &self.exclude {
            let exception = pattern.strip_prefix('!');
            add_pattern(&mut rules, exception.unwrap_or(pattern), exception.is_some())?;
        }
        Ok(rules)
    }
}

pub fn has_wildcards(text: &str) -> bool {
    let mut rest = text.chars();
    while let Some(character) = rest.next() {
        match character {
            '\\' => _ = rest.next(),
            '*' | '?' | '[' => return true,
            _ => {}
        }
    }
    false
}

/// Compiles the pattern for one name in a path, as rules that ignore the names that it matches.
pub fn wildcard(pattern: &str) -> Result<IgnoreRules, String> {
    let (mut rules, mut pattern) = (IgnoreRules::default(), pattern.to_owned());
    // Here two stars mean the same as one.
    while pattern.contains("**") {
        pattern = pattern.replace("**", "*");
    }
    add_pattern(&mut rules, &pattern, false).map(|()| rules)
}

pub fn add_pattern(rules: &mut IgnoreRules, pattern: &str, is_exception: bool) -> Result<(), String> {
    let added = rules.add(pattern, is_exception);
    added.map_err(|problem| format!("the pattern \"{}\" is invalid: {problem}", clip(pattern, 120)))
}

/// Converts a fault that [`CopySpec::validate`] finds.
pub fn invalid(problem: String) -> Error {
    Error::new(Reason::InvalidField, problem)
}
