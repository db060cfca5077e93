//! Tests that an official MCP client gets the same answers from a real server in a microVM as it does
//! directly.

use sandboxd_tests::mcp::sdks::*;

#[test]
fn the_typescript_client_gets_the_same_from_server_everything_in_a_guest() {
    let transcript = compare_direct_and_relayed(&RealServer::everything(), &[Sdk::TypeScript]).remove(0);
    for expected in ["Echo: héllo", "sampled", "elicited", "first progress [1"] {
        assert!(transcript.contains(expected), "{expected}: {transcript}");
    }
}
