//! The keys of an `[mcp.NAME]` table that turn on content filters, and that mark what the server's tools do
//! with data. docs/mcp-filters.md describes them.

use std::collections::BTreeMap;

use super::table::Table;
use super::values::{size, variant};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::format_size;
use sandboxd_model::{Filter, FilterAction, FilterActions, Marks, variant_name};

pub const KEYS: [&str; 4] = ["result_filters", "argument_filters", "marks", "tool_marks"];

const RESULT_KEYS: [&str; 9] = [
    "credentials",
    "personal_data",
    "email_addresses",
    "phone_numbers",
    "card_numbers",
    "account_numbers",
    "hidden_unicode",
    "max_size",
    "oversize",
];
const ARGUMENT_KEYS: [&str; 3] = ["credentials", "injection", "shell_metacharacters"];
/// The filters for which the key `personal_data` sets the default.
const PERSONAL_DATA: [Filter; 4] =
    [Filter::EmailAddresses, Filter::PhoneNumbers, Filter::CardNumbers, Filter::AccountNumbers];
/// The lower bound leaves room for the notice that a result was cut.
const MAX_SIZE: Bounds<u64> =
    Bounds { min: 4 << 10, max: limits::MCP_MESSAGE_BYTES as u64, show: format_size };

/// The content filters and the marks of one entry. By default it has none.
#[derive(Clone, Debug, Default)]
pub struct McpFilters {
    /// The filters for all that the server sends. They do not vary by tool, because a notification or a
    /// task's result does not say which tool it came from.
    pub results: FilterActions,
    /// The size above which [`Filter::Oversize`] matches. It is set exactly if that filter is on.
    pub max_result_bytes: Option<usize>,
    arguments: FilterActions,
    tool_arguments: BTreeMap<String, FilterActions>,
    marks: Marks,
    tool_marks: BTreeMap<String, Marks>,
}

impl McpFilters {
    /// Returns the filters for the arguments of `tool`, or with `None`, those of the entry as a whole.
    pub fn arguments(&self, tool: Option<&str>) -> &FilterActions {
        tool.and_then(|tool| self.tool_arguments.get(tool)).unwrap_or(&self.arguments)
    }

    pub fn marks(&self, tool: &str) -> &Marks {
        self.tool_marks.get(tool).unwrap_or(&self.marks)
    }

    /// Returns each key that has settings for single tools, with the names of those tools.
    pub fn named_tools(&self) -> [(&'static str, Vec<&str>); 2] {
        [
            ("tool_marks", self.tool_marks.keys().map(String::as_str).collect()),
            ("argument_filters.tools", self.tool_arguments.keys().map(String::as_str).collect()),
        ]
    }

    pub fn has_marks(&self) -> bool {
        !self.marks.is_empty() || self.tool_marks.values().any(|marks| !marks.is_empty())
    }
}

/// Reads the filters and the marks from an entry's table.
pub fn read(entry: &Table) -> McpFilters {
    let (results, max_result_bytes) = result_filters(&entry.table("result_filters", &RESULT_KEYS));
    let table = entry.table("argument_filters", &[&ARGUMENT_KEYS[..], &["tools"]].concat());
    let arguments = argument_filters(&table, FilterActions::new());
    let tools = table.map("tools").tables(&ARGUMENT_KEYS);
    let tool_arguments =
        tools.iter().map(|tool| (tool.name().into(), argument_filters(tool, arguments.clone()))).collect();
    let table = entry.map("tool_marks");
    let tool_marks = table.items.iter().map(|tool| (tool.name.into(), marks(&table, tool.name))).collect();
    McpFilters {
        results,
        max_result_bytes,
        arguments,
        tool_arguments,
        marks: marks(entry, "marks"),
        tool_marks,
    }
}

fn marks(table: &Table, key: &str) -> Marks {
    table.optional_list(key, &variant).into_iter().flatten().collect()
}

fn result_filters(table: &Table) -> (FilterActions, Option<usize>) {
    let mut actions = FilterActions::new();
    if let Some(action) = table.get("personal_data", &action).flatten() {
        actions.extend(PERSONAL_DATA.map(|filter| (filter, action)));
    }
    let max_size = table.quantity("max_size", size, &MAX_SIZE);
    if max_size.is_some() {
        actions.insert(Filter::Oversize, FilterAction::Redact);
    }
    for filter in
        [Filter::Credentials, Filter::HiddenUnicode, Filter::Oversize].into_iter().chain(PERSONAL_DATA)
    {
        read_action(table, filter, &mut actions);
    }
    let is_capped = actions.contains_key(&Filter::Oversize);
    if is_capped && table.is_certainly_absent("max_size") {
        table.error("`oversize` needs `max_size`; add one, such as \"100KiB\"");
    }
    (actions, max_size.filter(|_| is_capped).map(|bytes| bytes as usize))
}

/// Returns `inherited`, overridden by the keys of `table`.
fn argument_filters(table: &Table, inherited: FilterActions) -> FilterActions {
    let mut actions = inherited;
    read_action(table, Filter::Credentials, &mut actions);
    for filter in [Filter::Injection, Filter::ShellMetacharacters] {
        read_action(table, filter, &mut actions);
        if actions.get(&filter) == Some(&FilterAction::Redact)
            && let Some(item) = table.item(&variant_name(filter))
        {
            item.error(
                "a command or a query with a part removed would do something else; use `block` or `ask`",
            );
        }
    }
    actions
}

/// Turns `filter` on or off in `actions`, if `table` has its key.
fn read_action(table: &Table, filter: Filter, actions: &mut FilterActions) {
    match table.get(&variant_name(filter), &action) {
        Some(Some(action)) => _ = actions.insert(filter, action),
        Some(None) => _ = actions.remove(&filter),
        None => {}
    }
}

/// Parses an action, or `off` as `None`.
fn action(text: &str) -> Result<Option<FilterAction>, String> {
    match text {
        "off" => Ok(None),
        _ => variant(text).map(Some).map_err(|problem| format!("{problem}, or `off`")),
    }
}
