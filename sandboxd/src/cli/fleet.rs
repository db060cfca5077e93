//! Sends a request to every node of a fleet, for the commands whose answer one node cannot give alone.
//!
//! A fleet's proxy refuses such a request, and lists the nodes in its refusal. The client then repeats the request
//! once for each node, with a header that tells the proxy where to send it.

use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Request, Status};

use super::requests::all_pages;

pub type Node = AsciiMetadataValue;

/// Returns the nodes that the proxy's refusal lists. It is empty for any other error.
pub fn nodes_in(refusal: &Status) -> Vec<Node> {
    let nodes = (refusal.metadata().get("sandboxd-nodes").and_then(|nodes| nodes.to_str().ok()))
        .filter(|_| [Code::NotFound, Code::FailedPrecondition].contains(&refusal.code()));
    nodes.unwrap_or_default().split_terminator('/').filter_map(|node| node.parse().ok()).collect()
}

/// Builds a request for one node. With no node, the request is for whichever daemon answers.
pub fn request_for<T>(node: Option<Node>, message: T) -> Request<T> {
    let mut request = Request::new(message);
    if let Some(node) = node {
        request.metadata_mut().insert("sandboxd-node", node);
    }
    request
}

/// Collects every page of a listing, from one daemon or from each node of a fleet. It fails if any node fails.
/// `fetch` takes a node and a page token, and returns that page's items and the next page's token.
pub async fn list_on_all_nodes<T>(
    fetch: impl AsyncFn(Option<Node>, String) -> anyhow::Result<(Vec<T>, String)>,
) -> anyhow::Result<Vec<T>> {
    let refusal = match all_pages(async |token| fetch(None, token).await).await {
        Ok(items) => return Ok(items),
        Err(refusal) => refusal,
    };
    let nodes = refusal.downcast_ref().map(nodes_in).unwrap_or_default();
    if nodes.is_empty() {
        return Err(refusal);
    }
    let mut items = Vec::new();
    for node in nodes {
        items.extend(all_pages(async |token| fetch(Some(node.clone()), token).await).await?);
    }
    Ok(items)
}
