//! Runs code on a Jupyter kernel for the tool `run_code`, and collects its text and images for the model.

use anyhow::{Context, Result};
use bytes::Bytes;
use sandboxd_proto::v1::{self, run_code_response::Event};

use super::paging::{HeadAndTail, add_note};
use crate::cli::client::Client;

/// The media types that models accept as images.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_IMAGES: usize = 8;
const OUTCOME_UNKNOWN: &str = "the code may have run or may still be running, so check before repeating it";

/// What one execution has produced.
pub struct CodeOutput {
    pub text: String,
    /// Each image's media type and bytes.
    pub images: Vec<(&'static str, Bytes)>,
    /// Whether the code raised an exception, timed out or lost its kernel.
    pub has_failed: bool,
}

/// Runs code, and keeps at most `max_bytes` of its text. Dropping the future interrupts the code.
pub async fn run_code(client: &Client, request: v1::RunCodeRequest, max_bytes: usize) -> Result<CodeOutput> {
    let mut events = client.code().run_code(request).await?.into_inner();
    let (mut text, mut images, mut unshown_images) = (HeadAndTail::new(max_bytes), Vec::new(), 0);
    let mut has_raised = false;
    let finished = loop {
        let response = events.message().await.context(OUTCOME_UNKNOWN)?.context(OUTCOME_UNKNOWN)?;
        match response.event {
            Some(Event::Stdout(part) | Event::Stderr(part)) => text.push(part.as_bytes()),
            Some(Event::Result(v1::CodeResult { mut formats, .. })) => {
                formats.get("text/plain").into_iter().for_each(|plain| text.push_line(plain));
                match IMAGE_TYPES.into_iter().find_map(|kind| Some((kind, formats.remove(kind)?))) {
                    Some(image) if images.len() < MAX_IMAGES => images.push(image),
                    Some(_) => unshown_images += 1,
                    None => {}
                }
            }
            Some(Event::Error(v1::CodeError { name, value, traceback })) => {
                has_raised = true;
                let shown = if traceback.is_empty() { format!("{name}: {value}") } else { traceback };
                text.push_line(shown.as_bytes());
            }
            Some(Event::Finished(finished)) => break finished,
            None => {}
        }
    };

    let mut text = text.into_text();
    if unshown_images > 0 {
        add_note(
            &mut text,
            &format!("Only {MAX_IMAGES} images are shown, and {unshown_images} are left out"),
        );
    }
    if !finished.hint.is_empty() {
        add_note(&mut text, &finished.hint);
    } else if text.is_empty() {
        add_note(&mut text, "The code ran, and printed nothing");
    }
    Ok(CodeOutput { text, images, has_failed: has_raised || finished.timed_out || finished.state_lost })
}
