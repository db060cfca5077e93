// Prints all that the official TypeScript client learns of a server: client.cjs CALLS COMMAND...

const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { CreateMessageRequestSchema, ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");

// Enough under emulation.
const patient = { timeout: 900_000 };
const show = (name, value) => console.log(name, JSON.stringify(value));

async function main(calls, command, ...args) {
  const client = new Client({ name: "test", version: "1" }, { capabilities: { sampling: {}, elicitation: {} } });
  const content = { type: "text", text: "sampled" };
  client.setRequestHandler(CreateMessageRequestSchema, () => ({ role: "assistant", content, model: "scripted" }));
  client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { name: "elicited" } }));
  await client.connect(new StdioClientTransport({ command, args, env: process.env }), patient);

  show("server", [client.getServerVersion(), client.getServerCapabilities(), client.getInstructions()]);
  show("tools", await client.listTools({}, patient));
  for (const [name, toolArguments] of JSON.parse(calls)) {
    const steps = [];
    const options = { ...patient, onprogress: (step) => steps.push(step.progress) };
    show(name, await client.callTool({ name, arguments: toolArguments }, undefined, options).catch(String));
    // The last step races the result, with or without sandboxd.
    show("first progress", steps.slice(0, 1));
  }
  if (client.getServerCapabilities().resources) {
    const { resources } = await client.listResources({}, patient);
    show("resources", resources);
    for (const { uri } of resources.slice(0, 1)) show("resource", await client.readResource({ uri }, patient));
  }
  if (client.getServerCapabilities().prompts) {
    const { prompts } = await client.listPrompts({}, patient);
    show("prompts", prompts);
    for (const { name } of prompts.slice(0, 1)) show("prompt", await client.getPrompt({ name }, patient));
  }
  await client.close();
}

main(...process.argv.slice(2));
