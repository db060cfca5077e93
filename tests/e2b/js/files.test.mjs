// Tests the files of a sandbox.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import test from "node:test";

import { NotFoundError } from "e2b";

import { createSandbox, eventually, stdoutOf } from "./fixtures.mjs";

test("text and bytes are read as they were written", async (context) => {
  const sandbox = await createSandbox(context);
  const [name, text, bytes] = ["new folder/é & 100%.txt", "one\r\ntwo", randomBytes(3 << 20)];
  await sandbox.files.write(name, text);
  assert.equal(await sandbox.files.read(name), text);
  assert.equal(await stdoutOf(sandbox, `cat '${name}'`), text);

  for (const gzip of [false, true]) {
    await sandbox.files.write(`/tmp/${gzip}`, new Blob([bytes]), { gzip });
    assert(bytes.equals(await sandbox.files.read(`/tmp/${gzip}`, { format: "bytes", gzip })));
  }
  await assert.rejects(sandbox.files.read("absent"), NotFoundError);
});

test("files are listed, described, renamed and removed", async (context) => {
  const { files } = await createSandbox(context);
  assert.deepEqual([await files.makeDir("/tmp/top/sub"), await files.makeDir("/tmp/top/sub")], [true, false]);
  await files.write([
    { path: "/tmp/top/a", data: "12345" },
    { path: "/tmp/top/sub/b", data: "" },
  ]);
  const list = async (depth) => (await files.list("/tmp/top", { depth })).map((e) => `${e.type} ${e.path}`);
  assert.deepEqual(await list(1), ["file /tmp/top/a", "dir /tmp/top/sub"]);
  const { size, owner, permissions } = await files.getInfo("/tmp/top/a");
  assert.deepEqual([size, owner, permissions], [5, "user", "-rw-r--r--"]);

  await files.rename("/tmp/top/a", "/tmp/top/sub/c");
  assert.deepEqual(await list(2), ["dir /tmp/top/sub", "file /tmp/top/sub/b", "file /tmp/top/sub/c"]);
  await files.remove("/tmp/top");
  assert.equal(await files.exists("/tmp/top"), false);
});

test("a watch reports what a command does beneath a folder", async (context) => {
  const sandbox = await createSandbox(context);
  await sandbox.files.makeDir("watched/sub");
  const events = [];
  const record = ({ type, name }) => void events.push(`${type} ${name}`);
  const watch = await sandbox.files.watchDir("watched", record, { recursive: true });
  await sandbox.commands.run("echo text > watched/sub/a; rm watched/sub/a");
  await eventually(() => events.includes("remove sub/a"));
  await watch.stop();
  assert.deepEqual([...new Set(events)], ["create sub/a", "write sub/a", "remove sub/a"]);
});

test("a signed URL transfers its own file with no key, and no other file", async (context) => {
  const sandbox = await createSandbox(context);
  const body = new FormData();
  body.append("file", new Blob(["uploaded"]), "a");
  assert.equal((await fetch(await sandbox.uploadUrl("/tmp/a"), { method: "POST", body })).status, 200);

  const url = new URL(await sandbox.downloadUrl("/tmp/a", { useSignatureExpiration: 600 }));
  assert.equal(await (await fetch(url)).text(), "uploaded");
  url.searchParams.set("path", "/etc/passwd");
  assert.equal((await fetch(url)).status, 401);
});
