// Node loads this before the conformance suite, which has no option for a token. It adds TOKEN to every request,
// whether it is made with `fetch`, undici or `node:http`.

const channels = require("node:diagnostics_channel");
const http = require("node:http");
const { syncBuiltinESMExports } = require("node:module");

const authorization = `Bearer ${process.env.TOKEN}`;
channels.subscribe("undici:request:create", ({ request }) => request.addHeader("authorization", authorization));

const request = http.request;
http.request = (...args) => request(...args).setHeader("authorization", authorization);
syncBuiltinESMExports();
