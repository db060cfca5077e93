"""Where `scripts/install-needs` puts the programs that these tests run."""

from harness import CHECKOUT

NODE = CHECKOUT / "target/e2b/node/bin/node"
# Run this script with `NODE`.
CONFORMANCE = CHECKOUT / "target/mcp/node_modules/@modelcontextprotocol/conformance/dist/index.js"
# This folder has the official clients and the reference servers, in `node_modules` and `python`.
SDKS = CHECKOUT / "target/sdks"
