//! Rewords the daemon's advice, which names flags of the CLI, for a program that uses E2B's SDKs.

/// The daemon's phrases, each with its replacement. The steps of a template's build have no such settings.
const PHRASES: [(&str, &str); 10] = [
    ("; give a larger `--memory` (`caps.memory_bytes` in the API)", ""),
    ("; give a longer `--timeout` (`step_timeout` in the API)", ""),
    ("`--memory` (`caps.memory_bytes` in the API)", "`memory_mb`, or `memory` in the profile"),
    ("create a Run with more.", "create a Run with a larger `memory_mb`, or `memory` in the profile."),
    ("`--pids` (`caps.pids` in the API)", "`pids` in the profile"),
    ("`--disk` (`caps.disk_bytes` in the API)", "`disk` in the profile"),
    ("is paused; resume it first", "is paused; resume it with `connect`"),
    ("sandboxd denied ", "denied "),
    ("`--user root`", "`user=\"root\"`"),
    ("create a Run with it as `--user`", "make it the template's user"),
];

pub fn reword(text: &str) -> String {
    let text = PHRASES.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new));
    let text = replace_between(&text, "--allow ", " would permit it", for_missing_rule);
    replace_between(&text, "`--host-port ", "` would grant it (`egress.host_ports` in the API)", |ports| {
        format!("`host_ports = [{}]` in the profile would grant it", ports.replace(" --host-port", ","))
    })
}

pub fn for_missing_rule(rule: &str) -> String {
    format!("\"{rule}\" in the profile's `allow` would permit it")
}

/// Replaces each phrase that begins with `start` and ends with `end`. `replace` gets the text in between.
fn replace_between(text: &str, start: &str, end: &str, replace: impl Fn(&str) -> String) -> String {
    let replace_ending = |part: &str| {
        let (before, between) = part.strip_suffix(end)?.rsplit_once(start)?;
        Some(format!("{before}{}", replace(between)))
    };
    text.split_inclusive(end).map(|part| replace_ending(part).unwrap_or_else(|| part.into())).collect()
}
