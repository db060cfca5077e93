//! The progress bar of `cp` and of the `image` commands. It is drawn on stderr, and only on a terminal.

use std::sync::Mutex;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};

use sandboxd_model::lock;

/// The most recent bar, which a notice must not be printed into.
static LATEST: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Creates a progress bar, or a spinner if the length is unknown. It disappears when it is dropped.
pub fn bar(length: Option<u64>) -> Result<ProgressBar> {
    let shape = if length.is_some() { "{wide_bar} {bytes} of {total_bytes}" } else { "{spinner} {bytes}" };
    let style = ProgressStyle::with_template(&format!("{shape}, {{bytes_per_sec}}"))?;
    let bar = ProgressBar::new(length.unwrap_or(u64::MAX)).with_style(style);
    *lock(&LATEST) = Some(bar.downgrade());
    Ok(bar)
}

/// Hides the bar, if one is shown, while `print` writes to the terminal.
pub fn hide_during(print: &dyn Fn()) {
    let shown = lock(&LATEST).as_ref().and_then(WeakProgressBar::upgrade);
    match shown {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}
