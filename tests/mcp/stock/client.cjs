// Calls tools with the official TypeScript client. It is used as client.py is.

const { createInterface } = require("node:readline");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

// This timeout is long enough for a loaded machine.
const longTimeout = { timeout: 900_000 };

async function main(servers) {
  const clients = {};
  for (const [name, [command, ...args]] of Object.entries(servers)) {
    clients[name] = new Client({ name: "test", version: "1" });
    await clients[name].connect(new StdioClientTransport({ command, args, env: process.env }), longTimeout);
  }
  for await (const line of createInterface({ input: process.stdin })) {
    const [server, name, toolArguments] = JSON.parse(line);
    const result = await clients[server].callTool({ name, arguments: toolArguments }, undefined, longTimeout);
    console.log(JSON.stringify(result));
  }
  await Promise.all(Object.values(clients).map((client) => client.close()));
}

main(JSON.parse(process.argv[2]));
