//! Stores caller-supplied secrets in root's kernel keyring, which outlives the daemon and is never written to
//! disk. The vault uses it to restore a Run's secrets after a daemon restart.

use linux_keyutils::{Key, KeyError, KeyPermissionsBuilder, KeyRing, KeyRingIdentifier, Permission};

use sandboxd_model::{RunId, SecretValue};

/// Stores a value. A failure is only logged, because the value still works until the daemon restarts.
pub fn put(run: &RunId, name: &str, value: &SecretValue) {
    let put = || {
        // A service does not "possess" the keys in its user keyring, so it could not set their permissions
        // there. The key is therefore created in the thread keyring, and linked afterwards.
        let thread_keyring = KeyRing::from_special_id(KeyRingIdentifier::Thread, true)?;
        let key = thread_keyring.add_key(&description(run, name), value.expose())?;
        let permissions =
            KeyPermissionsBuilder::builder().posessor(Permission::ALL).user(Permission::ALL).build();
        let linked = key.set_perms(permissions).and_then(|()| user_keyring()?.link_key(key));
        thread_keyring.unlink_key(key).and(linked)
    };
    if let Err(error) = put() {
        // Remove any older value, so that a restart does not restore it.
        remove(run, name);
        tracing::warn!(%run, secret = name, "the kernel keyring refused the secret, so a restart will lose it: {error}");
    }
}

pub fn get(run: &RunId, name: &str) -> Option<SecretValue> {
    SecretValue::new(str::from_utf8(&find(run, name).and_then(|key| key.read_to_vec()).ok()?).ok()?).ok()
}

pub fn remove(run: &RunId, name: &str) {
    let _ = find(run, name).and_then(|key| key.invalidate());
}

fn find(run: &RunId, name: &str) -> Result<Key, KeyError> {
    user_keyring()?.search(&description(run, name))
}

fn user_keyring() -> Result<KeyRing, KeyError> {
    KeyRing::from_special_id(KeyRingIdentifier::User, true)
}

fn description(run: &RunId, name: &str) -> String {
    format!("sandboxd:{run}:{name}")
}
