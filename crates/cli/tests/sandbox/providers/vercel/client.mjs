// The official JavaScript client against the stand-in. The argument is the path of its main file.
import assert from "node:assert/strict";
import { createServer } from "node:http";

const { Sandbox } = await import(process.argv[2]);
const { VERCEL_API_URL: base, VERCEL_TOKEN: token, VERCEL_TEAM_ID: teamId } = process.env;
const projectId = process.env.VERCEL_PROJECT_ID;
const redirected = (url, { dispatcher: _, ...options }) => {
  const { pathname, search } = new URL(url);
  return fetch(base + pathname + search, options);
};
const account = { token, teamId, projectId, fetch: redirected };
const control = (action, body = {}) =>
  fetch(`${base}/_stand-in/${projectId}/${action}`, {
    method: "POST",
    headers: { authorization: `Bearer ${token}` },
    body: JSON.stringify(body),
  });
const status = (code) => (error) => error.response.status === code;

const sandbox = await Sandbox.create({ ...account, name: "js", env: { A: "a" }, tags: { by: "js" } });
const sh = async (script, options = {}) => {
  const done = await sandbox.runCommand({ cmd: "sh", args: ["-c", script], ...options });
  return [done.exitCode, await done.stdout(), await done.stderr()];
};

assert.deepEqual(await sh("id -un; pwd; echo $A$B >&2; exit 3", { env: { B: "b" } }), [
  3,
  `ubuntu\n${sandbox.cwd}\n`,
  "ab\n",
]);
assert.deepEqual(await sh("sudo id -u; touch /etc/f 2>/dev/null"), [1, "0\n", ""]);
assert.deepEqual(await sh(String.raw`printf 'é\377'`), [0, "é\uFFFD", ""]);
const fuse = "exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 f /mnt";
assert.deepEqual(await sh(`${fuse} && grep -c ' /mnt fuse ' /proc/mounts`, { sudo: true }), [0, "1\n", ""]);
await assert.rejects(sandbox.runCommand("no-such-program"), status(400));

const bytes = Buffer.from(Array.from({ length: 70_000 }, (_, at) => at % 251));
await sandbox.writeFiles([{ path: "deep/bytes", content: bytes, mode: 0o755 }]);
assert.deepEqual(await sandbox.readFileToBuffer({ path: "deep/bytes" }), bytes);
assert.deepEqual(await sh("stat -c '%U %a' deep/bytes"), [0, "ubuntu 755\n", ""]);
assert.equal(await sandbox.readFileToBuffer({ path: "missing" }), null);
await assert.rejects(sandbox.writeFiles([{ path: "/etc/f", content: "x" }]), status(400));

await control("faults", { stdin: [null, "late", "429"], logs: ["cut"], wait: ["503"] });
const cat = await sandbox.runCommand({ cmd: "cat", stdin: true, detached: true });
await cat.writeStdin("one ");
await cat.writeStdin("two");
await cat.closeStdin();
assert.equal(await (await cat.wait()).stdout(), "one two");

const sleeper = await sandbox.runCommand({ cmd: "sleep", args: ["600"], detached: true });
await sleeper.kill("SIGTERM");
assert.equal((await sleeper.wait()).exitCode, 143);

const server = createServer((_, reply) => reply.end("hello")).listen(0, "127.0.0.1");
await new Promise((listening) => server.on("listening", listening));
const visit = async () => (await sh(`curl -s 127.0.0.1:${server.address().port}`))[1];
assert.equal(await visit(), "hello");
for (const [policy, reply] of [
  ["deny-all", ""],
  [{ allow: ["example.test"], subnets: { allow: ["127.0.0.2/32"] } }, ""],
  [{ subnets: { allow: ["127.0.0.0/8"] } }, "hello"],
]) {
  await sandbox.updateNetworkPolicy(policy);
  assert.equal(await visit(), reply);
}
server.close();

await sandbox.runCommand({ cmd: "sleep", args: ["600"], detached: true });
await sandbox.extendTimeout(60_000);
await sandbox.stop();
assert.deepEqual(await sh("ls deep; pgrep -x sleep"), [1, "bytes\n", ""]);
const { sandboxes } = await Sandbox.list({ ...account, tags: { by: "js" } });
assert.deepEqual(
  sandboxes.map(({ name }) => name),
  ["js"],
);

await assert.rejects(Sandbox.create({ ...account, name: "js" }), status(400));
await assert.rejects(Sandbox.create({ ...account, resources: { vcpus: 3 } }), status(400));
await assert.rejects(Sandbox.create({ ...account, __unknown: 1 }), status(400));
await assert.rejects(Sandbox.create({ ...account, token: "wrong" }), status(403));
await control("expire");
await assert.rejects(Sandbox.get({ ...account, name: "js", resume: true }), status(410));
await sandbox.delete();
await assert.rejects(Sandbox.get({ ...account, name: "js" }), status(404));
