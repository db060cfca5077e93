//! Edits sandboxd's config file for `mcp import` and `mcp rm`.
//!
//! Each edit changes only the text that it must, so the rest keeps its comments, order and line endings. An
//! edit that would make the config invalid fails, and nothing reaches the disk before [`ConfigFile::save`].

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use toml_edit::{Array, Document, Item, Value};

use sandboxd_config::Config;
use sandboxd_host::state_dir::make_private_dir;

/// The comment after the header of a secret that `mcp import` has stored. No other secret is ever deleted.
pub const IMPORTED_MARK: &str = "# Imported. `sandboxd mcp rm` deletes it with its server.";

/// A config file with edits that have not been saved.
#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    /// The text on disk, or `None` if there is no file yet.
    saved_text: Option<String>,
    text: String,
    /// The secret files to create, with their values.
    new_secrets: Vec<(PathBuf, String)>,
    /// The secret files to delete.
    old_secrets: Vec<PathBuf>,
}

impl ConfigFile {
    /// Reads the file, which need not exist. Other edits wait until the returned lock is dropped.
    pub fn open(path: &Path) -> Result<(Self, File)> {
        let folder = path.parent().context("--config names no file")?;
        // The temporary file shows a missing permission before the user is asked any question.
        let lock = fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .and_then(|_| File::open(folder))
            .and_then(|folder| folder.lock().map(|()| folder))
            .with_context(|| format!("write in {}; use sudo", folder.display()))?;
        let saved_text = read_if_present(path)?;
        let text = saved_text.clone().unwrap_or_default();
        Config::parse(text.as_bytes()).map_err(|problem| anyhow!("{}, {problem}", path.display()))?;
        Ok((Self { path: path.into(), saved_text, text, new_secrets: vec![], old_secrets: vec![] }, lock))
    }

    pub fn is_new(&self) -> bool {
        self.saved_text.is_none()
    }

    pub fn is_world_readable(&self) -> bool {
        self.path.metadata().is_ok_and(|file| file.mode() & 0o004 != 0)
    }

    pub fn secrets_dir(&self) -> PathBuf {
        self.path.with_file_name("secrets")
    }

    pub fn config(&self) -> Result<Config, String> {
        validate(&self.text)
    }

    /// Returns the keys that the entry itself sets, without those of its profile.
    pub fn entry(&self, name: &str) -> Option<toml::Table> {
        self.text.parse::<toml::Table>().ok()?.get("mcp")?.get(name)?.as_table().cloned()
    }

    /// Returns the value of a secret, even if its file has not been saved yet.
    pub fn secret_value(&self, config: &Config, name: &str) -> Option<String> {
        let source = &config.secrets.get(name)?.source;
        match self.new_secrets.iter().find(|(file, _)| source.path().as_ref() == Ok(file)) {
            Some((_, value)) => Some(value.trim().to_owned()).filter(|value| !value.is_empty()),
            None => source.read().ok().map(|value| value.expose().into()),
        }
    }

    /// Appends `tables`, together with the secret files that they name.
    pub fn append(&mut self, tables: &str, secrets: Vec<(PathBuf, String)>) -> Result<(), String> {
        let separator = match &self.text[..] {
            "" => "",
            text if text.ends_with('\n') => "\n",
            _ => "\n\n",
        };
        self.splice(self.text.len()..self.text.len(), &format!("{separator}{tables}"))?;
        self.new_secrets.extend(secrets);
        Ok(())
    }

    /// Sets one of an entry's lists. An existing list keeps its layout, and must not be longer than `items`.
    pub fn set_list(&mut self, name: &str, key: &str, items: &[String]) -> Result<(), String> {
        let document = self.document()?;
        let missing = || format!("there is no [mcp.{name}]");
        let entry = document.get("mcp").and_then(|entries| entries.get(name)).ok_or_else(missing)?;
        if let Some(span) = entry.get(key).and_then(Item::span) {
            let old = self.text[span.clone()].parse::<Value>().ok();
            let mut list = old.and_then(|old| old.as_array().cloned()).unwrap_or_default();
            for (index, item) in items.iter().enumerate() {
                match list.get(index).map(Value::as_str) {
                    Some(old) if old == Some(item) => {}
                    Some(_) => _ = list.replace(index, item),
                    None => list.push(item),
                }
            }
            return self.splice(span, &list.to_string());
        }
        let (table, list) = (entry.as_table_like().ok_or_else(missing)?, Array::from_iter(items));
        let (anchor, value) = table.get_key_value("command").ok_or_else(missing)?;
        let (anchor, value) = anchor.span().zip(value.span()).ok_or_else(missing)?;
        if entry.is_inline_table() {
            return self.splice(value.end..value.end, &format!(", {key} = {list}"));
        }
        // The new line starts as that of `command` does, with an indentation or with `mcp.NAME.`.
        let lines = self.whole_lines(anchor.start..value.end);
        let start = &self.text[lines.start..anchor.start];
        let line_break = if self.text[..lines.end].ends_with('\n') { "" } else { "\n" };
        self.splice(lines.end..lines.end, &format!("{line_break}{start}{key} = {list}\n"))
    }

