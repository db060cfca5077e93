//! Reads the size of the user's terminal, and switches it to raw mode for `exec -it` and `run -it`.

use std::io::{self, IsTerminal};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use sandboxd_proto::v1::TerminalSize;

/// Returns the terminal's size, or 24 rows by 80 columns if there is no terminal.
pub fn size() -> TerminalSize {
    match tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() }
        }
        _ => TerminalSize { rows: 24, columns: 80 },
    }
}

/// A guard that keeps the terminal in raw mode, so that every key reaches the call unchanged. It restores the
/// original settings when it is dropped, and does nothing if stdin is not a terminal.
pub struct RawMode(Option<Termios>);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self(None));
        }
        let original = tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(Some(original)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(original) = &self.0 {
            // Discard unread input. The Run may have made the terminal send a reply, which the user's shell
            // would otherwise read as typed input.
            let _ = tcsetattr(io::stdin(), OptionalActions::Flush, original);
        }
    }
}
