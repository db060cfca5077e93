// Tests HTTP and WebSocket to a port in a sandbox. These tests need the endpoint with a domain.

import assert from "node:assert/strict";
import { once } from "node:events";
import test from "node:test";

import { createSandbox, eventually } from "./fixtures.mjs";

// This server answers HTTP with the request's method, path and body. It answers the first WebSocket message,
// which must be short, with the same text.
const SERVER = `
const server = require("http").createServer(async (request, response) => {
  response.end([request.method, request.url, await require("stream/consumers").text(request)].join(" "));
});
server.on("upgrade", (request, socket) => {
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = require("crypto").createHash("sha1").update(key).digest("base64");
  const head = ["HTTP/1.1 101 OK", "Connection: Upgrade", "Upgrade: websocket"];
  socket.write([...head, "Sec-WebSocket-Accept: " + accept, "", ""].join("\\r\\n"));
  socket.once("data", (frame) => {
    const text = frame.subarray(6).map((byte, index) => byte ^ frame[2 + (index % 4)]);
    socket.end(Buffer.from([0x81, text.length, ...text]));
  });
});
server.listen(3000, "127.0.0.1", () => console.log("ready"));
`;

async function startServer(context, options) {
  const sandbox = await createSandbox(context, options);
  await sandbox.files.write("server.cjs", SERVER);
  const server = await sandbox.commands.run("node server.cjs", { background: true });
  await eventually(() => server.stdout);
  await server.disconnect();
  return sandbox;
}

test("a port needs the sandbox's token by default", async (context) => {
  const sandbox = await startServer(context);
  const url = `https://${sandbox.getHost(3000)}/path?query=1`;
  assert.equal((await fetch(url)).status, 403);
  const headers = { "e2b-traffic-access-token": sandbox.trafficAccessToken };
  const response = await fetch(url, { method: "PUT", headers, body: "body" });
  assert.equal(await response.text(), "PUT /path?query=1 body");
  assert.equal((await fetch(`https://${sandbox.getHost(3001)}`, { headers })).status, 502);
});

test("a public port serves HTTP and WebSocket with no token", async (context) => {
  const sandbox = await startServer(context, { network: { allowPublicTraffic: true } });
  assert.equal(await (await fetch(`https://${sandbox.getHost(3000)}`)).text(), "GET / ");
  const socket = new WebSocket(`wss://${sandbox.getHost(3000)}`);
  await once(socket, "open");
  socket.send("hello");
  const [message] = await once(socket, "message");
  assert.equal(message.data, "hello");
});
