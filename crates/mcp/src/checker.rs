//! Validates a tool call's arguments against the tool's input schema, in an unprivileged helper process.
//!
//! The server writes the schema, and even a short schema can take any amount of time, memory or stack to
//! evaluate. So the daemon does not evaluate it. For each check it sends the helper one line with the schema
//! and one with the arguments, and reads one line that says what is wrong. `tools` uses the daemon's side,
//! [`Checker`], and the CLI runs the helper's side, [`serve`]. A schema that is not quite valid goes through
//! `schema_repair` first.

use std::collections::HashMap;
use std::io::{self, BufRead, Write};
use std::process::Stdio;
use std::time::Duration;

use jsonschema::{ValidationError, Validator};
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid, set_dumpable_behavior, setrlimit};
use rustix::thread;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::Mutex;

use super::key_case::KeyCheck;
use super::schema_repair::{repair, replace_lone_surrogates};
use sandboxd_model::clip;

/// The name of the hidden subcommand that calls [`serve`].
pub const COMMAND: &str = "check-arguments";

/// The CPU time that the helper may use for one check.
const CPU_SECONDS: u64 = 5;
const MEMORY_BYTES: u64 = 512 << 20;
/// The wall-clock limit of one check. It only matters if the helper gets no CPU time at all, because the CPU
/// limit normally ends a slow check first.
const CHECK_TIMEOUT: Duration = Duration::from_secs(120);
const NOBODY_ID: u32 = 65534;
const MAX_PROBLEMS: usize = 10;
const MAX_CACHED_SCHEMAS: usize = 128;
const OPT_OUT_HINT: &str = "the operator can set check_arguments = false";

/// Owns one helper process, which is started on first use. Checks run one at a time.
#[derive(Default)]
pub struct Checker(Mutex<Option<Helper>>);

struct Helper {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

/// The helper's answer to one check.
#[derive(Deserialize, Serialize)]
struct Report {
    /// What is wrong with the arguments, if anything is.
    problem: Option<String>,
    /// The parts of the schema that are not enforced. They are reported only for the first check of a schema.
    skipped: Vec<String>,
}

/// A schema, as it is enforced, and its validator.
type Compiled = (Value, Validator);

impl Checker {
    /// Validates `arguments` against `schema`. Each must be JSON on one line. An error is a clause about the
    /// tool, for use in a longer message. `on_skipped` is told of each part of the schema that is not
    /// enforced.
    pub async fn check(
        &self,
        schema: &str,
        arguments: &str,
        on_skipped: impl Fn(&str),
    ) -> Result<(), String> {
        let mut slot = self.0.lock().await;
        // The helper is taken out of its slot, so that it is killed if this future is dropped halfway.
        let mut helper = match slot.take() {
            Some(helper) => helper,
            None => Helper::start().map_err(|error| format!("its arguments cannot be checked: {error}"))?,
        };
        match tokio::time::timeout(CHECK_TIMEOUT, helper.check(schema, arguments)).await {
            Ok(Ok(Report { problem, skipped })) => {
                *slot = Some(helper);
                skipped.iter().for_each(|part| on_skipped(part));
                problem.map_or(Ok(()), Err)
            }
            _ => {
                let _ = helper.process.kill().await;
                Err(format!("checking its arguments takes too much time or memory; {OPT_OUT_HINT}"))
            }
        }
    }

    pub async fn stop(&self) {
        // If a check is in progress, its helper is left running, and is killed when `self` is dropped.
        if let Some(mut helper) = self.0.try_lock().ok().and_then(|mut slot| slot.take()) {
            let _ = helper.process.kill().await;
        }
    }
}

impl Helper {
    fn start() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sandboxd").arg(COMMAND).env_clear().current_dir("/").kill_on_drop(true);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (input, output) =
            process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { process, input, output: BufReader::new(output) })
    }

    async fn check(&mut self, schema: &str, arguments: &str) -> io::Result<Report> {
        self.input.write_all([schema, "\n", arguments, "\n"].concat().as_bytes()).await?;
        let mut answer = String::new();
        (&mut self.output).take(1 << 20).read_line(&mut answer).await?;
        Ok(serde_json::from_str(&answer)?)
    }
}

