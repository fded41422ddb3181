// Drives a server with E2B's own JavaScript client, whose entry point is the argument.
import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { after, before, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

// Without these the client would go to E2B itself.
for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]) {
  assert.match(process.env[name], /^http:\/\/127\.0\.0\.1:/);
}
assert.equal(process.env.E2B_DOMAIN, "localhost");
const e2b = await import(process.argv[2]);
const { Sandbox, Volume } = e2b;

async function waitFor(condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `it never happened: ${condition}`);
    await sleep(50);
  }
}

async function create(context, options) {
  const sandbox = await Sandbox.create(options);
  context.after(() => sandbox.kill());
  return sandbox;
}

describe("in one sandbox", () => {
  let sandbox, commands, files;
  const out = async (script, options) => (await commands.run(script, options)).stdout;
  before(async () => {
    sandbox = await Sandbox.create({ envs: { WHO: "me" } });
    ({ commands, files } = sandbox);
  });
  after(() => sandbox.kill());

  test("commands stream their output, fail with their code, and run as any user", async () => {
    let streamed = "";
    const failing = commands.run("echo é $WHO $N $PWD; echo no >&2; exit 3", {
      envs: { N: "1" },
      onStdout: (text) => {
        streamed += text;
      },
    });
    await assert.rejects(failing, { name: "CommandExitError", exitCode: 3, stderr: "no\n" });
    assert.equal(streamed, "é me 1 /home/user\n");
    assert.equal(await out("id -un; pwd", { user: "root", cwd: "/tmp" }), "root\n/tmp\n");
    assert.equal((await out("head -c 5000000 /dev/zero")).length, 5_000_000);
    await assert.rejects(out("true", { user: "nemo" }), e2b.AuthenticationError);
    await assert.rejects(out("sleep 1000", { timeoutMs: 500 }), e2b.TimeoutError);
    await waitFor(async () => (await commands.list()).length === 0);
  });

  test("a background command takes input, and can be left, found again and killed", async () => {
    const first = await commands.run("tr a-z A-Z", { background: true, stdin: true });
    await first.disconnect();
    const listed = (await commands.list()).find(({ pid }) => pid === first.pid);
    assert.equal(listed.args.at(-1), "tr a-z A-Z");
    const again = await commands.connect(first.pid);
    await commands.sendStdin(first.pid, "shout");
    await commands.closeStdin(first.pid);
    assert.equal((await again.wait()).stdout, "SHOUT");

    const sleeper = await commands.run("sleep 1000", { background: true });
    assert.deepEqual([await sleeper.kill(), await sleeper.kill()], [true, false]);
    await assert.rejects(sleeper.wait(), { exitCode: -1 });
    await assert.rejects(commands.connect(sleeper.pid), e2b.NotFoundError);
  });

  test("a terminal takes input and a new size", async () => {
    const screen = [];
    const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (data) => screen.push(data) });
    // A shell that is about to read a line sets the size that it last saw, so this one is kept busy.
    const script = `: > busy; until [ "$(stty size)" != "24 80" ]; do sleep 0.02; done; stty size; exit\n`;
    await sandbox.pty.sendInput(terminal.pid, Buffer.from(script));
    await waitFor(() => files.exists("busy"));
    await sandbox.pty.resize(terminal.pid, { cols: 132, rows: 50 });
    assert.equal((await terminal.wait()).exitCode, 0);
    assert.match(Buffer.concat(screen).toString(), /50 132\r\n/);
  });

  test("files are written in any form, read, listed, moved and removed", async () => {
    assert.equal((await files.write("a/text", "é✓")).path, "/home/user/a/text");
    assert.equal(await files.read("~/a/text"), "é✓");
    const data = randomBytes(3 << 20);
    for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
      for (const contents of [new Blob([data]), new Blob([data]).stream()]) {
        await files.write("/tmp/big", contents, options);
        assert.ok(data.equals(await files.read("/tmp/big", { format: "bytes" })));
      }
    }
    const names = ["b c", "ü;=&?#%41+", "deep/empty"];
    await files.write(names.map((name) => ({ path: `a/${name}`, data: "" })));
    assert.equal(await files.read("a/deep/empty"), "");
    assert.deepEqual(
      (await files.list("a", { depth: 2 })).map(({ name, type }) => `${type} ${name}`),
      ["file b c", "dir deep", "file empty", "file text", "file ü;=&?#%41+"],
    );
    await files.write("a/text", "12345", { metadata: { from: "test" } });
    const { path, size, owner, metadata, modifiedTime } = await files.rename("a/text", "moved");
    assert.deepEqual([path, size, owner, metadata], ["/home/user/moved", 5, "user", { from: "test" }]);
    assert.ok(modifiedTime <= new Date());
    assert.deepEqual([await files.makeDir("a"), await files.makeDir("b")], [false, true]);
    await files.remove("a");
    assert.equal(await files.exists("a"), false);
    await assert.rejects(files.read("a"), e2b.FileNotFoundError);
    await assert.rejects(files.getInfo("a"), e2b.FileNotFoundError);
  });

  test("a watch streams changes from all below a folder", async () => {
    await files.makeDir("watched/in");
    const seen = [];
    const watch = await files.watchDir("watched", ({ type, name }) => seen.push(`${type} ${name}`), {
      recursive: true,
    });
    await out("cd watched/in; echo x > a; mv a b; rm b");
    await waitFor(() => seen.length >= 5);
    assert.deepEqual(seen, ["create in/a", "write in/a", "rename in/a", "create in/b", "remove in/b"]);
    await watch.stop();
    await assert.rejects(files.watchDir("missing", assert.fail), e2b.FileNotFoundError);
  });

  test("signed URLs need no key", async () => {
    const body = new FormData();
    body.append("file", new Blob(["sent"]), "ignored");
    const options = { user: "root", useSignatureExpiration: 600 };
    assert.ok((await fetch(await sandbox.uploadUrl("a b", options), { method: "POST", body })).ok);
    const url = await sandbox.downloadUrl("/root/a b", options);
    assert.equal(await (await fetch(url)).text(), "sent");
    assert.equal((await fetch(url.replace("root%2F", "etc%2F"))).status, 401);
  });
});

