//! Turns a `Start` request into exactly what is executed: the user, the working directory, the environment,
//! and the paths to try. `supervise` passes the result to `process::Spawner`.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit};
use sandboxd_proto::BASE_PATH;
use sandboxd_proto::agent::{Causes, FailureCode, Start};
use sandboxd_proto::v1::StartFailure;

use super::Calls;
use super::causes::Scripts;
use super::recorder::Recorder;
use super::session::{Environment, MAX_SESSIONS, SessionKey, State};
use crate::failure::describe;
use crate::process::{Program, StartError, Stdio, Step, ulimits};
use crate::users::User;

/// Why a call did not start.
pub struct NotStarted {
    pub reason: StartFailure,
    /// The message for the caller.
    pub message: String,
    pub causes: Box<Causes>,
}

impl NotStarted {
    fn new(reason: StartFailure, message: String) -> Self {
        Self { reason, message, causes: Box::default() }
    }
}

impl From<io::Error> for NotStarted {
    fn from(error: io::Error) -> Self {
        let exhausted = [libc::EAGAIN, libc::ENOMEM, libc::ENOSPC, libc::EMFILE, libc::ENFILE];
        match error.raw_os_error().is_some_and(|errno| exhausted.contains(&errno)) {
            true => Self::new(StartFailure::NoResources, describe(&error)),
            false => Self::new(StartFailure::Other, describe(&error)),
        }
    }
}

/// A call's command, with its user, its session and all defaults resolved.
pub struct Command {
    argv: Vec<String>,
    env: Environment,
    user: User,
    allow_setuid: bool,
    ulimits: Vec<(Resource, Rlimit)>,
    workdir: PathBuf,
    session: Option<SessionKey>,
    /// The directory that the session has saved, unless that is the Run's own working directory.
    session_directory: Option<PathBuf>,
    recorder: Option<Recorder>,
}

impl Command {
    /// Looks up the user, and combines the request with the state of its session or the Run's defaults.
    /// In a session, this may also rewrite the argv, so that the shell reports its final state (see
    /// [`Recorder::install`]).
    pub fn resolve(calls: &Calls, start: &Start) -> Result<Self, NotStarted> {
        let identity = start.identity.clone().unwrap_or_default();
        let user = calls.agent.resolve_user(&identity.user).map_err(|failure| match failure.code() {
            FailureCode::RootForbidden => NotStarted::new(StartFailure::RootForbidden, failure.message),
            _ => NotStarted::new(StartFailure::UnknownUser, failure.message),
        })?;

        let ulimits = start.ulimits.iter().map(ulimits::resolve).collect::<Result<_, _>>();
        let ulimits = ulimits.map_err(|problem| NotStarted::new(StartFailure::Other, problem))?;

        let mut argv = start.argv.clone();
        let session = (!start.session.is_empty()).then(|| (start.session.clone(), user.uid));
        let (state, recorder) = match &session {
            None => (State::default(), None),
            Some(key) => {
                let full = || {
                    NotStarted::new(
                        StartFailure::Other,
                        format!("the Run has {MAX_SESSIONS} sessions already"),
                    )
                };
                (calls.sessions.open(key).ok_or_else(full)?, Recorder::install(&mut argv)?)
            }
        };

        if state.is_outdated {
            let problem = "the session's last script did not report its final directory and variables, which \
                           can happen if a script sets its own EXIT trap; the session is as it was before that script";
            return Err(NotStarted::new(StartFailure::SessionOutdated, problem.into()));
        }

        let mut env = state.env.unwrap_or_else(|| {
            let base =
                [("PATH", BASE_PATH), ("HOME", &user.home), ("USER", &user.name), ("LOGNAME", &user.name)];
            let base = base
                .into_iter()
                .chain([("LANG", "C.UTF-8")])
                .map(|(name, value)| (name.into(), value.into()));
            base.chain(variables(&start.run_env)).collect()
        });
        if start.terminal.is_some() {
            env.entry("TERM".into()).or_insert("xterm-256color".into());
        }
        env.extend(variables(&start.env));

        let default_dir = Path::new(&identity.default_workdir);
        let saved_dir = state.directory.map(|saved| PathBuf::from(OsStr::from_bytes(&saved)));
        let session_directory = saved_dir.filter(|saved| saved != default_dir);
        let base_dir = session_directory.as_deref().unwrap_or(default_dir);
        let workdir = base_dir.join(&start.workdir).components().collect();
        let allow_setuid = start.allow_setuid && calls.agent.allows_root();
        Ok(Self { argv, env, user, allow_setuid, ulimits, workdir, session, session_directory, recorder })
    }

