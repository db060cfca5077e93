//! Checks and normalizes the expanded arguments of instructions: paths, ports, signals and platforms.

use sandboxd_model::clip;
use sandboxd_parsers::image::config::ARCHITECTURE;

const MAX_PATH_BYTES: usize = 4095;
const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT RTMAX RTMIN \
                       SEGV STKFLT STOP SYS TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ";

/// Resolves `path` against `workdir`, without looking at any file. The result has no `.`, `..` or final
/// slash.
pub fn absolute_path(workdir: &str, path: &str) -> Result<String, String> {
    let start = if path.starts_with('/') { "" } else { workdir };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    let joined = format!("/{}", parts.join("/"));
    if joined.len() > MAX_PATH_BYTES { Err("the path is too long".into()) } else { Ok(joined) }
}

/// Returns the ports of `[[ADDRESS:]HOST_PORT:]PORT[-PORT][/PROTOCOL]`, each as `PORT/PROTOCOL`.
pub fn ports(text: &str) -> Result<Vec<String>, String> {
    let last = text.rsplit(':').next().unwrap_or(text);
    let (range, protocol) = last.split_once('/').unwrap_or((last, ""));
    let protocol = if protocol.is_empty() { "tcp".into() } else { protocol.to_lowercase() };
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    match (first.parse::<u16>(), last.parse::<u16>()) {
        (Ok(first), Ok(last)) if first <= last && ["tcp", "udp", "sctp"].contains(&&protocol[..]) => {
            Ok((first..=last).map(|port| format!("{port}/{protocol}")).collect())
        }
        _ => Err(format!("\"{}\" is not a port; write 80, 53/udp or 8000-8010", clip(text, 100))),
    }
}

pub fn check_signal(text: &str) -> Result<(), String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let number = name.strip_prefix("RTMIN+").or(name.strip_prefix("RTMAX-")).unwrap_or(text);
    match matches!(number.parse::<u8>(), Ok(1..=64)) || SIGNALS.split(' ').any(|known| known == name) {
        true => Ok(()),
        false => Err(format!("\"{}\" is not a signal", clip(text, 100))),
    }
}

/// Refuses a platform other than the host's. Either the system or the architecture may be left out.
pub fn check_platform(text: &str) -> Result<(), String> {
    let aliases = if ARCHITECTURE == "arm64" { ["aarch64", "arm64/v8"] } else { ["x86_64", "amd64/v1"] };
    let lower = text.to_ascii_lowercase();
    let architecture = lower.strip_prefix("linux/").unwrap_or(&lower);
    match lower == "linux" || architecture == ARCHITECTURE || aliases.contains(&architecture) {
        true => Ok(()),
        false => Err(format!(
            "the platform \"{}\" is not supported; this host builds only for linux/{ARCHITECTURE}",
            clip(text, 100)
        )),
    }
}
