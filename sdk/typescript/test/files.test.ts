import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { AlreadyExistsError, ConflictError, InvalidError, NotFoundError, PermissionError } from "sandmount";
import { runProgram, sandboxTest, useFreshHome } from "./rig.ts";

useFreshHome();

const AWKWARD = "-a b+c&d=é🦀%2F#?";

function describe(path: string): unknown {
  const stats = fs.lstatSync(path);
  if (stats.isSymbolicLink()) return fs.readlinkSync(path);
  const names = stats.isFile() ? undefined : fs.readdirSync(path).sort();
  const inside = names?.map((name) => [name, describe(join(path, name))]) ?? fs.readFileSync(path, "base64");
  return [stats.mode, Math.round(stats.mtimeMs / 1000), inside];
}

sandboxTest("any bytes under any name come back", async ({ files }) => {
  const data = Uint8Array.from({ length: 256 }, (_, byte) => byte);
  await files.write(`new/${AWKWARD}`, data, { mode: 0o755 });
  assert.deepEqual([...(await files.read(`new/${AWKWARD}`))], [...data]);
  assert.deepEqual([...(await files.read(`new/${AWKWARD}`, { offset: 3, length: 2 }))], [3, 4]);
  const listed = (await files.list("new")).map(({ name, kind, size, mode }) => [name, kind, size, mode]);
  assert.deepEqual(listed, [[AWKWARD, "file", 256, 0o755]]);
});

sandboxTest("files can be appended, copied, moved and deleted", async ({ files }) => {
  await files.mkdir("a/b");
  await files.write("a/one", "é");
  await files.append("a/one", "🦀");
  await files.copy("a/one", "a/two");
  await files.move("a/two", "three");
  assert.equal(await files.readText("three"), "é🦀");
  assert.deepEqual([await files.exists("a/two"), (await files.stat("a/b")).kind], [false, "directory"]);
  await assert.rejects(files.delete("a"), ConflictError);
  await files.delete("a", { recursive: true });
  await assert.rejects(files.read("a/one"), NotFoundError);
  await assert.rejects(files.write("x", {} as never), InvalidError);
});

sandboxTest("streams go both ways, and one that breaks leaves the old file", async ({ files }, folder) => {
  const data = randomBytes(3 << 20);
  fs.writeFileSync(join(folder, "file"), data);
  await files.write("file", fs.createReadStream(join(folder, "file")));
  await files.write("copy", files.stream("file"));
  async function* broken() {
    yield* ["new", ""];
    throw new Error("the source broke");
  }
  await assert.rejects(files.write("copy", broken()), /the source broke/);
  assert(data.equals(await files.read("copy")));
});

sandboxTest("a stream that fails before it is read fails only the call", async ({ exec, files }, folder) => {
  const missing = () => fs.createReadStream(join(folder, "missing"));
  await assert.rejects(files.write("file", missing()), { code: "ENOENT" });
  await assert.rejects(exec.run("cat", { stdin: missing() }), { code: "ENOENT" });
});

sandboxTest("an upload can be aborted while its source is silent", async ({ files }) => {
  const controller = new AbortController();
  async function* silent() {
    yield "a part";
    await new Promise(() => controller.abort());
  }
  await assert.rejects(files.write("file", silent(), { signal: controller.signal }), { name: "AbortError" });
  assert.equal(await files.exists("file"), false);
});

sandboxTest("an endless upload to a read-only mount is refused", async ({ files, mounts }, folder) => {
  await mounts.add({ source: folder, path: "/data", mode: "ro" });
  async function* endless() {
    for (;;) yield new Uint8Array(1 << 16);
  }
  await assert.rejects(files.write("/data/file", endless()), PermissionError);
  await assert.rejects(files.write("/data/file", new Uint8Array(32 << 20)), PermissionError);
});

sandboxTest("a folder goes in and out with its modes, times and links", async (sandbox, folder) => {
  const [source, copy] = [join(folder, "source"), join(folder, "new/copy")];
  for (const name of ["empty", "locked"]) fs.mkdirSync(join(source, name), { recursive: true });
  for (let n = 0; n < 20; n++) fs.writeFileSync(join(source, `locked/${n}`), `${n}`);
  fs.writeFileSync(join(source, AWKWARD), randomBytes(2 << 20), { mode: 0o751 });
  fs.symlinkSync(folder, join(source, "outside"));
  fs.symlinkSync("no/where", join(source, "dangling"));
  fs.chmodSync(join(source, "locked"), 0o555);
  for (const name of [
    AWKWARD,
    "locked",
    "empty",
    ".",
    ...Array.from({ length: 20 }, (_, n) => `locked/${n}`),
  ]) {
    fs.utimesSync(join(source, name), 1e9, 1e9);
  }
  await sandbox.copyIn(source, "in");
  await sandbox.copyOut("in", copy);
  assert.deepEqual(describe(copy), describe(source));
  assert.deepEqual(fs.readdirSync(folder).sort(), ["new", "source"]);
  await assert.rejects(sandbox.copyOut("in", copy), AlreadyExistsError);
});

sandboxTest("a file comes out through a link and replaces one", async (sandbox, folder) => {
  const copy = join(folder, "copy");
  await sandbox.exec.run("echo hi > script; chmod 755 script; ln -s script link");
  fs.symlinkSync("elsewhere", copy);
  await sandbox.copyFileOut("link", copy);
  assert.deepEqual([fs.lstatSync(copy).mode, fs.readFileSync(copy, "utf8")], [0o100755, "hi\n"]);

  await assert.rejects(sandbox.copyIn(join(folder, "missing"), "x"), NotFoundError);
  await assert.rejects(sandbox.copyFileOut("missing", join(folder, "new/x")), NotFoundError);
  await assert.rejects(sandbox.copyFileOut("/workspace", join(folder, "x")), InvalidError);
  await assert.rejects(sandbox.copyFileOut("script", folder), InvalidError);
  assert.deepEqual(fs.readdirSync(folder), ["copy"]);
});

test("a large file is never held in memory, even for a slow reader", async () => {
  const printed = await runProgram(`
    import fs from "node:fs";
    fs.writeFileSync("large", "");
    fs.truncateSync("large", 160 << 20);
    const sandbox = await Sandbox.create();
    const peak = () => /VmHWM:\\s*(\\d+)/.exec(fs.readFileSync("/proc/self/status"))[1] >> 10;
    const before = peak();
    await sandbox.copyIn("large", "large");
    const waiting = sandbox.files.stream("large");
    await waiting.next();
    await sandbox.copyFileOut("large", "back");
    await waiting.return();
    await sandbox.close();
    console.log(\`\${fs.statSync("back").size >> 20} \${peak() - before}\`);
    fs.rmSync("back");`);
  const [size, growth] = printed.split(" ").map(Number);
  assert.equal(size, 160);
  assert(Number(growth) < 128, `it grew by ${growth} MiB`);
});
