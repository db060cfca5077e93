//! Keeps track of the `Mcp-Param-*` headers that each tool needs in the stateless revision. The helper learns
//! them from the lists of tools that pass through it.

use std::sync::Arc;

use http::HeaderName;

use super::exchange::request_text;
use super::headers::{ParamHeaders, name_of};
use super::relay::{Outgoing, Relay};
use sandboxd_model::limits::MCP_TOOLS;
use sandboxd_model::lock;
use sandboxd_parsers::jsonrpc::{CALL_TOOL, ENVELOPE, LIST_TOOLS, json};

impl Relay {
    /// Returns the `Mcp-Param-*` headers of a message, with their values before they are encoded.
    pub fn param_headers(&self, message: &Outgoing) -> Vec<(HeaderName, Option<String>)> {
        let tools = lock(&self.tools);
        if tools.is_empty() || message.method != CALL_TOOL {
            return Vec::new();
        }
        let params = message.params();
        let headers = name_of(CALL_TOOL, params).and_then(|name| tools.get(&name));
        let arguments = json::member(params, "arguments").unwrap_or("{}");
        let values = headers.into_iter().flat_map(|headers| headers.values(arguments));
        values.map(|(name, value)| (name.clone(), value)).collect()
    }

    /// Records the headers of the tools in an answer to `tools/list`. Returns the answer without the tools
    /// whose annotations are not valid, as the specification requires.
    pub async fn record_tools(&self, answer: String) -> String {
        let list = json::member(&answer, "result").and_then(|result| json::member(result, "tools"));
        let Some((list, Ok(tools))) = list.map(|list| (list, json::elements(list, MCP_TOOLS))) else {
            return answer;
        };
        let mut kept = Vec::new();
        for tool in &tools {
            let [name, schema] = json::members(tool, ["name", "inputSchema"]).unwrap_or_default();
            let name = name.and_then(json::string).unwrap_or_default();
            lock(&self.tools).remove(&name);
            match ParamHeaders::from_schema(schema.unwrap_or("{}")) {
                Ok(headers) => {
                    let mut known = lock(&self.tools);
                    if !headers.is_empty() && known.len() < MCP_TOOLS {
                        known.insert(name, headers);
                    }
                    kept.push(*tool);
                }
                Err(why) => self.log(&format!("the tool \"{name}\" is not listed, because {why}")).await,
            }
        }
        if kept.len() == tools.len() {
            return answer;
        }
        let range = json::range_of(list, &answer);
        format!("{}[{}]{}", &answer[..range.start], kept.join(","), &answer[range.end..])
    }

    /// Lists the server's tools again, as the client that sent `call`.
    pub async fn reload_tools(self: &Arc<Self>, call: &Outgoing) -> Option<()> {
        let values = json::members(json::member(call.params(), "_meta")?, ENVELOPE).ok()?;
        let members =
            ENVELOPE.iter().zip(values).filter_map(|(key, value)| Some(format!("\"{key}\":{}", value?)));
        let (envelope, mut cursor) = (Vec::from_iter(members).join(","), String::new());
        for _ in 0..MCP_TOOLS {
            let request =
                Outgoing::parse(request_text(LIST_TOOLS, &format!(r#"{{"_meta":{{{envelope}}}{cursor}}}"#)))?;
            let id = request.id.as_ref()?;
            let page = self.exchange(id, &request, self.expect_answer(id)).await.ok()??;
            let page = self.record_tools(page).await;
            let next = json::member(json::member(&page, "result")?, "nextCursor");
            cursor = format!(r#","cursor":{}"#, next.filter(|next| !["null", "\"\""].contains(next))?);
        }
        None
    }
}
