//! Heuristics that guess which variables and arguments are credentials, for `mcp import` and `--env-file`.
//!
//! They err towards yes: a false positive only costs the user a question or a flag, but a false negative
//! leaves a token in the config file or gives it to a Run.

/// A name suggests a credential if one of its words is in this list.
const CREDENTIAL_WORDS: [&str; 8] =
    ["AUTH", "AUTHORIZATION", "COOKIE", "CREDENTIAL", "CREDENTIALS", "PASS", "PAT", "PWD"];
/// A name also suggests a credential if one of its words ends in one of these, as in `PGPASSWORD`.
const CREDENTIAL_SUFFIXES: [&str; 6] = ["KEY", "PASSPHRASE", "PASSWD", "PASSWORD", "SECRET", "TOKEN"];
/// A name whose last word is one of these, such as `KEY_FILE`, describes a credential but does not hold one.
const HARMLESS_LAST_WORDS: [&str; 8] = ["DIR", "FILE", "METHOD", "MODE", "PATH", "TYPE", "URI", "URL"];
const BOOLEAN_VALUES: [&str; 7] = ["", "0", "1", "false", "no", "true", "yes"];
const TOKEN_PREFIXES: [&str; 10] =
    ["AIza", "AKIA", "Bearer ", "eyJ", "ghp_", "github_pat_", "glpat-", "sk-", "sk_", "xox"];

/// Returns whether the variable `name=value` seems to hold a credential.
pub fn is_credential(name: &str, value: &str) -> bool {
    let is_boolean = BOOLEAN_VALUES.iter().any(|boolean| value.eq_ignore_ascii_case(boolean));
    let refers_to_credential = has_reference(value) && is_credential_name(value);
    !is_boolean && (is_credential_name(name) || refers_to_credential || contains_credential(value))
}

/// Returns whether a placeholder can replace `value`. A placeholder replaces the whole value, so it does not
/// work for a value that the server parses, such as JSON or a URL, or opens as a file.
pub fn can_be_brokered(value: &str) -> bool {
    let is_json = value.trim_start().starts_with('{') && value.contains('"');
    let is_file = value.starts_with('/') && std::path::Path::new(value).exists();
    !(is_json || is_file || value.contains("://") || value.find("Bearer ").is_some_and(|at| at > 0))
}

/// Returns the index of the first argument that seems to be or to contain a credential.
pub fn find_in_arguments(arguments: &[String]) -> Option<usize> {
    arguments.iter().enumerate().position(|(index, argument)| {
        let follows_option =
            index > 0 && arguments[index - 1].starts_with("--") && !arguments[index - 1].contains('=');
        contains_credential(argument)
            || argument.split_once('=').is_some_and(|(name, value)| is_credential(name, value))
            || (follows_option && !argument.starts_with('-') && is_credential_name(&arguments[index - 1]))
    })
}

/// Returns whether `text` has a reference that an MCP client would expand, such as `${env:NAME}`.
pub fn has_reference(text: &str) -> bool {
    ["${", "{env:", "{file:"].iter().any(|start| text.contains(start))
}

fn is_credential_name(name: &str) -> bool {
    let name = name.to_uppercase();
    let words: Vec<_> =
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let is_credential_word = |word: &&str| {
        CREDENTIAL_WORDS.contains(word) || CREDENTIAL_SUFFIXES.iter().any(|suffix| word.ends_with(suffix))
    };
    words.iter().any(is_credential_word)
        && !words.last().is_some_and(|last| HARMLESS_LAST_WORDS.contains(last))
}

/// Returns whether `value` is a URL with a password or token, has a bearer token, or starts like a known
/// token.
fn contains_credential(value: &str) -> bool {
    let authority = value.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    let has_password = authority
        .and_then(|authority| authority.rsplit_once('@'))
        .is_some_and(|(user, _)| user.contains(':') || contains_credential(user));
    has_password
        || value.contains("Bearer ")
        || (value.len() >= 16 && TOKEN_PREFIXES.iter().any(|prefix| value.starts_with(prefix)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_detected_by_its_name_or_its_value() {
        for name in [
            "GITHUB_PERSONAL_ACCESS_TOKEN",
            "api_key",
            "apiKey",
            "PGPASSWORD",
            "GH_PAT",
            "AWS_SECRET_ACCESS_KEY",
        ] {
            assert!(is_credential(name, "x"), "{name}");
        }
        for name in ["PATH", "MAX_TOKENS", "AUTHOR", "KEY_FILE", "AUTH_URL", "KEYBOARD"] {
            assert!(!is_credential(name, "https://me@example.com/a:b"), "{name}");
        }
        assert!(is_credential("DATABASE_URL", "postgres://me:pw@example.com/db"));
        assert!(
            is_credential("GH", "${env:GITHUB_TOKEN}")
                && is_credential("REPO", "https://ghp_0123456789abcdef@example.com")
        );
        assert!(!is_credential("USE_AUTH", "False") && !is_credential("CERT", "${env:KEY_FILE}"));
    }

    #[test]
    fn only_a_bare_credential_can_be_brokered() {
        assert_eq!(["abc", "Bearer abc", "/no/such+file=", "{env:A}"].map(can_be_brokered), [true; 4]);
        let mixed =
            ["postgres://a:b@example.com", r#"{"X-Key": "a"}"#, "Authorization: Bearer a", "/etc/passwd"];
        assert_eq!(mixed.map(can_be_brokered), [false; 4]);
    }

    #[test]
    fn a_credential_in_the_arguments_is_found() {
        let find = |line: &str| find_in_arguments(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        assert_eq!(
            ["a --api-key x", "a --token=x", "a mysql://a:b@example.com"].map(find),
            [Some(2), Some(1), Some(1)]
        );
        assert_eq!(
            ["npx -y auth-server /data", "a --no-auth --port 1", "a --key-file /k"].map(find),
            [None; 3]
        );
    }
}