test("a sandbox is listed, paused, resumed with its processes, and killed", async (context) => {
  const metadata = { "a b&c=%41+é": `${randomUUID()} /?&=%2B+` };
  const older = await create(context, { metadata });
  const sandbox = await create(context, { metadata, timeoutMs: 1_000_000 });
  const info = await sandbox.getInfo();
  assert.deepEqual([info.metadata, info.endAt - info.startedAt], [metadata, 1_000_000]);
  const pages = Sandbox.list({ query: { metadata, state: ["running", "paused"] }, limit: 1 });
  const ids = async (paginator) => (await paginator.nextItems()).map(({ sandboxId }) => sandboxId);
  assert.deepEqual(
    [await ids(pages), await ids(pages), pages.hasNext],
    [[sandbox.sandboxId], [older.sandboxId], false],
  );

  const handle = await sandbox.commands.run("read line; echo $$ $line", { background: true, stdin: true });
  assert.deepEqual(
    [await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()],
    [true, false, false],
  );
  assert.deepEqual(await ids(Sandbox.list({ query: { metadata, state: ["paused"] } })), [sandbox.sandboxId]);
  const resumed = await Sandbox.connect(sandbox.sandboxId);
  await resumed.commands.sendStdin(handle.pid, "after\n");
  assert.equal((await handle.wait()).stdout, `${handle.pid} after\n`);

  assert.deepEqual(
    [await sandbox.kill(), await sandbox.kill(), await sandbox.isRunning()],
    [true, false, false],
  );
  await assert.rejects(sandbox.commands.run("true"), e2b.TimeoutError);
  await assert.rejects(sandbox.files.exists("x"), e2b.TimeoutError);
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
});

test("a sandbox ends at its timeout", async (context) => {
  const sandbox = await create(context);
  const handle = await sandbox.commands.run("sleep 1000", { background: true });
  await sandbox.setTimeout(1000);
  await assert.rejects(handle.wait(), e2b.TimeoutError);
  await assert.rejects(sandbox.getInfo(), e2b.SandboxNotFoundError);
});

test("a volume is shared by its API and by sandboxes", async (context) => {
  const volume = await Volume.create(`data-${randomUUID()}`);
  await volume.makeDir("/in");
  await volume.writeFile("/in/a", "from the API");
  const sandbox = await create(context, { volumeMounts: { "/data": volume } });
  await sandbox.commands.run("cd /data/in; tr a-z A-Z < a > b; rm a");
  await sandbox.kill();
  const again = await Volume.connect(volume.volumeId);
  assert.equal(await again.readFile("/in/b"), "FROM THE API");
  assert.equal((await again.updateMetadata("/in/b", { mode: 0o600 })).mode, 0o600);
  assert.deepEqual(
    (await again.list("/", { depth: 2 })).map(({ path }) => path),
    ["/in", "/in/b"],
  );
  await again.remove("/in");
  assert.equal(await again.exists("/in"), false);
  assert.deepEqual(
    [await Volume.destroy(volume.volumeId), await Volume.destroy(volume.volumeId)],
    [true, false],
  );
});
