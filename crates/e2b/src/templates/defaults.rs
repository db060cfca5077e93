//! Chooses the image of the built-in templates, which the SDKs use when a program names no template.

use std::time::{Duration, Instant};

use sandboxd_model::{BASE_IMAGE, HOST_IMAGE};
use sandboxd_proto::v1::CreateRunRequest;
use tokio::sync::Mutex;

use super::catalog;
use crate::error::{Error, Result};
use crate::key::Key;

pub const NAMES: [&str; 2] = ["base", "code-interpreter-v1"];
/// The image that `images/e2b/Dockerfile` builds. The daemon never pulls a name of one word for a Run.
pub const IMAGE: &str = "e2b";
/// The answers take several RPCs, so they are reused for this long.
const MAX_AGE: Duration = Duration::from_secs(3);

/// The recent answers of the functions below, for one key.
#[derive(Default)]
pub struct Cache {
    has_image: CachedFlag,
    is_replaced: CachedFlag,
    may_build: CachedFlag,
}

/// The latest answer to a yes-or-no question, and when it was given.
#[derive(Default)]
struct CachedFlag(Mutex<Option<(Instant, bool)>>);

impl CachedFlag {
    async fn get(&self, ask: impl Future<Output = Result<bool>>) -> Result<bool> {
        let mut last = self.0.lock().await;
        if let Some((_, answer)) = last.filter(|(time, _)| time.elapsed() < MAX_AGE) {
            return Ok(answer);
        }
        Ok(last.insert((Instant::now(), ask.await?)).1)
    }
}

/// Whether the built-in templates are [`IMAGE`]. Otherwise they are the profile's image.
pub async fn has_image(key: &Key) -> Result<bool> {
    let ask = async {
        // An image that the operator has chosen for the profile comes first.
        let image = key.read_profile().await?.image;
        Ok([HOST_IMAGE, BASE_IMAGE].contains(&image.as_str()) && is_image_usable(key).await?)
    };
    key.templates.defaults.has_image.get(ask).await
}

/// Whether the key has built a template with the name of a built-in one.
pub async fn is_replaced(key: &Key) -> Result<bool> {
    let ask = async { Ok(catalog::versions(key).await?.iter().any(|it| NAMES.contains(&it.name.as_str()))) };
    key.templates.defaults.is_replaced.get(ask).await
}

/// Makes the next call of [`is_replaced`] ask the daemon.
pub async fn forget_templates(key: &Key) {
    *key.templates.defaults.is_replaced.0.lock().await = None;
}

pub async fn may_build(key: &Key) -> Result<bool> {
    let ask = async {
        let profile = key.read_profile().await?;
        Ok(profile.root_allowed && (profile.allow_build || key.is_admin))
    };
    key.templates.defaults.may_build.get(ask).await
}

/// Asks with a dry run, because an ordinary caller may not inspect a shared image.
pub async fn is_image_usable(key: &Key) -> Result<bool> {
    let (profile, image) = (key.profile.clone(), IMAGE.into());
    let request = CreateRunRequest { profile, image, dry_run: true, ..Default::default() };
    match key.client.runs().create_run(request).await.map_err(Error::from) {
        Ok(_) => Ok(true),
        Err(error) => match error.reason.as_str() {
            "IMAGE_NOT_FOUND" | "ABOVE_PROFILE_MAX" | "INVALID_FIELD" => Ok(false),
            // The policy has judged a request without labels, and may well allow the real one.
            "POLICY_DENIED" | "POLICY_FAILED" | "APPROVAL_REQUIRED" => Ok(true),
            _ => Err(error),
        },
    }
}
