import assert from "node:assert/strict";
import { NotFoundError, type Sandbox, TimeoutError } from "sandmount";
import { sandboxTest, useFreshHome, waitFor } from "./rig.ts";

useFreshHome();

const SPLIT_CRAB = String.raw`printf 'a\360\237'; sleep 0.2; printf '\246\200b\r\n\nend'`;
const SLEEPER = "echo $$ > pid; echo go; exec sleep 600";

function sleeperEnds(sandbox: Sandbox) {
  return waitFor(async () => (await sandbox.exec.run("kill -0 $(cat pid)")).exitCode);
}

sandboxTest("a non-zero exit, a signal and a timeout are results", async ({ exec }) => {
  const { stdout, stderr, exitCode } = await exec.run("echo out; echo err >&2; exit 3");
  assert.deepEqual([stdout, stderr, exitCode], ["out\n", "err\n", 3]);
  assert.equal((await exec.run("kill -9 $$")).signal, 9);
  const late = await exec.run("echo out; echo err >&2; sleep 600", { timeout: 5 });
  assert.deepEqual([late.stdout, late.stderr, late.exitCode, late.timedOut], ["out\n", "err\n", 124, true]);
});

sandboxTest("arguments, input, folder and variables arrive untouched", async ({ exec }) => {
  const text = "\uFEFF$HOME `id` 'é' \"🦀\" \\";
  assert.equal((await exec.run(["printf", "%s", text])).stdout, text);
  const options = { cwd: "/tmp", env: { A: text, UNSET: undefined } };
  assert.equal((await exec.run('pwd; printf %s "$A"', options)).stdout, `/tmp\n${text}`);
  assert.equal((await exec.run("od -An -tx1", { stdin: Uint8Array.of(0, 255) })).stdout.trim(), "00 ff");
});

sandboxTest("lines arrive whole and apart", async ({ exec }) => {
  const [lines, errors]: [string[], string[]] = [[], []];
  const { stdout } = await exec.run(`${SPLIT_CRAB}; echo no >&2`, {
    onLine: (line) => lines.push(line),
    onStderrLine: (line) => errors.push(line),
  });
  assert.deepEqual([lines, errors, stdout], [["a🦀b", "", "end"], ["no"], "a🦀b\r\n\nend"]);
});

sandboxTest("a line arrives while the command runs", async ({ exec, files }) => {
  const script = "echo waiting; until [ -e go ]; do sleep 0.02; done";
  assert.equal((await exec.run(script, { onLine: () => files.write("go", ""), timeout: 60 })).exitCode, 0);
});

sandboxTest("endless output keeps its head and tail, and comes in whole characters", async ({ exec }) => {
  const pieces: string[] = [];
  const script = "printf a; yes 🦀🦀🦀🦀🦀🦀🦀🦀 | tr -d '\\n' | head -c 20000000; printf z; echo last >&2";
  const { stdout, stderr, stdoutDropped } = await exec.run(script, { onLine: (line) => pieces.push(line) });
  assert.deepEqual([stdout.slice(0, 3), stdout.slice(-3), stderr], ["a🦀", "🦀z", "last\n"]);
  assert.equal(stdoutDropped, 20_000_002 - (8 << 20));
  assert(pieces.length > 5 && pieces.every((piece) => !/\p{Surrogate}/u.test(piece)));
  assert(pieces.join("") === `a${"🦀".repeat(5_000_000)}z`);
});

sandboxTest("aborting, or a callback that throws, kills the command", async (sandbox) => {
  const controller = new AbortController();
  const options = { signal: controller.signal, onLine: () => setTimeout(() => controller.abort(), 20) };
  await assert.rejects(sandbox.exec.run(SLEEPER, options), { name: "AbortError" });
  await sleeperEnds(sandbox);
  await assert.rejects(sandbox.exec.run("touch ran", options), { name: "AbortError" });
  await assert.rejects(sandbox.exec.run(SLEEPER, { onLine: () => assert.fail("mine") }), /mine/);
  await sleeperEnds(sandbox);
  assert.equal(await sandbox.files.exists("ran"), false);
});

sandboxTest("commands run at the same time", async ({ exec }) => {
  const run = (n: number) =>
    exec.run(`touch ${n}; until [ $(ls | wc -l) = 12 ]; do sleep 0.05; done; echo ${n}`);
  const results = await Promise.all(Array.from({ length: 12 }, (_, n) => run(n)));
  for (const [n, { stdout }] of results.entries()) assert.equal(stdout, `${n}\n`);
});

sandboxTest("a background command takes input, and can be looked up and killed", async (sandbox) => {
  const cat = await sandbox.exec.start("cat; exit 4");
  await cat.write("one\n");
  await waitFor(async () => (await cat.output()).stdout === "one\n");
  await assert.rejects(cat.wait({ timeout: 0.05 }), TimeoutError);
  await cat.write("two\n", { close: true });
  const { exitCode, stdout } = await sandbox.exec.get(cat.id).wait();
  assert.deepEqual([exitCode, stdout], [4, "one\ntwo\n"]);

  const service = await sandbox.exec.start(["sleep", "600"], { service: true });
  assert.equal((await service.info()).running, true);
  await assert.rejects(sandbox.exec.start("true", { onLine() {} } as never), /onLine/);
  await service.kill("SIGCONT");
  await service.kill();
  const running = (await sandbox.exec.list()).map((process) => process.running);
  assert.deepEqual(running, [false, false]);
});

sandboxTest("a terminal takes keys and a new size", async ({ exec }) => {
  const terminal = await exec.terminal({ command: `stty size; read x; stty size; ${SPLIT_CRAB}`, rows: 30 });
  let shown = "";
  while (!shown.includes("30 80")) shown += await terminal.read();
  await terminal.resize(40, 100);
  await terminal.write("\n");
  for await (const text of terminal) shown += text;
  assert.match(shown, /40 100.*a🦀b/s);
  assert.equal((await terminal.wait()).exitCode, 0);
  await terminal.kill();
});

sandboxTest("closing a terminal ends its reader and its shell", async (sandbox) => {
  const terminal = await sandbox.exec.terminal();
  await terminal.write("echo $$ > pid; echo $((6 * 7000))\n");
  let shown = "";
  const reader = (async () => {
    for await (const text of terminal) shown += text;
  })();
  await waitFor(() => shown.includes("42000"));
  await terminal.close();
  await reader;
  await sleeperEnds(sandbox);
});

sandboxTest("input of any size is streamed", async ({ exec, files }) => {
  const result = await exec.run("head -c 2000000; wc -c >&2", { stdin: Buffer.alloc(17_000_000, "x") });
  assert.deepEqual([result.stdout.length, result.stderr], [2_000_000, "15000000\n"]);
  async function* endless() {
    for (;;) yield "y".repeat(65_536);
  }
  assert.equal((await exec.run("head -c 3", { stdin: endless() })).stdout, "yyy");
  async function* broken() {
    yield "a part";
    throw new RangeError("the source failed");
  }
  await assert.rejects(exec.run("cat && touch whole", { stdin: broken() }), /the source failed/);
  assert.equal(await files.exists("whole"), false);
});

sandboxTest("input that is not found is not taken for the command's end", async ({ exec, files }) => {
  await assert.rejects(exec.run("cat", { stdin: files.stream("missing"), timeout: 30 }), NotFoundError);
});
