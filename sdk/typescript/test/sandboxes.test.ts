import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import net from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import { inspect } from "node:util";
import { AlreadyExistsError, Images, InvalidError, NotFoundError, Sandbox, Volumes } from "sandmount";
import { e2b } from "sandmount/sandboxes/e2b";
import { native } from "sandmount/sandboxes/native";
import { vercel } from "sandmount/sandboxes/vercel";
import { listed, newFolder, runProgram, sandboxTest, useFreshHome, waitFor } from "./rig.ts";

useFreshHome();

test("options arrive, and closing removes the sandbox", async () => {
  const sandbox = await Sandbox.create({
    provider: native(),
    labels: { a: "1" },
    idleTimeout: "10m",
    ttl: 3600,
  });
  const { status, labels, idleTimeoutSeconds, ttlSeconds } = await sandbox.info();
  assert.deepEqual([status, labels, idleTimeoutSeconds, ttlSeconds], ["running", { a: "1" }, 600, 3600]);
  assert.deepEqual([sandbox.provider.name, sandbox.worktreePath], ["native", "/workspace"]);
  assert((await Sandbox.list()).some(({ name }) => name === sandbox.name));
  await sandbox[Symbol.asyncDispose]();
  await assert.rejects(Sandbox.get(sandbox.name), NotFoundError);
  assert.equal((await sandbox.close()).removed, true);
});

test("a program ends by itself, and only its named sandbox outlives it", async () => {
  await runProgram(
    `await Sandbox.create(); await (await Sandbox.create({ name: "lasting" })).exec.start("sleep 600");`,
  );
  assert.deepEqual(listed(), ["lasting"]);
  await assert.rejects(Sandbox.create({ name: "lasting" }), AlreadyExistsError);
  const sandbox = await Sandbox.get("lasting");
  assert.equal((await sandbox.exec.list())[0]?.running, true);
  assert.equal((await sandbox.close()).removed, false);
  await sandbox.remove();
});

sandboxTest("a sandbox pauses, hibernates, wakes, forks and becomes an image", async (sandbox) => {
  await sandbox.files.write("file", "here");
  const statuses = [await sandbox.pause(), await sandbox.hibernate(), await sandbox.wake()].map(
    (info) => info.status,
  );
  assert.deepEqual(statuses, ["paused", "hibernated", "running"]);
  const fork = await sandbox.fork({ env: { IDEA: "b" } });
  assert.equal((await fork.exec.run("cat file; echo $IDEA")).stdout, "hereb\n");
  await fork.close();
  const [{ name }, images] = [await sandbox.commit("prepared"), new Images()];
  assert.equal((await images.list())[0]?.name, name);
  await images.remove(name);
  assert.deepEqual(await images.list(), []);
});

test("bad options, bad names and services without keys are refused", async () => {
  await assert.rejects(Sandbox.create({ memroy: 1 } as never), InvalidError);
  for (const name of ["", "..", "../volumes", "a?force=true", "a b\r\n", "\ud800"]) {
    await assert.rejects(Sandbox.get(name), InvalidError);
  }
  for (const provider of [vercel({ env: { A: "1" } }), e2b()]) {
    const refusal = { kind: "unauthorized", message: new RegExp(`${provider.name}: \\w+ is not set`) };
    await assert.rejects(Sandbox.create({ provider }), refusal);
  }
});

test("host paths start from the caller's present folder, and volumes last", async () => {
  const [folder, volumes, before] = [newFolder(), new Volumes(), process.cwd()];
  await volumes.create("shared");
  for (const name of ["a:b c,d", "two"]) fs.mkdirSync(join(folder, name));
  process.chdir(folder);
  const sandbox = await Sandbox.create({
    volumes: [{ host: "./a:b c,d", mount: "/one" }, "volume://shared:/shared"],
    mounts: ["two:/two"],
  }).finally(() => process.chdir(before));
  await sandbox.exec.run("touch /one/f /two/f");
  assert(fs.existsSync(join(folder, "a:b c,d/f")) && fs.existsSync(join(folder, "two/f")));
  await sandbox.mounts.flush();
  await sandbox.mounts.remove("/two");
  assert.deepEqual((await sandbox.mounts.list()).map(({ path }) => path).sort(), ["/one", "/shared"]);
  await sandbox.close();
  assert.deepEqual(await volumes.list(), [{ name: "shared", usedBy: [] }]);
  await volumes.remove("shared");
});

test("a missing or wrong executable is explained, and so is a system other than Linux", async () => {
  const program =
    "await Sandbox.list().catch((error) => console.log(error.name, error.message, error.hint));";
  assert.match(
    await runProgram(program, { SANDMOUNT_BIN: "/no/such/program" }),
    /^Unavailable.*SANDMOUNT_BIN/,
  );
  assert.match(await runProgram(program, { SANDMOUNT_BIN: "true" }), /^Unavailable.*did not start/);
  const onMac = `Object.defineProperty(process, "platform", { value: "darwin" }); ${program}`;
  if (!process.versions.bun) assert.match(await runProgram(onMac), /^Unsupported.*SANDMOUNT_URL/);
});

/** From below the ranges of the kernel and of the other tests, so that none hands it out meanwhile. */
async function freePort(): Promise<number> {
  for (let port = 10_500 + (process.pid % 400); ; port++) {
    const probe = net.createServer().listen(port, "127.0.0.1");
    if (await once(probe, "listening").catch(() => false)) {
      await once(probe.close(), "close");
      return port;
    }
  }
}

test("a shared server checks the key, which is never shown, and may restart", async () => {
  const address = `127.0.0.1:${await freePort()}`;
  const connection = { serverUrl: `http://${address}/`, apiKey: "key-of-the-shared-server" };
  await assert.rejects(Sandbox.list(connection), { kind: "unavailable", message: /cannot reach/ });

  async function serving<T>(work: () => Promise<T>): Promise<T> {
    const env = { ...process.env, SANDMOUNT_API_KEY: connection.apiKey };
    const server = spawn(`${process.env.SANDMOUNT_BIN}`, ["serve", "--listen", address], {
      env,
      stdio: "ignore",
    });
    const exited = once(server, "exit");
    try {
      await waitFor(() => Sandbox.list(connection).catch(() => false));
      return await work();
    } finally {
      server.kill();
      await exited;
    }
  }
  const sandbox = await serving(async () => {
    await assert.rejects(Sandbox.list({ ...connection, apiKey: "wrong" }), { kind: "unauthorized" });
    const env = {
      SANDMOUNT_BIN: "false",
      SANDMOUNT_URL: connection.serverUrl,
      SANDMOUNT_API_KEY: connection.apiKey,
    };
    return Sandbox.get(
      (await runProgram("console.log((await Sandbox.create()).name)", env)).trim(),
      connection,
    );
  });
  assert(!inspect(sandbox, { depth: null, showHidden: true }).includes(connection.apiKey));
  await serving(async () => assert.equal((await sandbox.close()).removed, true));

  for (const bad of [
    { serverUrl: address },
    { serverUrl: `http://me:secret@${address}` },
    { apiKey: "secret\r\nX: y" },
  ]) {
    const error = await Sandbox.list({ ...connection, ...bad }).catch((error) => error);
    assert(error instanceof InvalidError && !inspect(error).includes("secret"));
  }
});
