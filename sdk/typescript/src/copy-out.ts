/**
 * Copies a file or folder from a sandbox to the caller's disk.
 *
 * Nothing that the sandbox says is trusted. The copy is built in a private folder beside its destination, from
 * checked names that must each be new, with links made last so that nothing is written through one. One rename
 * then puts it in place.
 */

import { existsSync, writeSync } from "node:fs";
import fs from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { below, checkCount, checkPaths, forEach } from "./copying.js";
import { AlreadyExistsError, InvalidError } from "./errors.js";
import { onThisMachine } from "./failures.js";
import type { Files } from "./files.js";
import type { Cancellable } from "./options.js";
import type { FileInfo } from "./results.js";

const BAD_NAME = /^\.{0,2}$|[/\0]/;
const BAD_ON_WINDOWS = /[\\:]|[. ]$|^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)/i;

interface Entry {
  source: string;
  copy: string;
  info: FileInfo;
}

export async function copyOut(
  files: Files,
  from: string,
  to: string,
  { folders, signal }: { folders: boolean } & Cancellable,
): Promise<void> {
  checkPaths(from, to);
  const info = await files.stat(from, { follow: true });
  const isFolder = info.kind === "directory";
  if (info.kind !== "file" && !(folders && isFolder)) {
    const hint = isFolder ? "copy a folder with `copyOut`" : undefined;
    throw new InvalidError(`cannot copy ${from}: it is not a regular file`, { hint });
  }

  const download = async (entry: Entry) => {
    if (entry.info.kind !== "file") return;
    const file = await fs.open(entry.copy, "wx");
    try {
      for await (const chunk of files.stream(entry.source, { signal })) {
        for (let done = 0; done < chunk.length; ) done += await writeSome(file, chunk, done);
      }
    } finally {
      await file.close();
    }
  };

  await onThisMachine(`cannot copy ${from} to ${to}`, async () => {
    const target = resolve(to);
    await checkDestination(target, isFolder);
    let nearest = dirname(target);
    while (!existsSync(nearest) && nearest !== dirname(nearest)) nearest = dirname(nearest);
    const staging = await fs.mkdtemp(join(nearest, ".sandmount-"));
    try {
      const top = { source: from, copy: join(staging, "copy"), info };
      const entries = await survey(files, top, signal);
      await forEach(entries, download);
      for (const { copy, info } of entries)
        if (info.kind === "symlink") await fs.symlink(info.target ?? "", copy);
      // Moving a folder needs the right to write to it, so its own mode comes last.
      for (const { copy, info } of entries.slice(isFolder ? 1 : 0).reverse()) await setAttributes(copy, info);
      await fs.mkdir(dirname(target), { recursive: true });
      await fs.rename(top.copy, target);
      if (isFolder) await setAttributes(target, info);
    } finally {
      await fs.rm(staging, { recursive: true, force: true });
    }
  });
}

/** While a socket stays full, Bun reads it even if it is paused, and no write in the background completes. */
async function writeSome(file: fs.FileHandle, data: Uint8Array, start: number): Promise<number> {
  if (process.versions.bun) return writeSync(file.fd, data, start);
  return (await file.write(data, start)).bytesWritten;
}

async function checkDestination(target: string, isFolder: boolean): Promise<void> {
  const stats = await fs.lstat(target).catch(() => undefined);
  if (stats && isFolder && !(stats.isDirectory() && (await fs.readdir(target)).length === 0)) {
    const hint = "copy a folder to a new path, or to an empty folder";
    throw new AlreadyExistsError(`${target} exists`, { hint });
  }
  if (stats && !isFolder && !stats.isFile() && !stats.isSymbolicLink()) {
    throw new InvalidError(`${target} is not a regular file`, {
      hint: "give the path that the copy is to have",
    });
  }
}

/** Makes the folders, and returns every entry, parents first. */
async function survey(files: Files, top: Entry, signal: AbortSignal | undefined): Promise<Entry[]> {
  const entries = [top];
  for (const folder of entries) {
    if (folder.info.kind !== "directory") continue;
    signal?.throwIfAborted();
    await fs.mkdir(folder.copy);
    for (const info of await files.list(folder.source)) {
      if (BAD_NAME.test(info.name) || (process.platform === "win32" && BAD_ON_WINDOWS.test(info.name))) {
        const name = JSON.stringify(info.name);
        throw new InvalidError(`cannot copy ${top.source}: ${name} is not a safe name for a file`);
      }
      entries.push({ source: below(folder.source, info.name), copy: join(folder.copy, info.name), info });
    }
    checkCount(top.source, entries);
  }
  return entries;
}

async function setAttributes(path: string, info: FileInfo): Promise<void> {
  if (info.kind !== "file" && info.kind !== "directory") return;
  const time = new Date(info.modifiedMs);
  if (!Number.isNaN(time.getTime())) await fs.utimes(path, time, time);
  // Never setuid or setgid.
  await fs.chmod(path, info.mode & 0o777);
}
