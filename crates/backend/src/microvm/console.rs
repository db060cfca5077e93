//! Extracts the lines of a microVM's console that may explain why it was lost.
//!
//! The VMM supervisor writes the console to a file, which `vmm` reads. The guest controls the text, so it is
//! untrusted.

use std::time::Duration;

use sandboxd_model::clip;

/// How long to wait for a dying VMM's last lines to reach the console file.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The most that the VMM supervisor writes to the console file.
pub const MAX_BYTES: u64 = 16 << 10;

const MAX_LINES: usize = 5;
const MAX_LINE_CHARS: usize = 160;

/// Whether Firecracker, or the guest's kernel, has logged that a request to the Run's disk failed. A guest
/// that forges such a line only ends its own Run.
pub fn reports_failed_write(console: &[u8]) -> bool {
    let text = String::from_utf8_lossy(console);
    text.contains("Failed to execute Out virtio block request") || text.contains("I/O error, dev vdb,")
}

/// Returns the console's last lines, and any kernel panic, joined on one line with control characters
/// escaped.
pub fn last_lines(console: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(console);
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let (earlier, last) = lines.split_at(lines.len().saturating_sub(MAX_LINES));
    // The reason for a panic is printed before a long trace, so it may not be among the last lines.
    let panic = earlier.iter().rfind(|line| line.contains("Kernel panic"));
    let shown: Vec<_> = panic.into_iter().chain(last).map(|line| clip(line, MAX_LINE_CHARS)).collect();
    (!shown.is_empty()).then(|| format!("its console's last lines: {}", shown.join(" | ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_shown_however_long_its_trace() {
        let console = format!("boot\r\nKernel panic - why\r\n{}\r\n\x1b[2J\n", "trace\r\n".repeat(50));
        assert_eq!(
            last_lines(console.as_bytes()).unwrap(),
            r"its console's last lines: Kernel panic - why | trace | trace | trace | trace | \u{1b}[2J"
        );
    }

    #[test]
    fn a_blank_console_says_nothing_and_a_long_line_is_cut() {
        assert_eq!(last_lines(b"\r\n \n"), None);
        assert!(last_lines(&[b'x'; 9000]).unwrap().len() < 200);
    }
}
