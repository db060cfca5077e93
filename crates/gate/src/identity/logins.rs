//! Looks up the login names of local callers, which the API shows to people. Stored records always name a
//! local caller as `uid:N`.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use nix::unistd::{Uid, User};

use sandboxd_model::lock;

/// How long a name is cached. A lookup may query a directory server, so a listing must not do one for each
/// row.
const CACHE_TTL: Duration = Duration::from_secs(30);

type Cache = HashMap<u32, (Instant, String)>;

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

/// Returns the login name of the caller or tenant `uid:N`. It is empty for a remote caller or tenant, and for
/// a uid that has no name.
pub fn login_name(name: &str) -> String {
    let Some(uid) = name.strip_prefix("uid:").and_then(|uid| uid.parse::<u32>().ok()) else {
        return String::new();
    };
    let is_fresh = |time: &Instant| time.elapsed() < CACHE_TTL;
    if let Some((_, login)) = lock(&CACHE).get(&uid).filter(|(time, _)| is_fresh(time)) {
        return login.clone();
    }
    let login = User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name);
    // A name that contains `/` or `:`, or that is a number, could be mistaken for a remote caller or another
    // uid.
    let is_unambiguous = |login: &String| !login.contains(['/', ':']) && login.parse::<u32>().is_err();
    let login = login.filter(is_unambiguous).unwrap_or_default();
    let mut cache = lock(&CACHE);
    cache.retain(|_, (time, _)| is_fresh(time));
    cache.insert(uid, (Instant::now(), login.clone()));
    login
}