    fn program_name(&self) -> &str {
        self.argv.first().map_or("", String::as_str)
    }

    fn search_path(&self) -> &[u8] {
        self.env.get(&b"PATH"[..]).map_or(BASE_PATH.as_bytes(), Vec::as_slice)
    }

    /// Returns a value that can explain why a script failed to execute, such as CRLF line endings or a
    /// missing interpreter. It finds scripts with this command's user, directory and `PATH`.
    pub fn scripts(&self) -> Scripts<'_> {
        Scripts { user: &self.user, workdir: &self.workdir, search_path: self.search_path() }
    }

    /// Builds the arguments for `execve`. A program name without a slash is searched for in the call's
    /// `PATH`.
    pub fn program<'a>(&'a self, stdio: Stdio<'a>) -> io::Result<Program<'a>> {
        let name = self.program_name().as_bytes();
        let candidates = if name.contains(&b'/') {
            vec![name.to_vec()]
        } else {
            self.search_path()
                .split(|byte| *byte == b':')
                .filter(|dir| !dir.is_empty())
                .map(|dir| [dir, b"/", name].concat())
                .collect()
        };
        Ok(Program {
            candidates: c_strings(candidates)?,
            argv: c_strings(self.argv.iter().map(String::as_bytes))?,
            env: c_strings(self.env.iter().map(|(name, value)| [name, &b"="[..], value].concat()))?,
            user: &self.user,
            allow_setuid: self.allow_setuid,
            ulimits: &self.ulimits,
            workdir: self.workdir.as_os_str().as_bytes(),
            stdio,
            extra_fd: self.recorder.as_ref().map(AsFd::as_fd),
        })
    }

    /// Saves the shell's final state for the session's next call.
    pub fn save_session(self, calls: &Calls) {
        if let (Some(key), Some(recorder)) = (self.session, self.recorder) {
            calls.sessions.save(key, recorder.finish());
        }
    }

    /// Converts the child's failure to start into the reason that is reported to the caller.
    pub fn explain_start_error(
        self,
        calls: &Calls,
        start: &Start,
        StartError { step, error }: StartError,
    ) -> NotStarted {
        let describe_with = |subject: &dyn std::fmt::Debug| format!("{subject:?}: {}", describe(&error));
        let program = self.program_name();
        let not_executed = |reason| NotStarted {
            reason,
            message: describe_with(&program),
            causes: Box::new(Causes { bad_script: self.scripts().check(program), ..Causes::default() }),
        };
        match (step, error.raw_os_error()) {
            (Step::ChangeDirectory, _) => {
                // If the session's directory is gone, this call fails, so that it does not silently run
                // elsewhere. The session forgets the directory, so that the next call can start.
                let unusable = self.session_directory.as_ref().filter(|directory| {
                    start.workdir.is_empty() || (!start.workdir.starts_with('/') && !directory.is_dir())
                });
                let (Some(key), Some(directory)) = (&self.session, unusable) else {
                    return NotStarted::new(StartFailure::BadWorkdir, describe_with(&self.workdir));
                };
                calls.sessions.forget_directory(key.clone());
                NotStarted {
                    reason: StartFailure::BadWorkdir,
                    message: describe_with(directory),
                    causes: Box::new(Causes { session_directory_reset: true, ..Causes::default() }),
                }
            }
            (Step::Execute, Some(libc::ENOENT)) => not_executed(StartFailure::NotFound),
            (Step::Execute, Some(libc::ENOEXEC)) => not_executed(StartFailure::NotExecutable),
            (Step::Execute, Some(libc::EACCES | libc::ETXTBSY | libc::ELOOP)) => {
                NotStarted::new(StartFailure::NotExecutable, describe_with(&program))
            }
            _ => error.into(),
        }
    }
}

fn variables(map: &BTreeMap<String, String>) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    map.iter().map(|(name, value)| (name.clone().into(), value.clone().into()))
}

fn c_strings(items: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> io::Result<Vec<CString>> {
    items.into_iter().map(|item| Ok(CString::new(item)?)).collect()
}
