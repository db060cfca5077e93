//! Lists the images that a caller could have meant, for the error about an image that is mistyped, missing or
//! not granted. `run_images` and `images` add these lists to their errors.

use super::{Gate, image_rules};
use sandboxd_backend::image::{Images, not_found};
use sandboxd_config::DEFAULT_PROFILE;
use sandboxd_model::{BackendKind, Caller, Error, HOST_IMAGE, ImageName, Reason, Reference, closest_name};

/// The most images that an error lists.
const MAX_LISTED: usize = 10;
/// The most bytes that the names in a list may have together, so that the error stays within the API's limit.
const MAX_LIST_BYTES: usize = 300;

impl Gate {
    /// Adds to `error` the images on this host that the caller may use with `profile`. The caller learns
    /// nothing about any other image. An empty `profile` and an absent `backend` mean the defaults.
    pub(super) async fn add_usable_images(
        &self,
        error: Error,
        caller: &Caller,
        requested: &str,
        profile: &str,
        backend: Option<BackendKind>,
        is_for_build: bool,
    ) -> Error {
        let config = self.config.get();
        let profile = config.profiles.get(if profile.is_empty() { DEFAULT_PROFILE } else { profile });
        let Some(profile) = profile.filter(|profile| config.may_use(profile, caller)) else { return error };
        let backend = backend.unwrap_or(profile.backend);
        let is_usable = |name: &String| {
            (name != HOST_IMAGE || backend == BackendKind::Jail && !is_for_build)
                && image_rules::validate(name, backend, caller, profile).is_ok()
        };
        let is_found =
            |name: &String| name.parse().is_ok_and(|name| !image_rules::is_reserved(&name, profile));
        let (images, tenant) = (self.images.clone(), image_rules::own_tenant(caller));
        let read = move || {
            (names_of_each_image(&images, None), tenant.map(|own| names_of_each_image(&images, Some(&own))))
        };
        let (shared, own) = tokio::task::spawn_blocking(read).await.unwrap_or_default();
        let shared = shared.into_iter().filter_map(|names| names.into_iter().find(is_usable));
        let own = own.into_iter().flatten().filter_map(|names| names.into_iter().find(is_found));
        let Some(list) = list(shared.chain(own).collect(), requested) else { return error };
        Error { message: format!("{}; the images here that you can use are {list}", error.message), ..error }
    }
}

/// Returns the error for an image that is not among the names of `tenant`, or among the shared names.
pub fn not_stored(images: &Images, name: &Reference, tenant: Option<&str>) -> Error {
    let text = name.to_string();
    if text.strip_suffix(":latest") == Some(HOST_IMAGE) {
        let problem =
            format!("the image {HOST_IMAGE:?} is built in; only a stored image can be inspected or removed");
        return Error::new(Reason::ImageNotFound, problem);
    }
    match list(stored_names(images, tenant), &text) {
        Some(list) => Error::new(
            Reason::ImageNotFound,
            format!("there is no image {name}; the stored images are {list}"),
        ),
        None => not_found(name),
    }
}

/// Returns the names by which a request can ask for each image of `tenant`, or for each shared image, with
/// the shortest name first. A profile may grant one of an image's names and not the other.
fn names_of_each_image(images: &Images, tenant: Option<&str>) -> Vec<Vec<String>> {
    let installed = images.installed_names().into_iter().chain([HOST_IMAGE.into()]).map(|name| vec![name]);
    let stored = stored_names(images, tenant).into_iter().map(|name| {
        let word = name
            .strip_suffix(":latest")
            .filter(|word| matches!(word.parse(), Ok(ImageName::Local(_))) && !images.is_installed(word));
        word.map(String::from).into_iter().chain([name]).collect()
    });
    installed.filter(|_| tenant.is_none()).chain(stored).collect()
}

/// Returns the names of `tenant` in the library, or the shared ones. A failure to read it is only logged, so
/// that it does not replace the error that the names were for.
fn stored_names(images: &Images, tenant: Option<&str>) -> Vec<String> {
    let stored =
        images.library.list().inspect_err(|error| tracing::warn!("cannot list the images: {error:#}"));
    let links = stored.into_iter().flatten().map(|image| image.link);
    links.filter(|link| link.tenant.as_deref() == tenant).map(|link| link.name.to_string()).collect()
}

/// Quotes the names that are most like `requested`, the closest first, and counts the rest. Returns `None` if
/// there is no name to show.
fn list(mut names: Vec<String>, requested: &str) -> Option<String> {
    let (mut listed, mut bytes) = (Vec::new(), 0);
    while listed.len() < MAX_LISTED
        && let Some(closest) = closest_name(requested, names.iter().map(String::as_str)).map(String::from)
    {
        bytes += closest.len();
        if bytes > MAX_LIST_BYTES && !listed.is_empty() {
            break;
        }
        names.retain(|name| *name != closest);
        listed.push(format!("{closest:?}"));
    }
    let rest = if names.is_empty() { String::new() } else { format!(" and {} more", names.len()) };
    (!listed.is_empty()).then(|| listed.join(", ") + &rest)
}
