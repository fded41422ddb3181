/** A server's address, and connections to it that are kept for reuse. */

import net from "node:net";
import { InvalidError, UnavailableError } from "./errors.js";
import { describe } from "./failures.js";

const CONNECT_MS = 30_000;
/** The server closes a connection that is idle for longer than this. */
const REUSE_MS = 30_000;
const MAX_IDLE = 64;
const MAX_LINE = 64 << 10;
/** Reading further at once makes the kernel widen its window, and Bun cannot pause while that stays full. */
const READ_AHEAD = 64 << 10;

export class Origin {
  readonly url: URL;
  // Private, so that printing a sandbox does not show it.
  readonly #apiKey: string;

  constructor(url: string, apiKey = "") {
    const parsed = URL.canParse(url) ? new URL(url) : undefined;
    if (!parsed || !/^https?:$/.test(parsed.protocol) || parsed.username || parsed.password) {
      const hint = "write it as http://HOST:PORT or https://HOST";
      throw new InvalidError("the server's URL is not valid", { hint });
    }
    this.url = parsed;
    this.#apiKey = apiKey.trim();
    if (/[^ -~]/.test(this.#apiKey)) throw new InvalidError("the API key has characters that no key has");
  }

  headers(): Record<string, string> {
    return { host: this.url.host, ...(this.#apiKey && { authorization: `Bearer ${this.#apiKey}` }) };
  }
}

let idle: Link[] = [];

/** One connection. It reads only a little ahead of its user. */
export class Link {
  readonly #origin: string;
  readonly #socket: net.Socket;
  readonly #received: Buffer[] = [];
  #unread = 0;
  #failure: UnavailableError | undefined;
  #connected = false;
  #idleSince = 0;
  #onChange = () => {};

  private constructor(origin: string, socket: net.Socket) {
    this.#origin = origin;
    this.#socket = socket;
    socket.on("data", (chunk) => {
      this.#received.push(chunk);
      this.#unread += chunk.length;
      if (this.#unread >= READ_AHEAD) socket.pause();
      this.#onChange();
    });
    socket.on("error", (error) => this.close(error));
    socket.on("end", () => this.close());
    socket.on("close", () => this.close());
  }

  static async to({ url }: Origin, signal: AbortSignal | undefined): Promise<Link> {
    for (const link of idle) if (!link.isQuiet || Date.now() - link.#idleSince > REUSE_MS) link.close();
    const kept = idle.findLast((link) => link.#origin === url.origin);
    if (kept) {
      idle = idle.filter((link) => link !== kept);
      kept.#socket.ref();
      return kept;
    }
    const secure = url.protocol === "https:";
    const address = {
      host: url.hostname.replace(/^\[|\]$/g, ""),
      port: Number(url.port || (secure ? 443 : 80)),
    };
    const name = net.isIP(address.host) ? {} : { servername: address.host };
    const socket = secure
      ? (await import("node:tls")).connect({ ...address, ...name })
      : net.connect(address);
    const link = new Link(url.origin, socket);
    socket.once(secure ? "secureConnect" : "connect", () => {
      link.#connected = true;
      link.#onChange();
    });
    const giveUp = () => link.close(new Error("it does not answer"));
    const timer = setTimeout(giveUp, CONNECT_MS);
    signal?.addEventListener("abort", giveUp);
    await link.#until(() => link.#connected);
    signal?.removeEventListener("abort", giveUp);
    clearTimeout(timer);
    if (!link.#connected) throw signal?.aborted ? signal.reason : link.#failure;
    // A call has no deadline, so keep-alive is what notices a server that has vanished.
    socket.setNoDelay(true).setKeepAlive(true, 60_000);
    return link;
  }

  /** Whether it is open, and the server has sent nothing that is unread. */
  get isQuiet(): boolean {
    return !this.#failure && this.#received.length === 0;
  }

  /** False if the server answered or hung up first, as when it refuses an upload. */
  async write(data: Uint8Array): Promise<boolean> {
    if (!this.isQuiet) return false;
    let written = false;
    this.#socket.write(data, (error) => {
      written = !error;
      this.#onChange();
    });
    await this.#until(() => written || !this.isQuiet);
    return written;
  }

  /** At least one byte, and at most `most`. */
  async read(most: number): Promise<Buffer> {
    return this.#take(await this.#peek(), most);
  }

  async readLine(): Promise<string> {
    for (let line = ""; line.length < MAX_LINE; ) {
      const chunk = await this.#peek();
      line += this.#take(chunk, chunk.indexOf("\n") + 1 || chunk.length).toString("latin1");
      if (line.endsWith("\n")) return line.trimEnd();
    }
    throw this.notHttp();
  }

  notHttp(): UnavailableError {
    return new UnavailableError(`the reply from ${this.#origin} is not HTTP`);
  }

  /** Keeps it for another call, without keeping the program alive. */
  release(): void {
    this.#idleSince = Date.now();
    this.#socket.resume().unref();
    if (idle.push(this) > MAX_IDLE) idle[0]?.close();
  }

  close(cause?: Error): void {
    const message = this.#connected
      ? `the connection to ${this.#origin} broke before the reply ended`
      : `cannot reach the sandmount server at ${this.#origin}: ${describe(cause ?? "it hung up")}`;
    this.#failure ??= new UnavailableError(message, cause && { cause });
    this.#socket.destroy();
    idle = idle.filter((link) => link !== this);
    this.#onChange();
  }

  /** The first chunk that is unread. */
  async #peek(): Promise<Buffer> {
    if (this.#received.length === 0) this.#socket.resume();
    await this.#until(() => this.#received.length > 0);
    if (!this.#received[0]) throw this.#failure;
    return this.#received[0];
  }

  #take(first: Buffer, most: number): Buffer {
    if (first.length > most) this.#received[0] = first.subarray(most);
    else this.#received.shift();
    this.#unread -= Math.min(first.length, most);
    return first.subarray(0, most);
  }

  /** Waits for the condition, or for the connection's end. */
  async #until(condition: () => boolean): Promise<void> {
    while (!condition() && !this.#failure) {
      await new Promise<void>((resolve) => {
        this.#onChange = resolve;
      });
    }
  }
}
