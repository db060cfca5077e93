//! Parses and edits one page of a server's list of tools or prompts. `listing` requests the pages, and
//! `tools` and `prompts` remove the items that a client may not see.

use sandboxd_model::limits::MCP_TOOLS;
use sandboxd_parsers::jsonrpc::{LIST_PROMPTS, LIST_TOOLS, Message, json};

pub const TOOLS: ListKind = ListKind { method: LIST_TOOLS, member: "tools", parameters: "inputSchema" };
pub const PROMPTS: ListKind = ListKind { method: LIST_PROMPTS, member: "prompts", parameters: "arguments" };

/// One tool or prompt from a server's list.
pub struct ListItem {
    pub name: String,
    /// The item's JSON, exactly as the server wrote it.
    pub definition: String,
}

/// Describes one kind of list: [`TOOLS`] or [`PROMPTS`].
pub struct ListKind {
    pub method: &'static str,
    /// The member of the result that holds the list.
    pub member: &'static str,
    /// The member of an item that describes its arguments.
    parameters: &'static str,
}

impl ListKind {
    /// Parses the items in one page of the list.
    pub fn parse_items(&self, result: &Message) -> Result<Vec<ListItem>, String> {
        let item = |definition: &str| {
            let [name, _] = json::members(definition, ["name", self.parameters])?;
            let name = name.and_then(json::string).ok_or("it has an item with no name")?;
            Ok(ListItem { name, definition: definition.into() })
        };
        let read = || -> Result<_, String> {
            let [list] = json::members(result.body(), [self.member])?;
            let list = list.ok_or_else(|| format!("it has no \"{}\"", self.member))?;
            json::elements(list, MCP_TOOLS)?.into_iter().map(item).collect()
        };
        read().map_err(|why| format!("the server's list of {} was refused: {why}", self.member))
    }

    /// Returns `result` with `items` in place of its list. [`Self::parse_items`] must have accepted `result`.
    pub fn replace_items(&self, result: Message, items: Vec<ListItem>) -> Message {
        let definitions: Vec<_> = items.into_iter().map(|item| item.definition).collect();
        match result.get(self.member) {
            Some(list) => result.replace(list, &format!("[{}]", definitions.join(","))),
            None => result,
        }
    }
}
