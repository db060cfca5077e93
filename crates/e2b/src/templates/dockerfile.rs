//! Translates a template's steps into a Dockerfile.
//!
//! Each instruction is one line, and everything from the client is quoted, so a step cannot add an
//! instruction or a flag of its own. Only variables are left for the builder to expand.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandboxd_model::{clip, is_safe_name};
use sandboxd_proto::v1::CallDefaults;
use serde::Deserialize;
use serde_json::json;

use super::catalog::{CPU_LABEL, MEMORY_LABEL};
use super::context::Source;
use super::start::{READY_LABEL, START_LABEL, login_shell};
use super::uploads::Uploads;
use super::{HOME, USER};
use crate::error::{Error, Result};

/// The SDKs' names for the steps before and after those that the program wrote, which they count from 1.
pub const BASE_STEP: &str = "base";
pub const FINAL_STEP: &str = "finalize";

/// Adds the user `$1` if it is missing, and lets it use sudo, which the image may install later. Not every
/// image has `useradd`.
const ADD_USER: &str = r#"set -e
[ -x /bin/bash ] || { echo "E2B's SDKs need /bin/bash, and the image has none." >&2; exit 1; }
if ! grep -q "^$1:" /etc/passwd; then
  id=1000
  while grep -q ":$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
  echo "$1:*:$id:$id::/home/$1:/bin/bash" >>/etc/passwd
  grep -q "^$1:" /etc/group || echo "$1:*:$id:" >>/etc/group
  mkdir -p "/home/$1"
  [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$1"
  chown -Rh "$id:$id" "/home/$1"
fi
mkdir -p /etc/sudoers.d
echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >>/etc/sudoers.d/e2b
chmod 440 /etc/sudoers.d/e2b"#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    pub force: Option<bool>,
}

pub struct Dockerfile {
    /// Each instruction, with the step that it belongs to.
    lines: Vec<(String, String)>,
    pub sources: Vec<Source>,
    step: String,
    user: String,
    /// Whether a step has set the working directory. Until then, it is the home of whoever runs a step.
    has_workdir: bool,
}

impl Dockerfile {
    /// Starts from an image, which gets E2B's user.
    pub fn from_image(image: &str) -> Self {
        let mut file = Self::new(image, USER.into(), false);
        file.add_user(USER);
        file.switch_to(USER);
        file
    }

    /// Starts from another template's image, which has the user and the working directory `defaults`.
    pub fn from_template(image: &str, defaults: CallDefaults) -> Self {
        let has_workdir = defaults.workdir != home_of(&defaults.user);
        Self::new(image, defaults.user, has_workdir)
    }

    fn new(image: &str, user: String, has_workdir: bool) -> Self {
        let lines = vec![(format!("FROM {image}"), BASE_STEP.into())];
        Self { lines, sources: Vec::new(), step: BASE_STEP.into(), user, has_workdir }
    }

    /// Adds the step with this number. It reads the start of a COPY step's archive, so it blocks.
    pub fn add_step(&mut self, number: usize, step: &Step, uploads: &Uploads) -> Result<()> {
        self.step = number.to_string();
        let optional =
            |index: usize| step.args.get(index).map(String::as_str).filter(|text| !text.is_empty());
        match (step.kind.to_ascii_uppercase().as_str(), &step.args[..]) {
            ("RUN", [script, ..]) => {
                let own_user = optional(1).map(check_user).transpose()?.filter(|user| *user != self.user);
                own_user.iter().for_each(|user| self.switch_to(user));
                self.push(format!("RUN {}", json!(login_shell(script))));
                if own_user.is_some() {
                    self.switch_to(&self.user.clone());
                }
            }
            ("COPY", [pattern, target, ..]) => {
                let archive = step.files_hash.as_ref().and_then(|hash| uploads.get(hash));
                let archive = archive.ok_or_else(|| Error::invalid("its upload is missing; build again"))?;
                let source = Source::new(self.step.clone(), archive, pattern)?;
                let mut flags = format!("--chown={}", check_user(optional(2).unwrap_or(&self.user))?);
                if let Some(mode) = optional(3) {
                    let mode =
                        u32::from_str_radix(mode, 8).map_err(|_| Error::invalid("its mode is not octal"))?;
                    flags += &format!(" --chmod={mode:04o}");
                }
                let from = format!("{}/{}", source.folder, if source.is_file { "*" } else { "" });
                self.push(format!("COPY {flags} {}", json!([from, quote(target)?])));
                self.sources.push(source);
            }
            ("ENV", pairs) if pairs.len().is_multiple_of(2) => {
                for pair in pairs.chunks(2) {
                    if !is_safe_name(&pair[0], 1024) {
                        return Err(Error::invalid(format!(
                            "\"{}\" cannot name a variable",
                            clip(&pair[0], 60)
                        )));
                    }
                    self.push(format!("ENV {}={}", pair[0], quote(&pair[1])?));
                }
            }
            ("WORKDIR", [path]) => {
                self.push(format!("WORKDIR {}", quote(path)?));
                self.has_workdir = true;
            }
            ("USER", [user]) => {
                self.user = check_user(user)?.into();
                if ![USER, "root"].contains(&user.as_str()) && is_user_name(user) {
                    self.add_user(user);
                }
                self.switch_to(user);
            }
            (kind, args) => {
                let step = format!("a step of the type {} with {} arguments", clip(kind, 20), args.len());
                return Err(Error::unsupported(step));
            }
        }
        Ok(())
    }

