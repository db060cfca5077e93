//! Converts a remote server into an entry with `url`. Its tokens become secrets that are bound to its host.

use url::Url;

use super::convert::Converter;
use super::entry::Draft;
use super::expander::Expander;
use super::secret::{Credential, Place};
use super::settings::{OAuthSettings, RemoteServer};
use crate::cli::credentials::{has_reference, is_credential};
use sandboxd_model::address::is_loopback;
use sandboxd_model::{Host, SecretScope};

/// Clients' configs often repeat these headers, which sandboxd sets itself.
const OWN_HEADERS: [&str; 3] = ["accept", "content-type", "mcp-protocol-version"];

impl Converter<'_> {
    pub(super) fn convert_remote(&self, server: RemoteServer, expander: &Expander) -> Result<Draft, String> {
        let url = expander.expand_or_explain(&server.url, "its URL")?;
        let parsed = Url::parse(&url).map_err(|error| format!("its URL is not valid ({error})"))?;
        let host = secret_host(&parsed).ok_or("its URL has no host")?;
        if self.is_config_world_readable
            && parsed.query_pairs().any(|(name, value)| is_credential(&name, &value))
        {
            return Err("its URL seems to hold a credential, and every user can read sandboxd's config; \
                        `chmod o-r` that file, or send the credential in a header"
                .into());
        }
        let sends_users_values =
            server.headers.values().chain([&server.url]).any(|it| has_reference(&expander.with_braces(it)));
        let mut draft = Draft { sends_users_values, ..Draft::default() };
        draft.entry.url = Some(url);
        draft.notes.push(format!("it is remote, at {host}"));

        let mut has_authorization = false;
        for (name, original) in server.headers {
            let lower_name = name.to_ascii_lowercase();
            let (marked, value) = (expander.with_braces(&original), expander.expand(&original));
            has_authorization |= lower_name == "authorization";
            if OWN_HEADERS.contains(&&lower_name[..]) {
                continue;
            } else if self.args.plain.contains(&name)
                || !(SecretScope::default().has_header(&lower_name) || is_credential(&name, &marked))
            {
                let value = expander.expand_or_explain(&original, &format!("its header {name}"))?;
                draft.entry.headers.insert(name, value);
                continue;
            }
            // The scheme, such as `Bearer`, is not a part of the secret.
            let is_scheme = |word: &&str| word.chars().all(|c| c.is_ascii_alphabetic() || c == '-');
            let scheme = value.as_ref().unwrap_or(&marked).split_once(' ').map(|(first, _)| first);
            let prefix = scheme.filter(is_scheme).map_or(String::new(), |scheme| format!("{scheme} "));
            let value = value.map(|value| value[prefix.len()..].trim().to_owned());
            let place = Place::Header { name, prefix, host: host.clone() };
            draft.credentials.push(Credential { place, value, original });
        }
        // An entry that sends its own Authorization header never logs in.
        if !has_authorization {
            convert_oauth(server.oauth, host, expander, &mut draft)?;
        }
        Ok(draft)
    }
}

fn convert_oauth(
    oauth: OAuthSettings,
    host: String,
    expander: &Expander,
    draft: &mut Draft,
) -> Result<(), String> {
    let OAuthSettings { client_id, client_secret, client_metadata_url, issuer, token_url, scopes } = oauth;
    if let Some(original) = client_secret {
        let token_host = token_url.or(issuer.clone()).and_then(|url| secret_host(&url.parse().ok()?));
        let place = Place::ClientSecret { host: token_host.unwrap_or(host) };
        draft.credentials.push(Credential { place, value: expander.expand(&original), original });
    }
    for (key, text) in
        [("client_id", client_id), ("client_metadata_url", client_metadata_url), ("issuer", issuer)]
    {
        if let Some(text) = text {
            draft
                .entry
                .oauth
                .insert(key.into(), expander.expand_or_explain(&text, &format!("its {key}"))?.into());
        }
    }
    draft.entry.oauth.extend((!scopes.is_empty()).then(|| ("scopes".into(), scopes.into())));
    Ok(())
}

/// Returns the URL's host and port, as a secret's `hosts` spells them.
fn secret_host(url: &Url) -> Option<String> {
    let host = if is_on_this_host(url) { "localhost" } else { url.host_str()? };
    Some(format!("{host}:{}", url.port_or_known_default()?))
}

pub fn is_on_this_host(url: &Url) -> bool {
    match url.host_str().and_then(Host::from_authority) {
        Some(Host::Address(address)) => is_loopback(address),
        Some(Host::Name(name)) => name.as_str() == "localhost",
        None => false,
    }
}
