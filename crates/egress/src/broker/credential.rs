//! Replaces a placeholder with its secret in the value of one credential header. `substitution.rs` calls it.
//!
//! The placeholder must be the whole credential. Otherwise a Run could pad it, so that a server that echoes a
//! truncated header would cut the secret in two. The mask does not recognize a part of a secret.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::patterns::BasicCredentials;
use sandboxd_model::{Secret, TEMPLATE_SLOT, split_scheme};

/// The maximum length of the user name or password that accompanies a secret in Basic authentication.
pub const MAX_COMPANION_BYTES: usize = 64;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns whether a header's value contains the placeholder, either literally or inside Basic credentials.
pub fn contains_placeholder(value: &[u8], secret: &Secret) -> bool {
    let text = String::from_utf8_lossy(value);
    text.contains(&secret.placeholder)
        || decode_basic(&text).is_some_and(|pair| pair.contains(&secret.placeholder))
}

/// Returns the header's new value, with the Basic credentials in it if there are any. Returns `None` if no
/// placeholder is a whole credential in `text`. `secrets` lists the secrets that this header may carry, each
/// with its value.
pub fn substitute(
    header: &str,
    text: &str,
    secrets: &[(&Secret, &str)],
) -> Option<(String, Option<BasicCredentials>)> {
    let text = text.trim_matches([' ', '\t']);
    let value_for =
        |part: &str| secrets.iter().find(|(secret, _)| secret.placeholder == part).map(|(_, value)| *value);

    for (secret, value) in secrets {
        let mut templates = secret.scope.templates(header);
        if let Some(template) =
            templates.find(|form| form.replace(TEMPLATE_SLOT, &secret.placeholder) == text)
        {
            return Some((template.replace(TEMPLATE_SLOT, value), None));
        }
    }
    if let Some(value) = value_for(text) {
        return Some((value.into(), None));
    }
    let (scheme, credential) = split_scheme(text)?;
    if let Some(value) = value_for(credential) {
        return Some((format!("{scheme} {value}"), None));
    }

    let pair = decode_basic(text)?;
    let parts: Vec<_> = pair.splitn(2, ':').collect();
    let is_valid_companion =
        |part: &str| part.len() <= MAX_COMPANION_BYTES && !part.contains(char::is_control);
    if !parts.iter().any(|part| value_for(part).is_some()) {
        return None;
    }
    let substituted = parts.iter().map(|&part| value_for(part).or(is_valid_companion(part).then_some(part)));
    let token = BASE64.encode(substituted.collect::<Option<Vec<_>>>()?.join(":"));
    let chosen_user_bytes = if value_for(parts[0]).is_some() { 0 } else { parts[0].len() };
    Some((format!("Basic {token}"), Some(BasicCredentials { token, chosen_user_bytes })))
}

fn decode_basic(text: &str) -> Option<String> {
    let (_, token) = split_scheme(text.trim()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64.decode(token).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandboxd_model::SecretScope;

    fn substituted(text: &str) -> Option<String> {
        let scope =
            SecretScope { headers: vec!["authorization: Custom key={}".into()], ..Default::default() };
        let secret = Secret { name: "A".into(), placeholder: "@".into(), scope, is_caller_supplied: true };
        substitute("authorization", text, &[(&secret, "value")]).map(|(text, _)| text)
    }

    fn basic(pair: &str) -> String {
        format!("Basic {}", BASE64.encode(pair))
    }

    #[test]
    fn a_whole_credential_is_swapped_and_extra_spaces_are_dropped() {
        for (text, expected) in [
            (" @ ", "value"),
            ("Bearer      @", "Bearer value"),
            ("token @", "token value"),
            ("Basic @", "Basic value"),
            ("Custom key=@", "Custom key=value"),
            (&basic("me:@"), &basic("me:value")),
            (&basic("@:"), &basic("value:")),
            (&basic("@"), &basic("value")),
        ] {
            assert_eq!(substituted(text).as_deref(), Some(expected), "{text}");
        }
    }

    #[test]
    fn nothing_else_is_swapped() {
        let long = "u".repeat(MAX_COMPANION_BYTES + 1);
        let pairs =
            ["me:-@", "me:@-", "me:x:@", "m\ne:@", &format!("{long}:@"), &format!("@:{long}")].map(basic);
        let texts = ["-@", "@-", "@@", "@ @", "Padding @", "Bearer -@", "Bearer Bearer @", "Custom  key=@"];
        for text in pairs.iter().map(String::as_str).chain(texts) {
            assert_eq!(substituted(text), None, "{text}");
        }
    }
}
