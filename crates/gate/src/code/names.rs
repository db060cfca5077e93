//! Checks the ids of contexts and the names of languages that callers give.

use sandboxd_model::{Error, Reason, Result, clip, is_random_id};

/// The id of a language's default context is this prefix and the language.
pub const DEFAULT_PREFIX: &str = "default-";
const MAX_LANGUAGE_BYTES: usize = 32;

pub fn context_not_found(context_id: &str) -> Error {
    let problem = format!("the Run has no code context \"{}\"", clip(context_id, 80));
    Error::for_field(Reason::CodeContextNotFound, "context_id", problem)
}

/// An id becomes the name of a folder, so only an id that could have been given out is accepted.
pub fn check_context_id(id: String) -> Result<String> {
    let is_normal = |language| normalize_language(language).is_ok_and(|normal| normal == language);
    match is_random_id(&id) || id.strip_prefix(DEFAULT_PREFIX).is_some_and(is_normal) {
        true => Ok(id),
        false => Err(context_not_found(&id)),
    }
}

pub fn normalize_language(language: &str) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"+#._-".contains(&byte);
    if language.len() > MAX_LANGUAGE_BYTES || !language.bytes().all(is_allowed) {
        let problem = format!("\"{}\" cannot be a language; give one such as \"python\"", clip(language, 80));
        return Err(Error::invalid("language", problem));
    }
    Ok(match &language.to_ascii_lowercase()[..] {
        "" | "py" | "python3" => "python".into(),
        "js" => "javascript".into(),
        "ts" => "typescript".into(),
        other => other.into(),
    })
}
