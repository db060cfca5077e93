//! A lock that keeps tests that load the whole machine from running beside tests that rely on a timeout of a
//! few seconds. A test of either kind takes the lock in its first line, and holds it until it ends.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static MACHINE: RwLock<()> = RwLock::const_new(());

/// Takes the lock exclusively, for a test that loads the whole machine.
pub async fn lock_for_heavy_load() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write().await
}

/// Takes the lock in shared mode, for a test whose Run or call would time out on a busy machine.
pub async fn lock_for_short_timeouts() -> RwLockReadGuard<'static, ()> {
    MACHINE.read().await
}
