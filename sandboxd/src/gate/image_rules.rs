//! Decides which image a request gets, and what its Run takes from that.

use sandboxd_proto::DEFAULT_USER;

use super::fields;
use crate::config::Profile;
use crate::model::{BackendKind, Caller, Error, Image, ImageName, ImageRule, Reason, Result, RunSpec, clip};

const DEFAULT_WORKDIR: &str = "/workspace";

/// An empty `requested` means the profile's.
pub fn approve(
    requested: &str,
    backend: BackendKind,
    caller: &Caller,
    profile: &Profile,
) -> Result<ImageName> {
    let own = profile.image_for(backend);
    let name = match requested {
        "" => own.clone(),
        _ => requested.parse().map_err(|problem| Error::invalid("image", problem))?,
    };
    let own = ImageRule::Only(own);
    let rules = || [&own].into_iter().chain(profile.max_images.iter().flatten());
    // One word may stand for the stored `WORD:latest`.
    let meant = name.to_string().parse().map_or(name.clone(), ImageName::Reference);
    if let Some(pinned) = rules().find_map(|rule| rule.pin(&meant)) {
        return Ok(pinned);
    }
    let is_open = profile.max_images.is_none() && matches!(name, ImageName::Local(_));
    if caller.is_admin || is_open || rules().any(|rule| rule.covers(&name)) {
        return Ok(name);
    }
    let granted = clip(&rules().map(ToString::to_string).collect::<Vec<_>>().join(", "), 300);
    let problem =
        format!("the profile grants {granted}, and not {name}; ask the operator to add it to max.images");
    Err(Error::about(Reason::AboveProfileMax, "image", problem))
}

/// Fills in what the request and the profile have left open: from a stored image, and then from the built-in defaults.
pub fn settle(spec: &mut RunSpec, image: Option<Image>, fallback_user: &str) -> Result<()> {
    let user = if fallback_user.is_empty() { DEFAULT_USER } else { fallback_user };
    let (link, config) = image.map(|image| (image.link, image.config)).unzip();
    let (own, images) = (&mut spec.defaults, config.unwrap_or_default().defaults);
    for (value, images, built_in) in
        [(&mut own.user, images.user, user), (&mut own.workdir, images.workdir, DEFAULT_WORKDIR)]
    {
        if value.is_empty() {
            *value = if images.is_empty() { built_in.into() } else { images };
        }
    }
    own.env = images.env.into_iter().chain(std::mem::take(&mut own.env)).collect();
    spec.stored_image = link;
    fields::name("defaults.user", &own.user)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn decide(keys: &str, requested: &str, is_admin: bool) -> Result<String, Reason> {
        let config = Config::parse(format!("[profiles.a]\n{keys}").as_bytes()).unwrap();
        let caller = Caller { is_admin, ..Caller::default() };
        let approved = approve(requested, BackendKind::Jail, &caller, &config.profiles["a"]);
        approved.map(|name| name.to_string()).map_err(|error| error.reason)
    }

    #[test]
    fn with_no_list_a_caller_may_use_local_names_but_pull_nothing() {
        assert_eq!(decide("", "tools", false).unwrap(), "tools");
        assert_eq!(decide("", "tools:1", false), Err(Reason::AboveProfileMax));
        assert_eq!(decide("", "docker.io/library/tools:1", true).unwrap(), "tools:1");
    }

    #[test]
    fn a_list_leaves_only_itself_and_the_profiles_own_image() {
        for keys in ["max.images = []", "max.images = ['example.com/*']"] {
            assert_eq!(decide(keys, "", false).unwrap(), "host");
            assert_eq!(decide(keys, "tools", false), Err(Reason::AboveProfileMax));
        }
        assert!(decide("max.images = ['example.com/*']", "example.com/a", false).is_ok());
    }

    #[test]
    fn one_word_does_not_get_round_a_pin() {
        let pinned = format!("a:latest@sha256:{}", "1".repeat(64));
        assert_eq!(decide(&format!("image = '{pinned}'"), "a", false).unwrap(), pinned);
    }

    #[test]
    fn a_pinned_tag_means_its_digest_for_everyone() {
        let pinned = format!("a:1@sha256:{}", "1".repeat(64));
        for keys in [format!("image = '{pinned}'"), format!("max.images = ['a:*', '{pinned}']")] {
            for is_admin in [false, true] {
                assert_eq!(decide(&keys, "a:1", is_admin).unwrap(), pinned);
            }
        }
    }
}
