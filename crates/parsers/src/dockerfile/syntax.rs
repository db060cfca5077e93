//! The types of a parsed Dockerfile. Unless a comment says otherwise, a string is as it was written, with its
//! quotes and variables.

use sandboxd_model::Healthcheck;

#[derive(Debug, PartialEq)]
pub struct SyntaxError {
    pub line: u32,
    /// Any text from the Dockerfile in it is escaped and shortened.
    pub problem: String,
}

#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub escape: char,
    /// The ARG instructions before the first FROM.
    pub global_args: Vec<Instruction>,
    /// There is at least one stage.
    pub stages: Vec<Stage>,
}

/// A FROM instruction, and the instructions up to the next one.
#[derive(Debug, PartialEq)]
pub struct Stage {
    pub line: u32,
    pub text: String,
    pub from: Base,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug, PartialEq)]
pub struct Instruction {
    /// The line on which the instruction starts.
    pub line: u32,
    /// The instruction for display, escaped and shortened to one line.
    pub text: String,
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub enum Kind {
    From(Base),
    /// Names, with their defaults.
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Run(Run),
    /// COPY or ADD.
    Copy(Transfer),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    Workdir(String),
    User(String),
    StopSignal(String),
    Expose(Vec<String>),
    Volume(Vec<String>),
    Healthcheck(Healthcheck),
    Maintainer(String),
    /// The trigger, with its here-documents.
    OnBuild(String),
}

/// The arguments of FROM.
#[derive(Debug, PartialEq)]
pub struct Base {
    pub image: String,
    pub platform: Option<String>,
    /// The name of the stage, in lower case.
    pub name: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Exec(Vec<String>),
    /// The text for the shell, which includes any here-documents.
    Shell(String),
}

#[derive(Debug, PartialEq)]
pub struct Run {
    pub command: Command,
    /// Whether the command is a lone here-document that starts with `#!`.
    pub is_script: bool,
    pub mounts: Vec<Mount>,
    /// Whether the instruction has `--network=none`.
    pub is_offline: bool,
}

/// One `--mount` of a RUN instruction.
#[derive(Debug, PartialEq)]
pub struct Mount {
    pub target: String,
    pub content: MountContent,
}

#[derive(Debug, PartialEq)]
pub enum MountContent {
    /// An empty folder, for the types `cache` and `tmpfs`.
    Empty { mode: String, uid: String, gid: String },
    /// The path `source` in the stage or image `from`, or else in the context. This is the type `bind`.
    Files { from: Option<String>, source: String },
}

/// The arguments of COPY or ADD.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub is_add: bool,
    pub sources: Vec<Source>,
    pub destination: String,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub checksum: Option<String>,
    pub unpack: Option<bool>,
    pub parents: bool,
    pub exclude: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    /// A path with wildcards, or a URL.
    Path(String),
    HereDocument {
        name: String,
        content: String,
        expands: bool,
    },
}

impl Dockerfile {
    /// Returns the index of the last stage with this name, in any letter case.
    pub fn find_stage(&self, name: &str) -> Option<usize> {
        self.find_stage_before(self.stages.len(), name)
    }

    /// Like [`Self::find_stage`], but looks only at the stages before `index`.
    pub fn find_stage_before(&self, index: usize, name: &str) -> Option<usize> {
        let has_name =
            |stage: &Stage| stage.from.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name));
        self.stages[..index].iter().rposition(has_name)
    }
}