/// The main function of the helper process. It must be called before any thread is started, because it drops
/// the privileges of the calling thread only.
pub fn serve() -> io::Result<()> {
    setrlimit(Resource::Data, Rlimit { current: Some(MEMORY_BYTES), maximum: Some(MEMORY_BYTES) })?;
    let (uid, gid) = (Uid::from_raw(NOBODY_ID), Gid::from_raw(NOBODY_ID));
    thread::set_no_new_privs(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // A core dump would contain tool arguments. This comes after the change of uid, which resets the setting.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    let (mut lines, mut validators) = (io::stdin().lock().lines(), HashMap::new());
    while let Some((schema, arguments)) = lines.next().transpose()?.zip(lines.next().transpose()?) {
        let cpu_limit = clock_gettime(ClockId::ProcessCPUTime).tv_sec as u64 + 1 + CPU_SECONDS;
        setrlimit(
            Resource::Cpu,
            Rlimit { current: Some(cpu_limit), ..rustix::process::getrlimit(Resource::Cpu) },
        )?;
        if validators.len() == MAX_CACHED_SCHEMAS {
            validators.clear();
        }
        let mut skipped = Vec::new();
        let problem = match validators
            .entry(schema)
            .or_insert_with_key(|schema| compile(schema, &mut skipped))
        {
            Ok(compiled) => problems(compiled, &arguments),
            Err(why) => Some(format!("its input schema cannot be used ({}); {OPT_OUT_HINT}", clip(why, 200))),
        };
        writeln!(io::stdout(), "{}", serde_json::to_string(&Report { problem, skipped })?)?;
    }
    Ok(())
}

/// Compiles a schema, and adds the parts of it that will not be enforced to `skipped`.
fn compile(schema: &str, skipped: &mut Vec<String>) -> Result<Compiled, String> {
    let schema: Value =
        serde_json::from_str(&replace_lone_surrogates(schema)).map_err(|error| error.to_string())?;
    // Servers treat `format` as a hint, and a call that the server would accept must not be refused.
    let build = |schema: &Value| jsonschema::options().offline().should_validate_formats(false).build(schema);
    let repaired = repair(&schema);
    if !repaired.would_be_misread
        && let Ok(validator) = build(&schema)
    {
        return Ok((schema, validator));
    }
    let validator = build(&repaired.schema).map_err(|error| error.to_string())?;
    let unlisted = repaired.skipped.len().saturating_sub(MAX_PROBLEMS);
    skipped.extend(repaired.skipped.into_iter().take(MAX_PROBLEMS));
    skipped.extend((unlisted > 0).then(|| format!("{unlisted} more keywords are skipped")));
    Ok((repaired.schema, validator))
}

/// Says what is wrong with `arguments`, or returns `None` if they are valid.
fn problems((schema, validator): &Compiled, arguments: &str) -> Option<String> {
    let arguments = match serde_json::from_str(arguments) {
        Ok(arguments @ Value::Object(_)) => arguments,
        Ok(_) => return Some("its arguments must be an object".into()),
        Err(error) => return Some(format!("its arguments cannot be read: {error}")),
    };
    if validator.is_valid(&arguments) {
        let problem = KeyCheck::run(schema, &arguments).err()?;
        return Some(format!(
            "{problem} by a server that ignores case. Give each key once, spelled as in the input schema"
        ));
    }
    let found: Vec<_> = validator.iter_errors(&arguments).take(MAX_PROBLEMS).map(describe).collect();
    Some(format!(
        "its arguments do not fit its input schema. Fix these, and call it again: {}",
        found.join("; ")
    ))
}

fn describe(error: ValidationError) -> String {
    let shown = clip(&error.instance().to_string(), 60);
    let field =
        error.instance_path().as_str().strip_prefix('/').map_or(String::new(), |path| format!("{path}: "));
    clip(&field, 120) + &clip(&error.masked_with(shown).to_string(), 300)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(schema: &str, arguments: &str) -> Option<String> {
        problems(&compile(schema, &mut Vec::new()).unwrap(), arguments)
    }

    #[test]
    fn nothing_is_coerced_and_each_problem_names_its_field() {
        let schema = r#"{"required": ["city"], "additionalProperties": false,
            "properties": {"city": {}, "days": {"items": {"type": "integer"}}}}"#;
        let problems = check(schema, r#"{"days": [1, "2"], "cty": 0}"#).unwrap();
        for named in [r#""city" is a required"#, r#"days/1: "2" is not of type "integer""#, "'cty'"] {
            assert!(problems.contains(named), "{problems}");
        }
        assert_eq!(check(schema, r#"{"city": 0, "days": [1, 2]}"#), None);
    }

    #[test]
    fn a_reference_is_followed_only_within_the_schema() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "false").unwrap();
        assert_eq!(check(&format!(r#"{{"$ref": "file://{}"}}"#, file.path().display()), "{}"), None);
        assert!(check(r##"{"$defs": {"a": {"required": ["a"]}}, "$ref": "#/$defs/a"}"##, "{}").is_some());
    }

    #[test]
    fn a_format_is_only_a_hint_in_any_dialect() {
        let schema = r#"{"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"a": {"format": "uri"}}}"#;
        assert_eq!(check(schema, r#"{"a": "no uri"}"#), None);
    }
}
