/** Compiled against the built package, without Node's own types, and never run. */

import { type Keyed, keyed, Sandbox, SandmountError } from "sandmount";
import { docker } from "sandmount/sandboxes/docker";
import { e2b } from "sandmount/sandboxes/e2b";
import { kubernetes } from "sandmount/sandboxes/kubernetes";
import { microvm } from "sandmount/sandboxes/microvm";
import { native } from "sandmount/sandboxes/native";
import { vercel } from "sandmount/sandboxes/vercel";

const both = { name: "a", options: {}, createOptions: () => ({}) };
export const groups: Keyed[] = [
  keyed({ name: "a", options: { env: { A: "1" } } }),
  keyed({ name: "a", createOptions: ({ key }) => ({ env: { TENANT: key }, network: "none" }) }),
  keyed({
    name: "a",
    createOptions: async ({ existing }) => ({ labels: { was: existing?.status ?? "new" } }),
  }),
  // @ts-expect-error: both `options` and `createOptions`
  keyed({ name: "a", options: {}, createOptions: () => ({}) }),
  // @ts-expect-error: the same, where excess properties are not checked
  keyed(both),
  // @ts-expect-error: it returns nothing
  keyed({ name: "a", createOptions: () => {} }),
];

const head = { repo: ".", strategy: "head" } as const;
await Sandbox.create({ git: head });
await Sandbox.create({ provider: native(), git: head });
await Sandbox.create({ provider: "native", git: { repo: ".", strategy: "head" } });
await Sandbox.create({ provider: vercel({ env: { A: "1" } }), git: { repo: "." } });
await Sandbox.create({ provider: e2b(), git: { repo: ".", strategy: "branch", branch: "work" } });
await Sandbox.create({ provider: docker(), git: head });
await Sandbox.create({ provider: microvm(), git: head });
await Sandbox.create({ provider: vercel({ region: "fra1", lease: "10m" }) });
await Sandbox.create({ provider: kubernetes({ nodeSelector: { pool: "agents" }, storage: "20G" }) });
// @ts-expect-error: that is another provider's option
e2b({ region: "fra1" });
// @ts-expect-error: a pod shares no disk with the host
await Sandbox.create({ provider: kubernetes(), git: head });
// @ts-expect-error: it shares no disk with the host
await Sandbox.create({ provider: vercel(), git: { repo: ".", strategy: "head" } });
// @ts-expect-error: nor does this one
await Sandbox.create({ provider: e2b(), git: head });
// @ts-expect-error: nor when it is given by name
await Sandbox.create({ provider: "vercel", git: head });
// @ts-expect-error: nor in a group
keyed({ name: "a", createOptions: () => ({ provider: vercel(), git: head }) });
// @ts-expect-error: nor when it might be either
await Sandbox.create({ provider: Math.random() ? native() : vercel(), git: head });

await using sandbox = await Sandbox.create();
await sandbox.mounts.add({ path: "/a", remote: "s3:reports", backend: "s3", creds: { anonymous: true } });
// @ts-expect-error: both `source` and `remote`
await sandbox.mounts.add({ path: "/a", source: "s3://reports", remote: "s3:reports" });
// @ts-expect-error: no such mode
await sandbox.mounts.add({ path: "/a", source: ".", mode: "readonly" });
// @ts-expect-error: the exit code is a number
export const code: string = (await sandbox.exec.run("ls", { onLine: (line) => line.trim() })).exitCode;
// @ts-expect-error: no such kind
export const isMissing = (error: unknown) => error instanceof SandmountError && error.kind === "missing";
