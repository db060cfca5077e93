//! Parses and formats sizes and durations, as they are written in the config, on the command line and in
//! messages.

use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

const UNITS: [(&str, u64); 4] = [("T", TIB), ("G", GIB), ("M", MIB), ("K", KIB)];

/// Parses a size. All units are binary: `256M`, `256m`, `256MB` and `256MiB` are the same. A bare number is
/// bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let malformed = || format!("{text:?} is not a size; write one such as 512MiB or 2G");
    let trimmed = text.trim();
    let (number, unit) =
        trimmed.split_at(trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len()));
    let unit = unit.trim().to_ascii_uppercase();
    let named =
        UNITS.iter().find(|(letter, _)| matches!(unit.strip_prefix(letter), Some("" | "B" | "I" | "IB")));
    let factor = named.map(|(_, factor)| *factor).or(matches!(&unit[..], "" | "B").then_some(1));
    let bytes = number.parse::<f64>().map_err(|_| malformed())? * factor.ok_or_else(malformed)? as f64;
    if bytes >= i64::MAX as f64 { Err(format!("{text:?} is too large")) } else { Ok(bytes as u64) }
}

/// Formats a size without rounding, so that a value just over a limit never looks the same as the limit.
pub fn format_size(bytes: u64) -> String {
    match UNITS.iter().find(|(_, factor)| bytes > 0 && bytes.is_multiple_of(*factor)) {
        Some((letter, factor)) => format!("{}{letter}iB", bytes / factor),
        None => format!("{bytes} bytes"),
    }
}

/// Parses a duration such as `500ms` or `1h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text.trim()).ok())
        .ok_or_else(|| format!("{text:?} is not a duration; write one such as 500ms, 30s or 1h"))
}

pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds if seconds >= 86_400 && seconds.is_multiple_of(3600) => format!("{}h", seconds / 3600),
        _ => humantime::format_duration(duration).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in ["256M", "256m", "256MB", "256MiB", " 256 mib ", "256Mi", "0.25G", "268435456"] {
            assert_eq!(parse_size(text), Ok(256 * MIB), "{text}");
        }
        for text in ["", "M", "-1G", "1X", "1e3", "1.2.3M", "99999999999T", "12 M B"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_takes_a_unit_or_is_seconds() {
        for text in ["90", "90s", "1m30s", "1m 30s", "1.5m", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "-5s", "-5", "soon", "nan", "inf"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_formatted_size_reads_back(kibibytes in 1..1u64 << 36) {
            prop_assert_eq!(parse_size(&format_size(kibibytes * KIB)), Ok(kibibytes * KIB));
        }
    }
}
