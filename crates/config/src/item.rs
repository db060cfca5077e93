//! One value of the config file, with its key and its position. `table` finds the items, and an item reports
//! its own errors.

use serde_json::Value;
use toml::de::DeValue;

use super::findings::{Report, Severity};

/// What `config show` prints in place of a value that may be secret. No config may contain it.
pub const HIDDEN: &str = "<hidden by config show>";

/// Parses the text of a value. The error says how to correct the value.
pub type Parser<'p, T> = &'p dyn Fn(&str) -> Result<T, String>;

/// A value in the file. It is either the value of a key, or one element of a list.
#[derive(Clone)]
pub struct Item<'a> {
    pub report: &'a Report,
    /// The last part of `key`.
    pub name: &'a str,
    /// The full key under which the value is written, such as `profiles.build.memory`.
    pub key: String,
    pub offset: usize,
    pub value: &'a DeValue<'a>,
}

impl Item<'_> {
    pub fn report(&self, severity: Severity, problem: &str) {
        self.report.add(self.offset, severity, format!("{}: {problem}", self.key));
    }

    pub fn error(&self, problem: &str) {
        self.report(Severity::Error, problem);
    }

    /// The error does not quote the value, which may be a secret, as in `secrets.NAME = "VALUE"`.
    pub fn wrong_type(&self, expected: &str) {
        self.error(&format!("expected {expected}, but found a TOML {}", self.value.type_str()));
    }

    /// Returns a string or a number as text, so that `cpus = 2` and `cpus = "2"` mean the same.
    fn text(&self) -> Option<String> {
        let text = match self.value {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Integer(number) => Some(
                i64::from_str_radix(number.as_str(), number.radix())
                    .map_or(number.to_string(), |number| number.to_string()),
            ),
            DeValue::Float(number) => number.as_str().parse().ok().map(|number: f64| number.to_string()),
            _ => None,
        };
        match &text {
            None => self.wrong_type("a string or a number"),
            Some(text) if text.contains(HIDDEN) => {
                self.error(&format!("replace {HIDDEN} with the real value"))
            }
            Some(_) => return text,
        }
        None
    }

    /// Returns the value as `config show` prints it, provided that it is valid.
    pub fn as_written(&self) -> Value {
        let text = self.text().unwrap_or_default();
        text.parse::<i64>().ok().filter(|_| self.value.is_integer()).map_or(text.into(), Value::from)
    }

    pub fn parse<T>(&self, parse: Parser<T>) -> Option<T> {
        parse(&self.text()?).map_err(|problem| self.error(&problem)).ok()
    }

    /// Returns the elements of a list.
    pub fn elements(&self) -> Vec<Self> {
        let Some(list) = self.value.as_array() else {
            self.wrong_type("a list in square brackets");
            return Vec::new();
        };
        let elements = list.iter();
        elements.map(|raw| Self { offset: raw.span().start, value: raw.get_ref(), ..self.clone() }).collect()
    }
}
