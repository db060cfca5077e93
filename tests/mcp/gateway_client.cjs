// The official TypeScript client, which logs in whenever the gateway asks it to, and prints each call's result.
//
// Usage: gateway_client.cjs URL CALLS
// CALLS is a JSON array of [tool, arguments] pairs.

const { UnauthorizedError } = require("@modelcontextprotocol/sdk/client/auth.js");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");

const saved = {};
const authProvider = {
  redirectUrl: "http://127.0.0.1/callback",
  clientMetadata: { redirect_uris: ["http://127.0.0.1/callback"], token_endpoint_auth_method: "none" },
  clientInformation: () => saved.client,
  saveClientInformation: (client) => (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => (saved.verifier = verifier),
  redirectToAuthorization: async (url) => (saved.code = (await (await fetch(url)).json()).code),
};

async function main(url, calls) {
  let client, transport;
  const withLogin = (action) =>
    action().catch(async (error) => {
      if (!(error instanceof UnauthorizedError)) throw error;
      await transport.finishAuth(saved.code);
      return action();
    });
  await withLogin(() => {
    client = new Client({ name: "test", version: "1" }, { capabilities: { elicitation: {} } });
    client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { name: "elicited" } }));
    transport = new StreamableHTTPClientTransport(new URL(url), { authProvider });
    return client.connect(transport);
  });
  await client.listTools();
  const results = [];
  for (const [name, toolArguments] of JSON.parse(calls)) {
    results.push((await withLogin(() => client.callTool({ name, arguments: toolArguments }))).content[0].text);
  }
  console.log(JSON.stringify({ revision: transport.protocolVersion, results }));
  await transport.terminateSession();
  await client.close();
}

main(...process.argv.slice(2));
