//! Decides which image a request may use, which defaults its Run takes from that image, and who may make
//! images. These are pure functions, which `run_rules` and the handlers for images apply.

use sandboxd_proto::DEFAULT_USER;

use super::fields;
use sandboxd_config::Profile;
use sandboxd_model::{
    BackendKind, Caller, Error, Image, ImageLease, ImageName, ImageRule, Reason, Reference, Result, RunSpec,
    clip,
};

const DEFAULT_WORKDIR: &str = "/workspace";

/// Returns the image to use, if the profile grants it. An empty `requested` means the profile's image.
pub fn validate(
    requested: &str,
    backend: BackendKind,
    caller: &Caller,
    profile: &Profile,
) -> Result<ImageName> {
    let profile_image = profile.image_for(backend);
    let name = match requested {
        "" => profile_image.clone(),
        _ => requested.parse().map_err(|problem| Error::invalid("image", problem))?,
    };
    let profile_rule = ImageRule::Only(profile_image);
    let rules = || [&profile_rule].into_iter().chain(profile.max_images.iter().flatten());
    // A one-word name can refer to the stored image `WORD:latest`, so a rule that pins that tag to a digest
    // applies to the one-word name too.
    let reference = as_reference(&name);
    if let Some(pinned) = rules().find_map(|rule| rule.pin(&reference)) {
        return Ok(pinned);
    }
    let is_unrestricted = profile.max_images.is_none() && matches!(name, ImageName::Local(_));
    if caller.is_admin || is_unrestricted || rules().any(|rule| rule.covers(&name)) {
        return Ok(name);
    }
    let granted = clip(&rules().map(ToString::to_string).collect::<Vec<_>>().join(", "), 300);
    let problem =
        format!("the profile grants {granted}, and not {name}; ask the operator to add it to max.images");
    Err(Error::for_field(Reason::AboveProfileMax, "image", problem))
}

/// Returns the tenant whose names the caller builds under and finds first. An admin has only the shared
/// names, so that no ordinary caller can choose the image of an admin's Run.
pub fn own_tenant(caller: &Caller) -> Option<String> {
    (!caller.is_admin).then(|| caller.tenant.clone())
}

/// Whether the operator has decided what `name` means in this profile, because it is the profile's image or
/// is pinned. A tenant's image is never found under such a name.
pub fn is_reserved(name: &Reference, profile: &Profile) -> bool {
    let is_pin = |rule: &&ImageRule| matches!(rule, ImageRule::Only(ImageName::Reference(only)) if only.digest.is_some());
    let profile_rule = profile.image.as_ref().map(|image| ImageRule::Only(as_reference(image)));
    let name = ImageName::Reference(name.clone());
    let mut rules = profile_rule.iter().chain(profile.max_images.iter().flatten().filter(is_pin));
    rules.any(|rule| rule.covers(&name) || rule.pin(&name).is_some())
}

/// Fails unless the caller may make images with the profile `name`.
pub fn check_may_build(caller: &Caller, name: &str, profile: &Profile) -> Result<()> {
    if !profile.allow_build && !caller.is_admin {
        let problem = format!(
            "only admins can make images with the profile {name}; ask the operator to set allow_build there"
        );
        return Err(Error::for_field(Reason::BuildNotAllowed, "profile", problem));
    }
    check_allows_root(profile.allow_root)
}

/// Fails unless root is allowed. COPY, a commit and an export act on every file, whichever user RUN has.
pub fn check_allows_root(allow_root: bool) -> Result<()> {
    let problem = "making an image reads and writes root's files, and the profile has `allow_root = false`; \
                   use another profile";
    allow_root.then_some(()).ok_or_else(|| Error::new(Reason::RootForbidden, problem))
}

/// Turns a one-word name into the reference `WORD:latest`, if that is valid.
fn as_reference(name: &ImageName) -> ImageName {
    name.to_string().parse().map_or(name.clone(), ImageName::Reference)
}

/// Fills in the defaults that neither the request nor the profile has set. It takes them from the stored
/// image if possible, and otherwise from `fallback_user` and the built-in defaults. The result keeps the
/// image from being evicted, and should live until the Run exists.
pub fn apply_defaults(spec: &mut RunSpec, image: Option<Image>, fallback_user: &str) -> Result<ImageLease> {
    let lease = image.as_ref().and_then(|image| image.lease.clone());
    let user = if fallback_user.is_empty() { DEFAULT_USER } else { fallback_user };
    let (link, config) = image.map(|image| (image.link, image.config)).unzip();
    let (defaults, from_image) = (&mut spec.defaults, config.unwrap_or_default().defaults);
    for (value, image_value, built_in) in [
        (&mut defaults.user, from_image.user, user),
        (&mut defaults.workdir, from_image.workdir, DEFAULT_WORKDIR),
    ] {
        if value.is_empty() {
            *value = if image_value.is_empty() { built_in.into() } else { image_value };
        }
    }
    spec.image_trust_variables
        .extend(super::secret_rules::keep_image_trust(&from_image.env, &mut defaults.env));
    defaults.env = from_image.env.into_iter().chain(std::mem::take(&mut defaults.env)).collect();
    spec.stored_image = link;
    fields::name("defaults.user", &defaults.user).map(|()| lease)
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandboxd_config::Config;

    fn decide(keys: &str, requested: &str, is_admin: bool) -> Result<String, Reason> {
        let config = Config::parse(format!("[profiles.a]\n{keys}").as_bytes()).unwrap();
        let caller = Caller { is_admin, ..Caller::default() };
        let validated = validate(requested, BackendKind::Jail, &caller, &config.profiles["a"]);
        validated.map(|name| name.to_string()).map_err(|error| error.reason)
    }

    #[test]
    fn with_no_list_a_caller_may_use_local_names_but_pull_nothing() {
        assert_eq!(decide("", "tools", false).unwrap(), "tools");
        assert_eq!(decide("", "tools:1", false), Err(Reason::AboveProfileMax));
        assert_eq!(decide("", "docker.io/library/tools:1", true).unwrap(), "tools:1");
    }

    #[test]
    fn a_list_allows_only_its_entries_and_the_profiles_image() {
        for keys in ["max.images = []", "max.images = ['example.com/*']"] {
            assert_eq!(decide(keys, "", false).unwrap(), "host");
            assert_eq!(decide(keys, "tools", false), Err(Reason::AboveProfileMax));
        }
        assert!(decide("max.images = ['example.com/*']", "example.com/a", false).is_ok());
    }

    #[test]
    fn only_the_profiles_image_and_its_pins_are_reserved() {
        let digest = format!("sha256:{}", "1".repeat(64));
        let keys = format!("[profiles.a]\nimage = 'tools'\nmax.images = ['a:*', 'b:1', 'a:1@{digest}']");
        let config = Config::parse(keys.as_bytes()).unwrap();
        let is_reserved = |name: &str| is_reserved(&name.parse().unwrap(), &config.profiles["a"]);
        for name in ["tools", "docker.io/library/tools:latest", "a:1", &format!("a@{digest}")] {
            assert!(is_reserved(name), "{name}");
        }
        for name in ["tools:2", "a:2", "b:1"] {
            assert!(!is_reserved(name), "{name}");
        }
    }

    #[test]
    fn a_one_word_name_does_not_bypass_a_pin() {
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
