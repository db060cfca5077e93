//! Keeps the tests that use up the machine apart from those whose Run or call has seconds to live.
//! Each holds its turn from its first line.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static MACHINE: RwLock<()> = RwLock::const_new(());

pub async fn turn_for_heavy_load() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write().await
}

pub async fn turn_for_short_limits() -> RwLockReadGuard<'static, ()> {
    MACHINE.read().await
}
