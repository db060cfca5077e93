//! Follows one execution of code. It turns the events that the client program prints into the API's events,
//! and words the hint with which they end.

use std::sync::Arc;

use sandboxd_proto::v1::run_code_response::Event as Response;
use sandboxd_proto::v1::{CodeError, CodeFinished};

use super::events::{Event, Item, LineReader, decode_result, malformed};
use sandboxd_model::units::format_size;
use sandboxd_model::{CallResult, Ending, Error, Result};
use sandboxd_run::{Call, CancelOnDrop, Run};

const MAX_DENIALS_IN_HINT: usize = 3;
const RESULT_TOO_LARGE: &str = "A result was over the limit of 3.5 MiB, so its largest formats were \
                                shortened or left out; save such a value to a file.";
const KERNEL_REPLACED: &str = "The context's earlier kernel had ended, so this code ran in a new one, \
                               without the earlier variables.";

/// Code that has been sent to a kernel. Dropping this interrupts the code.
pub struct CodeExecution {
    run: Arc<Run>,
    kernel: Arc<Call>,
    lines: LineReader,
    _cancel: CancelOnDrop,
    oom_kills_before: u64,
    progress: Progress,
}

/// What the events so far have said.
#[derive(Default)]
struct Progress {
    execution_count: Option<i32>,
    is_result_too_large: bool,
    is_kernel_replaced: bool,
    is_kernel_gone: bool,
    is_finished: bool,
    has_stream_ended: bool,
}

impl CodeExecution {
    pub(super) async fn follow(
        run: Arc<Run>,
        kernel: Arc<Call>,
        client: Arc<Call>,
        oom_kills_before: u64,
    ) -> Result<Self> {
        let _cancel = client.cancel_on_drop();
        let lines = LineReader::new(client.attach([0, 0], true, String::new()).await?);
        Ok(Self { run, kernel, lines, _cancel, oom_kills_before, progress: Progress::default() })
    }

    /// Returns the next event. The last one is `Finished`.
    pub async fn next(&mut self) -> Result<Option<Response>> {
        while !self.progress.has_stream_ended {
            let event: Event = match self.lines.next().await? {
                Item::Line(event) => event,
                Item::Ended(result) => {
                    self.progress.has_stream_ended = true;
                    return Ok(Some(Response::Finished(self.finish(&result).await?)));
                }
            };
            if !event.fits_in_message() {
                return Err(malformed());
            }
            match event {
                Event::Stdout(text) => return Ok(Some(Response::Stdout(text))),
                Event::Stderr(text) => return Ok(Some(Response::Stderr(text))),
                Event::Result { formats, is_main } => {
                    return Ok(Some(Response::Result(decode_result(formats, is_main)?)));
                }
                Event::Error { name, value, traceback } => {
                    return Ok(Some(Response::Error(CodeError { name, value, traceback })));
                }
                Event::EnvUnsupported => {
                    let problem = "it works only for Python, bash, JavaScript, TypeScript and R; set the \
                                   variables in the code";
                    return Err(Error::invalid("env", problem));
                }
                Event::Began(count) => self.progress.execution_count = Some(count),
                Event::ResultTooLarge => self.progress.is_result_too_large = true,
                Event::KernelReplaced => self.progress.is_kernel_replaced = true,
                Event::KernelGone => self.progress.is_kernel_gone = true,
                Event::Finished => self.progress.is_finished = true,
            }
        }
        Ok(None)
    }

    async fn finish(&self, result: &CallResult) -> Result<CodeFinished> {
        let progress = &self.progress;
        let is_complete = progress.is_finished || progress.is_kernel_gone;
        if !is_complete && matches!(result.ending, Ending::Exited(_) | Ending::FailedToStart(_)) {
            return Err(self.lines.failure(result));
        }
        // If the client was killed while the code ran, nothing shows that the code has stopped.
        let has_begun = progress.execution_count.is_some();
        let must_kill = progress.is_kernel_gone || (has_begun && !is_complete);
        let has_run_ended = self.run.ensure_not_ended().is_err();
        if must_kill && !has_run_ended {
            self.kernel.cancel().await?;
        }
        let (timed_out, state_lost) = (result.ending == Ending::TimedOut, must_kill || has_run_ended);
        let hint = match has_run_ended {
            true => result.message.clone(),
            false => self.hint(result, state_lost).await,
        };
        Ok(CodeFinished {
            execution_count: progress.execution_count.unwrap_or(0),
            timed_out,
            state_lost,
            hint,
        })
    }

    async fn hint(&self, result: &CallResult, state_lost: bool) -> String {
        let progress = &self.progress;
        let ending = match (result.ending, progress.execution_count.is_some(), state_lost) {
            (_, false, true) => {
                "The kernel ended before it reported that the code had begun, so the code may or may not have run."
            }
            (Ending::TimedOut, false, false) => {
                "The code reached its timeout before the kernel had begun it."
            }
            (Ending::TimedOut, true, false) => "The code was interrupted at its timeout.",
            (Ending::TimedOut, true, true) => {
                "The code did not stop at its timeout, so the kernel was killed."
            }
            (Ending::Canceled, ..) => "The execution was canceled.",
            (_, true, true) => "The kernel ended while the code ran.",
            (Ending::Exited(_), ..) => "",
            _ => "The execution was killed.",
        };
        let mut sentences = Vec::from_iter(progress.is_kernel_replaced.then(|| KERNEL_REPLACED.to_owned()));
        sentences.push(ending.into());
        sentences.extend(state_lost.then(|| "The context's variables are lost.".into()));
        // The code runs in the kernel's call, so the result of the client's call does not count these kills.
        if self.run.usage().await.0.oom_kills > self.oom_kills_before {
            sentences.push(format!(
                "A process was killed for lack of memory. The Run's cap is {}; use less at a time, or \
                 create a Run with a larger `--memory` (`caps.memory_bytes` in the API).",
                format_size(self.run.spec.granted.caps.memory)
            ));
        }
        sentences.extend(progress.is_result_too_large.then(|| RESULT_TOO_LARGE.into()));
        let denials = result.denials.listed.iter().take(MAX_DENIALS_IN_HINT);
        sentences.extend(denials.map(|denial| format!("sandboxd {}.", denial.with_advice())));
        sentences.push(result.hint.clone());
        sentences.retain(|sentence| !sentence.is_empty());
        sentences.join(" ")
    }
}
