//! Prints the aligned tables of the `ls` commands and of `top`, and formats the cells that they share.

use std::io;
use std::time::{Duration, SystemTime};

use super::print_line;
use sandboxd_model::Escaped;
use sandboxd_model::units::format_duration;

/// Returns the name to show for a caller: its login name if it has one, and otherwise `name`.
pub fn caller_name(name: &str, login: &str) -> String {
    if login.is_empty() { name } else { login }.into()
}

/// Returns the text of a cell that may be empty, which would shift the columns for a program such as awk.
pub fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.into()
}

/// Formats a measured size to one decimal, with the same units as the caps beside it, such as `1.5GiB`.
pub fn size(bytes: i64) -> String {
    let (mut value, mut unit) = (bytes as f64 / 1024.0, "KiB");
    for larger in ["MiB", "GiB", "TiB"] {
        if value >= 1023.95 {
            (value, unit) = (value / 1024.0, larger);
        }
    }
    format!("{}{unit}", (value * 10.0).round() / 10.0)
}

/// Formats the time remaining before `until`, or `-` if there is no such time or it has passed.
pub fn time_left(until: Option<prost_types::Timestamp>) -> String {
    let left = until.and_then(|time| SystemTime::try_from(time).ok()?.duration_since(SystemTime::now()).ok());
    left.map_or("-".into(), |left| format_duration(Duration::from_secs(left.as_secs())))
}

/// Prints a table. Control characters in the cells are escaped, because a cell may contain untrusted text.
pub fn print<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| Escaped(&cell).to_string()));
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        print_line(
            row.iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:width$}  "))
                .collect::<String>()
                .trim_end(),
        )
    })
}
