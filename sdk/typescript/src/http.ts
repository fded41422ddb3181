/**
 * HTTP/1.1 on a plain socket. Nothing is ever sent twice, and no call has a deadline.
 *
 * The built-in clients cannot promise that, nor constant memory: `fetch` gives up on a quiet reply after five
 * minutes, and Bun's `node:http` reads a whole download into memory however slowly it is used.
 */

import { setImmediate } from "node:timers/promises";
import { Link, type Origin } from "./link.js";

export type Body = Uint8Array | AsyncIterable<Uint8Array>;

export interface Request {
  method: string;
  target: string;
  headers: Record<string, string>;
  body: Body;
  signal: AbortSignal | undefined;
}

const CRLF = Buffer.from("\r\n");

export async function exchange(origin: Origin, request: Request): Promise<Response> {
  request.signal?.throwIfAborted();
  const link = await Link.to(origin, request.signal);
  const response = new Response(link, request.signal);
  await response.guard(async () =>
    response.readHead(await unlessAborted(send(link, origin, request), request.signal)),
  );
  return response;
}

/** Closing the connection does not end a wait for the body's source. */
function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    signal?.addEventListener("abort", reject);
    work.then(resolve, reject).finally(() => signal?.removeEventListener("abort", reject));
  });
}

/** Whether all of it was sent. */
async function send(
  link: Link,
  origin: Origin,
  { method, target, headers, body }: Request,
): Promise<boolean> {
  const isWhole = body instanceof Uint8Array;
  const framing = isWhole ? { "content-length": body.length } : { "transfer-encoding": "chunked" };
  const lines = Object.entries({ ...origin.headers(), ...headers, ...framing }).map((pair) =>
    pair.join(": "),
  );
  const start = `${method} ${origin.url.pathname.replace(/\/+$/, "")}${target} HTTP/1.1`;
  const head = Buffer.from([start, ...lines, "", ""].join("\r\n"));
  if (isWhole) return link.write(Buffer.concat([head, body]));
  if (!(await link.write(head))) return false;
  for await (const chunk of body) {
    // An empty chunk would mark the end.
    if (chunk.length === 0) continue;
    const size = Buffer.from(`${chunk.length.toString(16)}\r\n`);
    if (!(await link.write(Buffer.concat([size, chunk, CRLF])))) return false;
    // Writes that finish at once would otherwise keep a reply, an abort and all other work waiting.
    await setImmediate();
  }
  return link.write(Buffer.from("0\r\n\r\n"));
}

/** Closing it before its end closes the connection, which the server takes as a cancellation. */
export class Response {
  status = 0;
  #link: Link | undefined;
  readonly #signal: AbortSignal | undefined;
  #isReusable = false;
  #isChunked = false;
  /** Bytes still to read, of the body or of the present chunk. */
  #left = 0;

  constructor(link: Link, signal: AbortSignal | undefined) {
    this.#link = link;
    this.#signal = signal;
    signal?.addEventListener("abort", this.close);
  }

  async readHead(wasSent: boolean): Promise<void> {
    const link = this.#link;
    if (!link) throw this.#signal?.reason;
    let headers = new Map<string, string>();
    while (this.status < 200) {
      const start = /^HTTP\/1\.([01]) (\d{3})/.exec(await link.readLine());
      if (!start) throw link.notHttp();
      headers = await readHeaders(link);
      this.status = Number(start[2]);
      this.#isReusable = wasSent && start[1] === "1" && !headers.get("connection")?.includes("close");
    }
    const length = this.status === 204 ? "0" : headers.get("content-length");
    this.#isChunked = headers.get("transfer-encoding") === "chunked";
    if (this.#isChunked) return;
    if (length !== undefined && /^\d+$/.test(length)) this.#left = Number(length);
    // A body that ends with its connection cannot be told from one that was cut. A failure can do without.
    else if (this.status < 300) throw link.notHttp();
    else this.#isReusable = false;
  }

  /** The next part of the body, or nothing at its end. */
  chunk(): Promise<Buffer | undefined> {
    return this.guard(async () => {
      const link = this.#link;
      if (!link) return undefined;
      if (this.#left === 0 && this.#isChunked) {
        // The first line is the end of the chunk before, if there was one.
        const size = /^[0-9a-f]{1,12}\b/i.exec((await link.readLine()) || (await link.readLine()));
        if (!size) throw link.notHttp();
        this.#left = Number.parseInt(size[0], 16);
        if (this.#left === 0) await readHeaders(link);
      }
      if (this.#left === 0) {
        if (this.#isReusable) this.#detach()?.release();
        this.close();
        return undefined;
      }
      const chunk = await link.read(this.#left);
      this.#left -= chunk.length;
      return chunk;
    });
  }

  readonly close = (): void => this.#detach()?.close();

  /** A failure closes the connection, and an abort throws its own reason. */
  async guard<T>(work: () => Promise<T>): Promise<T> {
    try {
      this.#signal?.throwIfAborted();
      return await work();
    } catch (error) {
      this.close();
      throw this.#signal?.aborted ? this.#signal.reason : error;
    }
  }

  #detach(): Link | undefined {
    const link = this.#link;
    this.#link = undefined;
    this.#signal?.removeEventListener("abort", this.close);
    return link;
  }
}

async function readHeaders(link: Link): Promise<Map<string, string>> {
  const headers = new Map<string, string>();
  for (let line = await link.readLine(); line; line = await link.readLine()) {
    const [name = "", value = ""] = line.toLowerCase().split(":");
    headers.set(name, value.trim());
  }
  return headers;
}
