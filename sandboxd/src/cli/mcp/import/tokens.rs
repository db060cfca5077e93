//! Guesses which values are credentials. A wrong yes costs a question, and a wrong no leaves a token in the config.

use super::references::has_reference;

const TELLING_WORDS: [&str; 8] =
    ["AUTH", "AUTHORIZATION", "COOKIE", "CREDENTIAL", "CREDENTIALS", "PASS", "PAT", "PWD"];
const TELLING_ENDINGS: [&str; 6] = ["KEY", "PASSPHRASE", "PASSWD", "PASSWORD", "SECRET", "TOKEN"];
/// A name that ends so is about a credential, and does not hold one.
const HARMLESS_ENDINGS: [&str; 8] = ["DIR", "FILE", "METHOD", "MODE", "PATH", "TYPE", "URI", "URL"];
const SWITCHES: [&str; 7] = ["", "0", "1", "false", "no", "true", "yes"];
const TOKEN_STARTS: [&str; 10] =
    ["AIza", "AKIA", "Bearer ", "eyJ", "ghp_", "github_pat_", "glpat-", "sk-", "sk_", "xox"];

pub fn is_token(name: &str, value: &str) -> bool {
    let is_switch = SWITCHES.iter().any(|switch| value.eq_ignore_ascii_case(switch));
    let refers_to_one = has_reference(value) && names_one(value);
    !is_switch && (names_one(name) || refers_to_one || holds_one(value))
}

/// A placeholder takes the place of the whole value, so it cannot serve for one that a server takes apart or opens.
pub fn can_be_brokered(value: &str) -> bool {
    let is_json = value.trim_start().starts_with('{') && value.contains('"');
    let is_file = value.starts_with('/') && std::path::Path::new(value).exists();
    !(is_json || is_file || value.contains("://") || value.find("Bearer ").is_some_and(|at| at > 0))
}

/// The position of an argument that seems to be one, or to hold one.
pub fn find_in_arguments(arguments: &[String]) -> Option<usize> {
    arguments.iter().enumerate().position(|(index, argument)| {
        let follows_option =
            index > 0 && arguments[index - 1].starts_with("--") && !arguments[index - 1].contains('=');
        holds_one(argument)
            || argument.split_once('=').is_some_and(|(name, value)| is_token(name, value))
            || (follows_option && !argument.starts_with('-') && names_one(&arguments[index - 1]))
    })
}

fn names_one(name: &str) -> bool {
    let name = name.to_uppercase();
    let words: Vec<_> =
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let tells =
        |word: &&str| TELLING_WORDS.contains(word) || TELLING_ENDINGS.iter().any(|end| word.ends_with(end));
    words.iter().any(tells) && !words.last().is_some_and(|last| HARMLESS_ENDINGS.contains(last))
}

fn holds_one(value: &str) -> bool {
    let authority = value.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    let has_password = authority
        .and_then(|authority| authority.rsplit_once('@'))
        .is_some_and(|(user, _)| user.contains(':') || holds_one(user));
    has_password
        || value.contains("Bearer ")
        || (value.len() >= 16 && TOKEN_STARTS.iter().any(|start| value.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_shows_by_its_name_or_its_value() {
        for name in [
            "GITHUB_PERSONAL_ACCESS_TOKEN",
            "api_key",
            "apiKey",
            "PGPASSWORD",
            "GH_PAT",
            "AWS_SECRET_ACCESS_KEY",
        ] {
            assert!(is_token(name, "x"), "{name}");
        }
        for name in ["PATH", "MAX_TOKENS", "AUTHOR", "KEY_FILE", "AUTH_URL", "KEYBOARD"] {
            assert!(!is_token(name, "https://me@example.com/a:b"), "{name}");
        }
        assert!(is_token("DATABASE_URL", "postgres://me:pw@example.com/db"));
        assert!(
            is_token("GH", "${env:GITHUB_TOKEN}")
                && is_token("REPO", "https://ghp_0123456789abcdef@example.com")
        );
        assert!(!is_token("USE_AUTH", "False") && !is_token("CERT", "${env:KEY_FILE}"));
    }

    #[test]
    fn only_a_value_that_is_all_credential_can_be_brokered() {
        assert_eq!(["abc", "Bearer abc", "/no/such+file=", "{env:A}"].map(can_be_brokered), [true; 4]);
        let mixed =
            ["postgres://a:b@example.com", r#"{"X-Key": "a"}"#, "Authorization: Bearer a", "/etc/passwd"];
        assert_eq!(mixed.map(can_be_brokered), [false; 4]);
    }

    #[test]
    fn one_among_the_arguments_is_found() {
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
