//! The steps of a build, with all variables expanded. `plan` makes them, and `engine` executes them.

use std::collections::BTreeMap;

use serde::Serialize;

use sandboxd_model::{CallDefaults, Digest, Error, ImageName, Reason};
use sandboxd_worker::CopySpec;

/// Where a step's script is written. The path is outside the Run's root filesystem, so the script does not
/// end up in the image.
pub const SCRIPT_PATH: &str = "/dev/shm/.dockerfile-script";

pub struct PlannedStep {
    pub line: u32,
    /// The instruction, for display.
    pub text: String,
    pub action: Action,
}

pub enum Action {
    /// FROM, which starts a stage.
    Start(Origin),
    /// An instruction that changes only the config, so that nothing is left to do.
    Configure,
    Change(Change),
}

/// An action that adds a layer.
pub enum Change {
    Run(RunCommand),
    Copy(Input, CopySpec),
    MakeFolders { paths: Vec<String>, user: String },
}

/// A tree of files that a step can start from or copy from.
#[derive(Clone)]
pub enum Origin {
    Scratch,
    /// An earlier stage, by its index.
    Stage(usize),
    Image(ImageName),
}

/// The trees that one instruction names with `from`, by those names.
pub type Sources = BTreeMap<String, Origin>;

/// What COPY, ADD or a bind mount reads.
pub enum Input {
    Context,
    Tree(Origin),
    Url(Download),
}

pub struct Download {
    pub url: String,
    pub file_name: String,
    pub checksum: Option<Digest>,
}

/// The calls of one RUN instruction. See [`crate::RunStep`] for the fields.
#[derive(Clone, Serialize)]
pub struct RunCommand {
    pub argv: Vec<String>,
    pub defaults: CallDefaults,
    pub script: Option<String>,
    pub before: Vec<Vec<String>>,
    pub after: Vec<Vec<String>>,
    pub is_offline: bool,
}

impl PlannedStep {
    /// Adds the step's line and instruction to an error.
    pub fn locate(&self, error: Error) -> Error {
        let message = format!("{}: {}", self.text, without_field(&error.message));
        at_line(self.line, Error { message, ..error })
    }
}

/// Removes the name of an API field that the Dockerfile has set, and not the caller.
fn without_field(message: &str) -> &str {
    let fields = ["image: ", "defaults.user: ", "defaults.workdir: "];
    fields.iter().find_map(|field| message.strip_prefix(field)).unwrap_or(message)
}

/// Adds a line of the Dockerfile to an error.
pub fn at_line(line: u32, error: Error) -> Error {
    let message = format!("line {line} of the Dockerfile: {}", without_field(&error.message));
    Error { message, ..error }.with("line", line.to_string())
}

pub fn bad_dockerfile(line: u32, problem: String) -> Error {
    at_line(line, Error { field: Some("dockerfile".into()), ..Error::new(Reason::BadDockerfile, problem) })
}