    /// Stores the settings for the template's sandboxes. An absent one clears that of a base template.
    pub fn finish(
        &mut self,
        cpus: Option<u32>,
        memory_mb: Option<u32>,
        start: Option<String>,
        ready: Option<String>,
    ) {
        self.step = FINAL_STEP.into();
        let [cpus, memory] =
            [cpus, memory_mb].map(|value| value.map(|it| it.to_string()).unwrap_or_default());
        self.push(format!("LABEL {CPU_LABEL}=\"{cpus}\" {MEMORY_LABEL}=\"{memory}\""));
        // A template that is based on another keeps that one's commands, unless it has its own.
        if start.is_some() || ready.is_some() {
            let [start, ready] =
                [start, ready].map(|script| BASE64_STANDARD.encode(script.unwrap_or_default()));
            self.push(format!("LABEL {START_LABEL}=\"{start}\" {READY_LABEL}=\"{ready}\""));
        }
    }

    pub fn text(&self) -> String {
        self.lines.iter().flat_map(|(line, _)| [line, "\n"]).collect()
    }

    /// Returns the step that each line belongs to.
    pub fn steps(&self) -> Vec<String> {
        self.lines.iter().map(|(_, step)| step.clone()).collect()
    }

    fn push(&mut self, line: String) {
        self.lines.push((line, self.step.clone()));
    }

    fn add_user(&mut self, name: &str) {
        self.push("USER 0".into());
        self.push(format!("RUN {}", json!(["/bin/sh", "-c", ADD_USER, "sh", name])));
    }

    fn switch_to(&mut self, user: &str) {
        self.push(format!("USER {user}"));
        if !self.has_workdir {
            self.push(format!("WORKDIR {}", home_of(user)));
        }
    }
}

/// Describes a step for the build's log.
pub fn describe(step: &Step) -> String {
    // The arguments that are left out are the user and the mode.
    let count = match step.kind.as_str() {
        "RUN" => 1,
        "COPY" => 2,
        _ => step.args.len(),
    };
    clip(&format!("{} {}", step.kind, step.args[..count.min(step.args.len())].join(" ")), 200)
}

fn home_of(user: &str) -> String {
    match user.split(':').next().unwrap_or_default() {
        "root" | "0" => "/root".into(),
        name if is_user_name(name) => format!("/home/{name}"),
        _ => HOME.into(),
    }
}

fn is_user_name(text: &str) -> bool {
    is_safe_name(text, 32) && text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}

fn check_user(user: &str) -> Result<&str> {
    let is_valid = user.splitn(2, ':').all(|part| is_user_name(part) || part.parse::<u32>().is_ok());
    is_valid.then_some(user).ok_or_else(|| Error::invalid(format!("\"{}\" cannot be a user", clip(user, 60))))
}

fn quote(text: &str) -> Result<String> {
    if text.contains(['\n', '\r', '\0']) {
        return Err(Error::unsupported("a line break in a template's variable or path"));
    }
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
}
