// A job through the TypeScript SDK, in the repository that is the working folder. The argument is the provider.
import assert from "node:assert/strict";
import fs from "node:fs";
import { Sandbox, UnsupportedError } from "sandmount";

const name = process.argv[2];
const { [name]: service } = await import(`sandmount/sandboxes/${name}`);
const env = { SDK: "TypeScript" };

const job = await Sandbox.create({ provider: service({ env, lease: "2m" }), git: { repo: "." } });
assert.equal(job.provider.name, name);
await job.exec.run("./agent.sh", { cwd: job.worktreePath });
const { commits } = await job.sync();
assert.equal(commits.length, 1);

const lines = [];
const ran = await job.exec.run("echo one; echo two; echo oops >&2; exit 3", {
  onLine: (line) => lines.push(line),
});
assert.deepEqual([lines, ran.stdout, ran.stderr, ran.exitCode], [["one", "two"], "one\ntwo\n", "oops\n", 3]);

const bytes = Buffer.from(Array.from({ length: 256 }, (_, at) => at));
fs.mkdirSync("../folder/deep", { recursive: true });
fs.writeFileSync("../folder/deep/bytes", bytes);
await job.copyIn("../folder", "/tmp/folder");
await job.copyFileOut("/tmp/folder/deep/bytes", "../back");
assert.deepEqual(fs.readFileSync("../back"), bytes);
await job.close();

const head = Sandbox.create({ provider: service(), git: { repo: ".", strategy: "head" } });
await assert.rejects(head, UnsupportedError);
