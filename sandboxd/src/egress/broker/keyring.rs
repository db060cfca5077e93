//! Keeps a caller's secrets in root's kernel keyring. That outlives the daemon, and is never written to a disk.

use linux_keyutils::{Key, KeyError, KeyPermissionsBuilder, KeyRing, KeyRingIdentifier, Permission};

use crate::model::{RunId, SecretValue};

pub fn put(run: &RunId, name: &str, value: &SecretValue) {
    let put = || {
        // A service does not possess what is in its user's keyring, so the key gets its rights somewhere else first.
        let own = KeyRing::from_special_id(KeyRingIdentifier::Thread, true)?;
        let key = own.add_key(&description(run, name), value.expose())?;
        let rights = KeyPermissionsBuilder::builder().posessor(Permission::ALL).user(Permission::ALL).build();
        let linked = key.set_perms(rights).and_then(|()| roots()?.link_key(key));
        own.unlink_key(key).and(linked)
    };
    if let Err(error) = put() {
        // An older value must not come back.
        remove(run, name);
        tracing::warn!(%run, secret = name, "the kernel's keyring refused it, so a restart will lose it: {error}");
    }
}

pub fn get(run: &RunId, name: &str) -> Option<SecretValue> {
    SecretValue::new(str::from_utf8(&find(run, name).and_then(|key| key.read_to_vec()).ok()?).ok()?).ok()
}

pub fn remove(run: &RunId, name: &str) {
    let _ = find(run, name).and_then(|key| key.invalidate());
}

fn find(run: &RunId, name: &str) -> Result<Key, KeyError> {
    roots()?.search(&description(run, name))
}

fn roots() -> Result<KeyRing, KeyError> {
    KeyRing::from_special_id(KeyRingIdentifier::User, true)
}

fn description(run: &RunId, name: &str) -> String {
    format!("sandboxd:{run}:{name}")
}
