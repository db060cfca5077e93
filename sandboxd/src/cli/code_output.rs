//! Prints what `sandboxd code run` receives, and saves the results that are not plain text.
//!
//! All of it comes from the Run. So text goes through the terminal filter, and the Run chooses no part of a
//! file's name.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_proto::v1::{self, run_code_response::Event};
use serde_json::{Value, json};

use super::output_filter::OutputFilter;
use super::{print_line, print_notice, stdio};

const PLAIN_TEXT: &str = "text/plain";

/// The media types that `--save` writes, each with its file name extension.
const EXTENSIONS: [(&str, &str); 10] = [
    ("image/png", "png"),
    ("image/jpeg", "jpg"),
    ("image/gif", "gif"),
    ("image/svg+xml", "svg"),
    ("application/pdf", "pdf"),
    ("text/html", "html"),
    ("text/markdown", "md"),
    ("text/latex", "tex"),
    ("application/json", "json"),
    ("application/vnd.dataresource+json", "table.json"),
];

pub struct CodePrinter {
    as_json: bool,
    /// The folder of `--save`.
    folder: Option<PathBuf>,
    /// The number in the name of the file that was saved last.
    last_number: u64,
    stdout: OutputFilter,
    stderr: OutputFilter,
}

impl CodePrinter {
    /// Creates the folder of `--save` at once, so that no code runs if that fails.
    pub fn new(as_json: bool, folder: Option<PathBuf>) -> Result<Self> {
        if let Some(folder) = &folder {
            fs::create_dir_all(folder).with_context(|| format!("--save: create {folder:?}"))?;
        }
        let (stdout, stderr) =
            (OutputFilter::for_stream(&io::stdout()), OutputFilter::for_stream(&io::stderr()));
        Ok(Self { as_json, folder, last_number: 0, stdout, stderr })
    }

    pub fn print(&mut self, event: &Event) -> Result<()> {
        match event {
            _ if self.as_json => print_line(to_json(event))?,
            Event::Stdout(text) => stdio::write_stdout(&self.stdout.filter(text.as_bytes()))?,
            Event::Stderr(text) => stdio::write_stderr(&self.stderr.filter(text.as_bytes()))?,
            Event::Result(result) => self.print_result(result)?,
            Event::Error(v1::CodeError { name, value, traceback }) => {
                let text = match traceback.trim_end() {
                    "" => format!("{name}: {value}\n"),
                    traceback => format!("{traceback}\n"),
                };
                stdio::write_stderr(&self.stderr.filter(text.as_bytes()))?
            }
            Event::Finished(finished) if !finished.hint.is_empty() => print_notice(&finished.hint),
            Event::Finished(_) => {}
        }
        Ok(())
    }

    /// Prints a result's text. Each of its other formats is saved, or else named.
    fn print_result(&mut self, result: &v1::CodeResult) -> Result<()> {
        if let Some(text) = result.formats.get(PLAIN_TEXT) {
            print_line(String::from_utf8_lossy(text))?;
        }
        for (media_type, data) in result.formats.iter().filter(|(media_type, _)| *media_type != PLAIN_TEXT) {
            let extension = EXTENSIONS.iter().find(|(known, _)| known == media_type).map(|(_, found)| *found);
            print_notice(&match (extension, &self.folder) {
                (Some(extension), Some(folder)) => {
                    let saved = save(folder, &mut self.last_number, extension, data);
                    let path = saved.with_context(|| format!("--save: write a file in {folder:?}"))?;
                    format!("saved {}", path.display())
                }
                (Some(_), None) => format!("the result has {media_type}, which --save DIR would save"),
                (None, _) => format!("the result has {media_type:?}, which only --json prints"),
            });
        }
        Ok(())
    }
}

/// Writes `data` to a new file in `folder`, whose name has the next free number.
fn save(folder: &Path, last_number: &mut u64, extension: &str, data: &[u8]) -> io::Result<PathBuf> {
    loop {
        *last_number += 1;
        let path = folder.join(format!("result-{last_number}.{extension}"));
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return created?.write_all(data).map(|()| path),
        }
    }
}

fn to_json(event: &Event) -> Value {
    match event {
        Event::Stdout(text) => json!({"type": "stdout", "text": text}),
        Event::Stderr(text) => json!({"type": "stderr", "text": text}),
        Event::Result(result) => {
            let mut object =
                json!({"type": "result", "is_main": result.is_main, "formats": {}, "formats_base64": {}});
            for (media_type, data) in &result.formats {
                match str::from_utf8(data) {
                    Ok(text) => object["formats"][media_type] = text.into(),
                    Err(_) => object["formats_base64"][media_type] = BASE64_STANDARD.encode(data).into(),
                }
            }
            object
        }
        Event::Error(v1::CodeError { name, value, traceback }) => {
            json!({"type": "error", "name": name, "value": value, "traceback": traceback})
        }
        Event::Finished(finished) => json!({
            "type": "finished",
            "execution_count": finished.execution_count,
            "timed_out": finished.timed_out,
            "state_lost": finished.state_lost,
            "hint": Some(&finished.hint).filter(|hint| !hint.is_empty()),
        }),
    }
}
