// Prints everything that the official TypeScript client learns from a server.
//
// Usage: client.cjs CALLS COMMAND...
// CALLS is a JSON array of [tool, arguments] pairs, and COMMAND starts the server.

const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { CreateMessageRequestSchema, ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");

// This timeout is long enough for an emulated machine.
const longTimeout = { timeout: 900_000 };
const show = (name, value) => console.log(name, JSON.stringify(value));

async function main(calls, command, ...args) {
  const client = new Client({ name: "test", version: "1" }, { capabilities: { sampling: {}, elicitation: {} } });
  const content = { type: "text", text: "sampled" };
  client.setRequestHandler(CreateMessageRequestSchema, () => ({ role: "assistant", content, model: "scripted" }));
  client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { name: "elicited" } }));
  await client.connect(new StdioClientTransport({ command, args, env: process.env }), longTimeout);

  show("server", [client.getServerVersion(), client.getServerCapabilities(), client.getInstructions()]);
  show("tools", await client.listTools({}, longTimeout));
  for (const [name, toolArguments] of JSON.parse(calls)) {
    const steps = [];
    const options = { ...longTimeout, onprogress: (step) => steps.push(step.progress) };
    show(name, await client.callTool({ name, arguments: toolArguments }, undefined, options).catch(String));
    // The last progress notification races the result, with or without sandboxd, so only the first is shown.
    show("first progress", steps.slice(0, 1));
  }
  if (client.getServerCapabilities().resources) {
    const { resources } = await client.listResources({}, longTimeout);
    show("resources", resources);
    for (const { uri } of resources.slice(0, 1)) show("resource", await client.readResource({ uri }, longTimeout));
  }
  if (client.getServerCapabilities().prompts) {
    const { prompts } = await client.listPrompts({}, longTimeout);
    show("prompts", prompts);
    for (const { name } of prompts.slice(0, 1)) show("prompt", await client.getPrompt({ name }, longTimeout));
  }
  await client.close();
}

main(...process.argv.slice(2));
