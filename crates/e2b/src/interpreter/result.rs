//! Translates a value that code has displayed, which the daemon gives by media type, into the fields of E2B's
//! `Result`.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandboxd_proto::v1::CodeResult;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

const TABLE_TYPE: &str = "application/vnd.dataresource+json";
/// The media types that have a field of their own. All others go in `extra`. A template's kernel can supply
/// the last two.
const FIELDS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

#[derive(Serialize)]
struct Line {
    r#type: &'static str,
    is_main_result: bool,
    #[serde(flatten)]
    fields: BTreeMap<&'static str, Format>,
    extra: BTreeMap<String, Format>,
}

/// A value in one format.
#[derive(Serialize)]
#[serde(untagged)]
enum Format {
    Text(String),
    /// JSON is passed on unparsed, which keeps the order of its keys and the digits of its numbers.
    Json(Box<RawValue>),
    Columns(#[serde(serialize_with = "as_map")] Vec<Column>),
}

/// A column's name and values.
type Column = (String, Vec<Box<RawValue>>);

/// A table in the form that pandas calls "table".
#[derive(Deserialize)]
struct Table {
    schema: Schema,
    data: Vec<BTreeMap<String, Box<RawValue>>>,
}

#[derive(Deserialize)]
struct Schema {
    fields: Vec<Field>,
    /// The names of the columns that hold the table's index.
    #[serde(default, rename = "primaryKey")]
    index: Vec<Value>,
}

#[derive(Deserialize)]
struct Field {
    name: Value,
}

/// Returns the line of a response that has the result.
pub fn to_line(result: CodeResult) -> String {
    let (mut fields, mut extra) = (BTreeMap::new(), BTreeMap::new());
    for (media_type, bytes) in result.formats {
        if let Some((_, field)) = FIELDS.iter().find(|(known, _)| *known == media_type) {
            fields.insert(*field, format(&media_type, &bytes));
        } else if media_type == TABLE_TYPE
            && let Some(columns) = columns(&bytes)
        {
            fields.entry("data").or_insert(columns);
        } else {
            extra.insert(media_type.clone(), format(&media_type, &bytes));
        }
    }
    let line = Line { r#type: "result", is_main_result: result.is_main, fields, extra };
    let text = serde_json::to_string(&line).expect("every key is a string");
    // Unparsed JSON may have line breaks between its tokens. In a string they are escaped.
    text.replace(['\n', '\r'], " ") + "\n"
}

fn format(media_type: &str, bytes: &[u8]) -> Format {
    let is_binary =
        media_type == "application/pdf" || media_type.starts_with("image/") && !media_type.ends_with("+xml");
    let is_json = media_type.ends_with("json") || media_type.starts_with("e2b/");
    if is_binary {
        return Format::Text(BASE64_STANDARD.encode(bytes));
    } else if is_json && let Ok(json) = serde_json::from_slice(bytes) {
        return Format::Json(json);
    }
    let text = String::from_utf8_lossy(bytes);
    // E2B shows a string without the quotes of its `repr`.
    let unquoted = ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    Format::Text(unquoted.filter(|_| media_type == "text/plain").unwrap_or(&text).into())
}

/// Returns a table's values by column, without its index, or nothing if a row lacks a column.
fn columns(table: &[u8]) -> Option<Format> {
    let Table { schema: Schema { fields, index }, mut data } = serde_json::from_slice(table).ok()?;
    // A column's name can be a number, which is a string where it is a key.
    let key = |name: &Value| name.as_str().map_or_else(|| name.to_string(), String::from);
    let index: BTreeSet<_> = index.iter().map(key).collect();
    let names = fields.iter().map(|field| key(&field.name)).filter(|name| !index.contains(name));
    let columns = names.map(|name| {
        let values = data.iter_mut().map(|row| row.remove(&name)).collect::<Option<_>>()?;
        Some((name, values))
    });
    columns.collect::<Option<_>>().map(Format::Columns)
}

fn as_map<S: Serializer>(columns: &[Column], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(columns.iter().map(|(name, values)| (name, values)))
}
