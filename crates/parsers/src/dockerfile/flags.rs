//! Reads the flags of an instruction, such as `--chown=app`. A flag that nothing asks for is refused.

use parse_dockerfile::Flag;

use super::syntax::{Mount, MountContent};
use sandboxd_model::clip;

/// The flags that have not been read yet, as names and values.
pub struct Flags(Vec<(String, Option<String>)>);

impl Flags {
    pub fn new(flags: &[Flag]) -> Self {
        let pair = |flag: &Flag| {
            (flag.name.value.to_string(), flag.value.as_ref().map(|value| value.value.to_string()))
        };
        Self(flags.iter().map(pair).collect())
    }

    /// Takes a flag that can be repeated.
    pub fn values(&mut self, name: &str) -> Result<Vec<String>, String> {
        self.take(name).into_iter().collect::<Option<_>>().ok_or_else(|| format!("write --{name}=VALUE"))
    }

    pub fn value(&mut self, name: &str) -> Result<Option<String>, String> {
        at_most_one(name, self.values(name)?)
    }

    pub fn switch(&mut self, name: &str) -> Result<Option<bool>, String> {
        let parse = |value: Option<String>| value.map_or(Ok(true), |value| value.to_lowercase().parse());
        let parsed = at_most_one(name, self.take(name))?.map(parse).transpose();
        parsed.map_err(|_| format!("--{name} must be true or false"))
    }

    /// Takes a duration in Go's format, such as `1m30s`, and returns it in nanoseconds. It is 0 by default.
    pub fn duration(&mut self, name: &str) -> Result<u64, String> {
        let Some(text) = self.value(name)? else { return Ok(0) };
        let nanoseconds = parse_duration(unquote(&text)).filter(|&total| total == 0 || total >= 1_000_000);
        nanoseconds
            .ok_or_else(|| format!("--{name} must be a duration of at least 1ms, such as 30s or 1m30s"))
    }

    /// Refuses any flag that is left.
    pub fn finish(self) -> Result<(), String> {
        self.0.first().map_or(Ok(()), |(name, _)| Err(unsupported(name)))
    }

    fn take(&mut self, name: &str) -> Vec<Option<String>> {
        self.0.extract_if(.., |(own, _)| own == name).map(|(_, value)| value).collect()
    }
}

pub fn unsupported(flag: &str) -> String {
    format!("the flag --{} is not supported here", clip(flag, 100))
}

/// Parses the value of `--mount`.
pub fn parse_mount(text: &str) -> Result<Mount, String> {
    use MountContent::{Empty, Files};
    // A flag ends at its first space, even if that is quoted or escaped.
    if text.ends_with('\\') || ['"', '\''].iter().any(|&quote| text.matches(quote).count() % 2 == 1) {
        return Err(
            "--mount cannot have a space or a lone quote; put the path in an ARG, and use that".into()
        );
    }
    let options = unquote(text).split(',').map(unquote);
    let options = options.map(|option| option.split_once('=').unwrap_or((option, "")));
    let options: Vec<_> = options.map(|(name, value)| (name.to_lowercase(), value)).collect();
    let kind = options.iter().rfind(|(name, _)| name == "type").map_or("bind", |(_, kind)| unquote(kind));
    let empty = |mode: &str| Empty { mode: mode.into(), uid: "0".into(), gid: "0".into() };
    let mut content = match &kind.to_lowercase()[..] {
        "bind" => Files { from: None, source: "/".into() },
        "cache" => empty("755"),
        "tmpfs" => empty("1777"),
        _ => {
            let kind = clip(kind, 100);
            return Err(format!("--mount=type={kind} is not supported; only bind, cache and tmpfs are"));
        }
    };
    let mut target = "";
    for (name, value) in options {
        match (&name[..], &mut content) {
            ("target" | "dst" | "destination", _) => target = value,
            ("from", Files { from, .. }) => *from = Some(value.into()),
            ("source" | "src", Files { source, .. }) => *source = value.into(),
            ("mode", Empty { mode, .. }) => *mode = value.into(),
            ("uid", Empty { uid, .. }) => *uid = value.into(),
            ("gid", Empty { gid, .. }) => *gid = value.into(),
            // No step shares a mount, each mount is on the step's disk, and all writes to it are discarded.
            ("id" | "sharing" | "size", Empty { .. })
            | ("type" | "ro" | "readonly" | "rw" | "readwrite", _) => {}
            _ => return Err(format!("--mount=type={kind} has no option \"{}\" here", clip(&name, 100))),
        }
    }
    match target {
        "" => Err("--mount needs a target".into()),
        target => Ok(Mount { target: target.into(), content }),
    }
}

pub fn unquote(text: &str) -> &str {
    ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

fn at_most_one<T>(name: &str, mut values: Vec<T>) -> Result<Option<T>, String> {
    if values.len() > 1 { Err(format!("--{name} is given twice")) } else { Ok(values.pop()) }
}

fn parse_duration(mut text: &str) -> Option<u64> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0.0;
    while !matches!(text, "" | "0") {
        let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let units =
            [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9), ("m", 6e10), ("h", 3.6e12)];
        total += number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1;
        text = rest;
    }
    (total < i64::MAX as f64).then_some(total.round() as u64)
}
