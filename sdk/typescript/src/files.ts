/** Files in a sandbox. */

import { EventEmitter } from "node:events";
import { type Api, chunksOf, readAll } from "./api.js";
import { InvalidError } from "./errors.js";
import type { Body } from "./http.js";
import type { Cancellable, Contents } from "./options.js";
import type { FileInfo } from "./results.js";

type ReadOptions = { offset?: number | undefined; length?: number | undefined } & Cancellable;

/** @internal */
export function toBody(contents: Contents): Body {
  if (!(Symbol.asyncIterator in Object(contents))) return toBytes(contents);
  // A stream that fails before it is read would end the program. Reading it throws the same error.
  if (contents instanceof EventEmitter) contents.on("error", () => {});
  return (async function* () {
    for await (const chunk of contents) yield toBytes(chunk);
  })();
}

function toBytes(data: unknown): Uint8Array {
  if (typeof data === "string") return Buffer.from(data);
  if (ArrayBuffer.isView(data)) return Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  throw new InvalidError("cannot write that", { hint: "give text, a Uint8Array, or a stream of them" });
}

/** A name that is not UTF-8 comes as its bytes. */
function withText(info: FileInfo): FileInfo {
  const text = (name: string) => Buffer.from(name).toString();
  return { ...info, name: text(info.name), ...(info.target && { target: text(info.target) }) };
}

/** A sandbox's files, as its user sees them. A relative path starts from its working folder. */
export class Files {
  readonly #api: Api;

  /** @internal */
  constructor(api: Api) {
    this.#api = api;
  }

  /** A file's bytes, or some of them: at most 256 MiB. */
  async read(path: string, { signal, ...range }: ReadOptions = {}): Promise<Uint8Array> {
    return readAll(await this.#api.open("GET", "/files", { query: { ...range, path }, signal }));
  }

  /** A file as UTF-8 text. */
  async readText(path: string, options?: ReadOptions): Promise<string> {
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(await this.read(path, options));
  }

  /** A file of any size, in chunks. */
  async *stream(
    path: string,
    { signal, ...range }: ReadOptions = {},
  ): AsyncGenerator<Uint8Array, void, undefined> {
    yield* chunksOf(await this.#api.open("GET", "/files", { query: { ...range, path }, signal }));
  }

  /** Makes the folders that it needs, and replaces the old file only once all has arrived. */
  async write(
    path: string,
    contents: Contents,
    { mode, signal }: { mode?: number | undefined } & Cancellable = {},
  ): Promise<void> {
    await this.#api.call("PUT", "/files", { query: { path, mode }, body: toBody(contents), signal });
  }

  async append(path: string, contents: Contents, { signal }: Cancellable = {}): Promise<void> {
    await this.#api.call("PUT", "/files", { query: { path, append: true }, body: toBody(contents), signal });
  }

  async list(path = "."): Promise<FileInfo[]> {
    return (await this.#api.call<FileInfo[]>("GET", "/files/list", { query: { path } })).map(withText);
  }

  /** Describes a link itself, or with `follow` its target. */
  async stat(path: string, { follow }: { follow?: boolean | undefined } = {}): Promise<FileInfo> {
    return withText(await this.#api.call("GET", "/files/stat", { query: { path, follow } }));
  }

  async exists(path: string): Promise<boolean> {
    return (await this.#api.call<{ exists: boolean }>("GET", "/files/exists", { query: { path } })).exists;
  }

  /** Makes a folder and its parents, unless they exist. */
  mkdir(path: string): Promise<void> {
    return this.#api.call("POST", "/files/mkdir", { json: { path } });
  }

  copy(from: string, to: string): Promise<void> {
    return this.#api.call("POST", "/files/copy", { json: { from, to } });
  }

  move(from: string, to: string): Promise<void> {
    return this.#api.call("POST", "/files/move", { json: { from, to } });
  }

  delete(path: string, { recursive }: { recursive?: boolean | undefined } = {}): Promise<void> {
    return this.#api.call("DELETE", "/files", { query: { path, recursive } });
  }
}