    /// Removes an entry, and the secrets that `mcp import` stored for it unless something else uses them.
    /// Returns a note about each of the entry's secrets.
    pub fn remove_entry(&mut self, name: &str) -> Result<Vec<String>, String> {
        let before = self.config()?;
        let secrets = before.mcp.get(name).map(|entry| entry.profile.secrets.clone()).unwrap_or_default();
        self.remove_table("mcp", name)?;
        let mut notes = Vec::new();
        for name in secrets {
            let file = self.secrets_dir().join(&name);
            let is_imported = self.has_imported_mark(&name)
                && before.secrets.get(&name).is_some_and(|it| it.source.path() == Ok(file.clone()));
            // The removal fails if a profile or another entry lists the secret.
            if !is_imported || self.remove_table("secrets", &name).is_err() {
                notes.push(format!("kept [secrets.{name}], which is in use or was not made by `mcp import`"));
            } else if !self.config()?.secret_files().contains(&file) {
                notes.push(format!("deleted the secret {name} and {}", file.display()));
                self.old_secrets.push(file);
            }
        }
        Ok(notes)
    }

    fn has_imported_mark(&self, secret: &str) -> bool {
        let span = self.document().ok().and_then(|document| document.get("secrets")?.get(secret)?.span());
        let header = span.and_then(|span| self.text[span.start..].lines().next());
        header.is_some_and(|header| header.contains(IMPORTED_MARK))
    }

    /// Removes the lines of the table `[section.name]`. The comments above it stay.
    fn remove_table(&mut self, section: &str, name: &str) -> Result<(), String> {
        let (document, mut spans) = (self.document()?, Vec::new());
        let Some(tables) = document.get(section) else { return Ok(()) };
        if tables.is_inline_table() {
            return Err(format!("`{section}` is an inline table; remove {name} from it by hand"));
        }
        tables.get(name).into_iter().for_each(|table| collect_spans(table, &mut spans));
        let doomed: Vec<_> = spans.into_iter().map(|span| self.whole_lines(span)).collect();
        let (mut text, mut offset) = (String::new(), 0);
        for line in self.text.split_inclusive('\n') {
            if !doomed.iter().any(|lines| lines.start < offset + line.len() && offset < lines.end) {
                text += line;
            } else if line.starts_with('[') && text.ends_with(&self.newline().repeat(2)) {
                // The empty line above a table goes with it.
                text.truncate(text.len() - self.newline().len());
            }
            offset += line.len();
        }
        validate(&text)?;
        self.text = text;
        Ok(())
    }

    /// Replaces the file in one step. Returns whether there was anything to change.
    pub fn save(self) -> Result<bool> {
        if self.text == self.saved_text.as_deref().unwrap_or_default() {
            return Ok(false);
        }
        let mut created = Vec::new();
        if let Err(error) = self.write(&mut created) {
            created.iter().for_each(|file| _ = fs::remove_file(file));
            return Err(error);
        }
        for file in self.old_secrets.iter().filter(|file| file.symlink_metadata().is_ok()) {
            fs::remove_file(file).with_context(|| format!("remove {}", file.display()))?;
        }
        Ok(true)
    }

    /// Writes the new secret files, which it lists in `created`, and then the config that names them.
    fn write(&self, created: &mut Vec<PathBuf>) -> Result<()> {
        let path = self.path.display();
        ensure!(read_if_present(&self.path)? == self.saved_text, "{path} has just been changed; try again");
        for (file, value) in &self.new_secrets {
            make_private_dir(&self.secrets_dir())?;
            let secret = File::options().write(true).create_new(true).mode(0o600).open(file);
            let written = secret.inspect(|_| created.push(file.clone())).and_then(|mut secret| {
                secret.write_all(value.as_bytes())?;
                secret.sync_all()
            });
            written.with_context(|| format!("write {}", file.display()))?;
        }
        let replace = || {
            let mut new = tempfile::NamedTempFile::new_in(self.path.with_file_name(""))?;
            if let Ok(old) = self.path.metadata() {
                std::os::unix::fs::fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
                new.as_file().set_permissions(old.permissions())?;
            }
            new.write_all(self.text.as_bytes())?;
            new.as_file().sync_all()?;
            io::Result::Ok(new.persist(&self.path)?)
        };
        replace().map(drop).with_context(|| format!("write {path}"))
    }

    fn document(&self) -> Result<Document<String>, String> {
        Document::parse(self.text.clone()).map_err(|error| error.message().into())
    }

    fn splice(&mut self, range: Range<usize>, replacement: &str) -> Result<(), String> {
        let mut text = self.text.clone();
        text.replace_range(range, &replacement.replace("\r\n", "\n").replace('\n', self.newline()));
        validate(&text)?;
        self.text = text;
        Ok(())
    }

    fn newline(&self) -> &'static str {
        if self.text.contains("\r\n") { "\r\n" } else { "\n" }
    }

    fn whole_lines(&self, span: Range<usize>) -> Range<usize> {
        let start = self.text[..span.start].rfind(['\n', '\u{feff}']);
        let start = start.map_or(0, |index| self.text.ceil_char_boundary(index + 1));
        start..self.text[span.end..].find('\n').map_or(self.text.len(), |index| span.end + index + 1)
    }
}

/// Adds the places of the headers and values that make up `item`.
fn collect_spans(item: &Item, spans: &mut Vec<Range<usize>>) {
    let Item::Table(table) = item else { return spans.extend(item.span()) };
    spans.extend(table.span().filter(|_| !table.is_implicit() && !table.is_dotted()));
    table.iter().for_each(|(_, inner)| collect_spans(inner, spans));
}

/// Parses an edited text. The error leaves out its line number, which is not that of the file on disk.
fn validate(text: &str) -> Result<Config, String> {
    Config::parse(text.as_bytes())
        .map_err(|problem| problem.split_once(": ").map_or(&problem[..], |(_, rest)| rest).into())
}

fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("read {}", path.display())),
    }
}
