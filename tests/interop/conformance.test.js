import assert from "node:assert/strict";
import { globSync, readFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import { listen, Rig, tool } from "./support.js";

// Each scenario with the checks that cannot pass, and why.
const SCENARIOS = {
  "server-initialize": {},
  "server-stateless": {
    "sep-2575-server-rejects-undeclared-capability": "needs the fixture tool test_missing_capability",
    "sep-2575-missing-capability-http-400": "needs the fixture tool test_missing_capability",
    "sep-2575-http-server-no-independent-requests-on-stream": "needs the fixture tool test_streaming_elicitation",
    "sep-2575-server-no-log-without-loglevel": "needs the fixture tool test_logging_tool",
    "sep-2575-server-sends-tools-list-changed-on-subscription": "needs a fixture tool that changes the tool list",
  },
  ping: {},
  "tools-list": {},
  caching: {
    "sep-2549-prompts-list-caching-hints": "prompts are not advertised",
    "sep-2549-resources-list-caching-hints": "resources are not advertised",
    "sep-2549-resources-templates-list-caching-hints": "resources are not advertised",
  },
  "http-header-validation": {},
  "dns-rebinding-protection": {},
};

test("the conformance runner's transport scenarios", async (t) => {
  // The runner cannot send a key, so a relay adds one and changes nothing else.
  let rig;
  let key;
  const relay = createServer((incoming, outgoing) => {
    const headers = { ...incoming.headers, authorization: `Bearer ${key}` };
    const onward = request(rig.url + incoming.url, { method: incoming.method, headers }, (answer) => {
      answer.pipe(outgoing.writeHead(answer.statusCode, answer.headers));
    });
    incoming.pipe(onward.on("error", () => outgoing.destroy()));
  });
  const origin = `http://localhost:${await listen(t, relay)}`;
  rig = await Rig.start(t, { env: { ROOKERY_SERVER__PUBLIC_URL: origin } });
  ({ key } = await rig.login());

  for (const [scenario, expected] of Object.entries(SCENARIOS)) {
    await t.test(scenario, async () => {
      const results = join(rig.folder, scenario);
      await tool("conformance", ["server", "--url", `${origin}/mcp`, "--scenario", scenario, "-o", results]);
      const checks = globSync(`${results}/**/checks.json`).flatMap((file) => JSON.parse(readFileSync(file)));
      const failed = checks.filter((check) => ["FAILURE", "WARNING"].includes(check.status));
      assert.ok(checks.some((check) => check.status === "SUCCESS"));
      const report = failed.map((check) => `${check.id}: ${check.errorMessage}`).join("\n");
      assert.deepEqual(failed.map((check) => check.id).sort(), Object.keys(expected).sort(), report);
    });
  }
});
