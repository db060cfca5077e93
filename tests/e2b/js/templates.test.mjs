// Tests building templates, from the image that base_image.py makes.

import assert from "node:assert/strict";
import { mkdtempSync, writeFileSync } from "node:fs";
import test from "node:test";

import { BuildError, Template, waitForFile } from "e2b";

import { createSandbox, stdoutOf } from "./fixtures.mjs";

const { BASE_IMAGE } = process.env;

test("a template's steps and start command have run in its sandboxes", async (context) => {
  const fileContextPath = mkdtempSync(`${process.cwd()}/context-`);
  writeFileSync(`${fileContextPath}/note`, "copied\n");
  const template = Template({ fileContextPath })
    .fromImage(BASE_IMAGE)
    .setEnvs({ WORD: "ran" })
    .setWorkdir("/home/user/app")
    .copy("note", "note")
    .runCmd('echo "$WORD as $(whoami)" | tee result')
    .setStartCmd("echo started > /tmp/new; mv /tmp/new /tmp/started; sleep 600", waitForFile("/tmp/started"));
  const [name, logs] = [`js-${process.pid}`, []];
  assert.equal(await Template.exists(name), false);
  const onBuildLogs = ({ message }) => logs.push(message);
  await Template.build(template, name, { skipCache: true, onBuildLogs });
  assert.match(logs.join("\n"), /ran as user/);
  assert.equal(await Template.exists(name), true);

  const sandbox = await createSandbox(context, { template: name });
  assert.equal(await stdoutOf(sandbox, "cat note result /tmp/started"), "copied\nran as user\nstarted\n");
});

test("a step that fails is a build error, and leaves no template", async () => {
  const template = Template().fromDockerfile(`FROM ${BASE_IMAGE}\nRUN exit 7`);
  const isExplained = (error) => error instanceof BuildError && /\b7\b/.test(error.message);
  await assert.rejects(Template.build(template, "js-broken"), isExplained);
  assert.equal(await Template.exists("js-broken"), false);
});
