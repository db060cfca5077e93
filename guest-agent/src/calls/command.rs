//! Turns a `Start` request into exactly what is executed: the user, the working directory, the environment,
//! and the paths to try. `supervise` passes the result to `process::Spawner`.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxd_proto::BASE_PATH;
use sandboxd_proto::agent::{FailureCode, Start};
use sandboxd_proto::v1::StartFailure;

use super::Calls;
use super::recorder::Recorder;
use super::session::{Environment, MAX_SESSIONS, SessionKey, State};
use crate::failure::describe;
use crate::process::{Program, StartError, Stdio, Step};
use crate::users::User;

/// The reason why a call did not start, and a message for the caller.
pub struct NotStarted(pub StartFailure, pub String);

impl From<io::Error> for NotStarted {
    fn from(error: io::Error) -> Self {
        let exhausted = [libc::EAGAIN, libc::ENOMEM, libc::ENOSPC, libc::EMFILE, libc::ENFILE];
        match error.raw_os_error().is_some_and(|errno| exhausted.contains(&errno)) {
            true => Self(StartFailure::NoResources, describe(&error)),
            false => Self(StartFailure::Other, describe(&error)),
        }
    }
}

/// A call's command, with its user, its session and all defaults resolved.
pub struct Command {
    argv: Vec<String>,
    env: Environment,
    user: User,
    workdir: PathBuf,
    session: Option<SessionKey>,
    recorder: Option<Recorder>,
}

impl Command {
    /// Looks up the user, and combines the request with the state of its session or the Run's defaults.
    /// In a session, this may also rewrite the argv, so that the shell reports its final state (see
    /// [`Recorder::install`]).
    pub fn resolve(calls: &Calls, start: &Start) -> Result<Self, NotStarted> {
        let identity = start.identity.clone().unwrap_or_default();
        let user = calls.agent.resolve_user(&identity.user).map_err(|failure| match failure.code() {
            FailureCode::RootForbidden => NotStarted(StartFailure::RootForbidden, failure.message),
            _ => NotStarted(StartFailure::UnknownUser, failure.message),
        })?;

        let mut argv = start.argv.clone();
        let session = (!start.session.is_empty()).then(|| (start.session.clone(), user.uid));
        let (state, recorder) = match &session {
            None => (State::default(), None),
            Some(key) => {
                let full = || {
                    NotStarted(StartFailure::Other, format!("the Run has {MAX_SESSIONS} sessions already"))
                };
                (calls.sessions.open(key).ok_or_else(full)?, Recorder::install(&mut argv)?)
            }
        };

        if state.is_outdated {
            let problem = "the session's last script did not report its final directory and variables, which \
                           can happen if a script sets its own EXIT trap; the session is as it was before that script";
            return Err(NotStarted(StartFailure::SessionOutdated, problem.into()));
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

        let base_dir = state.directory.unwrap_or(identity.default_workdir.into());
        let workdir = Path::new(OsStr::from_bytes(&base_dir)).join(&start.workdir).components().collect();
        Ok(Self { argv, env, user, workdir, session, recorder })
    }

    /// Builds the arguments for `execve`. A program name without a slash is searched for in the call's
    /// `PATH`.
    pub fn program<'a>(&'a self, stdio: Stdio<'a>) -> io::Result<Program<'a>> {
        let name = self.argv.first().map_or(&[][..], String::as_bytes);
        let candidates = if name.contains(&b'/') {
            vec![name.to_vec()]
        } else {
            let path = self.env.get(&b"PATH"[..]).map_or(BASE_PATH.as_bytes(), Vec::as_slice);
            path.split(|byte| *byte == b':')
                .filter(|dir| !dir.is_empty())
                .map(|dir| [dir, b"/", name].concat())
                .collect()
        };
        Ok(Program {
            candidates: c_strings(candidates)?,
            argv: c_strings(self.argv.iter().map(String::as_bytes))?,
            env: c_strings(self.env.iter().map(|(name, value)| [name, &b"="[..], value].concat()))?,
            user: &self.user,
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
        let program = self.argv.first().map_or("", String::as_str);
        match (step, error.raw_os_error()) {
            (Step::ChangeDirectory, _) => {
                // If the session's directory is gone, this call fails, so that it does not silently run
                // elsewhere. The session forgets the directory, so that the next call can start.
                if let Some(key) = self.session.filter(|_| start.workdir.is_empty()) {
                    calls.sessions.forget_directory(key);
                }
                NotStarted(StartFailure::BadWorkdir, describe_with(&self.workdir))
            }
            (Step::Execute, Some(libc::ENOENT)) => {
                NotStarted(StartFailure::NotFound, describe_with(&program))
            }
            (Step::Execute, Some(libc::EACCES | libc::ENOEXEC | libc::ETXTBSY | libc::ELOOP)) => {
                NotStarted(StartFailure::NotExecutable, describe_with(&program))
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
