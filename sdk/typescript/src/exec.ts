/** Commands: run to their end, or in the background. */

import type { Api, Events } from "./api.js";
import { InvalidError, NotFoundError, NotReadyError, UnavailableError } from "./errors.js";
import { toBody } from "./files.js";
import type {
  Cancellable,
  Command,
  Contents,
  Duration,
  LineOptions,
  RunOptions,
  StartOptions,
  TerminalOptions,
} from "./options.js";
import { type CommandEvent, collect } from "./output.js";
import type { CommandResult, Output, ProcessInfo } from "./results.js";
import { type Signal, signalNumber } from "./signals.js";
import { Terminal } from "./terminal.js";

const SHELL = "command -v bash >/dev/null && exec bash || exec sh";
/** Larger input goes in a request of its own. */
const MAX_INLINE_INPUT = 1 << 20;

/** A sandbox's commands. Text is a script for `sh -c`, and an array is a program with its arguments. */
export class Exec {
  readonly #api: Api;

  /** @internal */
  constructor(api: Api) {
    this.#api = api;
  }

  /** Runs a command to its end. A non-zero exit is a result. Aborting `signal` kills the command. */
  async run(command: Command, options: RunOptions = {}): Promise<CommandResult> {
    const { onLine, onStderrLine, stdin, signal, ...rest } = options;
    const [json, lines, input] = [
      { ...rest, command, stream: true },
      { onLine, onStderrLine },
      toBody(stdin ?? ""),
    ];
    if (!(input instanceof Uint8Array) || input.length > MAX_INLINE_INPUT) {
      const [route, events] = await this.#interact(json, signal);
      return this.#runFed(route, events, input instanceof Uint8Array ? inChunks(input) : input, lines);
    }
    const stdinBase64 = input.length > 0 ? Buffer.from(input).toString("base64") : undefined;
    return toEnd(await this.#api.events("POST", "/exec", { json: { ...json, stdinBase64 }, signal }), lines);
  }

  /** Sends the input while the output is read, as a command may write before it reads. */
  async #runFed(
    route: string,
    events: Events<CommandEvent>,
    body: AsyncIterable<Uint8Array>,
    lines: LineOptions,
  ): Promise<CommandResult> {
    const feeding = new AbortController();
    let sourceFailed = false;
    async function* watched() {
      try {
        yield* body;
      } catch (error) {
        sourceFailed = true;
        throw error;
      }
    }
    const call = { body: watched(), query: { close: true }, signal: feeding.signal };
    const result = toEnd(events, lines);
    const fed = this.#api.call("POST", `${route}/input`, call).catch((error) => {
      // A command may end without reading it all.
      if (sourceFailed || !(error instanceof NotFoundError || error instanceof NotReadyError)) throw error;
    });
    try {
      return await Promise.race([result, fed.then(() => result)]);
    } finally {
      feeding.abort();
      // If the input failed, this kills the command, which must not take a part of it for the whole.
      events.close();
    }
  }

  /** Starts a command whose input is open. Returns its route and its events. */
  async #interact(options: object, signal?: AbortSignal): Promise<[string, Events<CommandEvent>]> {
    const json = { ...options, stream: true, interactive: true };
    const events = await this.#api.events<CommandEvent>("POST", "/exec", { json, signal });
    return [`/exec/${(await events.next("start")).id}`, events];
  }

  /** Starts a command that goes on without this program. A service starts again at each wake. */
  async start(command: Command, options: StartOptions = {}): Promise<Process> {
    if ("onLine" in options || "onStderrLine" in options) {
      throw new InvalidError("`start` takes no `onLine`", {
        hint: "give it to `output({ follow: true })` of the result",
      });
    }
    const { id } = await this.#api.call<ProcessInfo>("POST", "/processes", { json: { ...options, command } });
    return this.get(id);
  }

  /** The commands that were started in the background, running or not. */
  list(): Promise<ProcessInfo[]> {
    return this.#api.call("GET", "/processes");
  }

  /** A background command, by its id. */
  get(id: number): Process {
    return new Process(this.#api, Number(id));
  }

  /** Runs a command, by default a shell, on a terminal. */
  async terminal({
    command = SHELL,
    rows = 24,
    columns = 80,
    ...rest
  }: TerminalOptions = {}): Promise<Terminal> {
    return new Terminal(
      this.#api,
      ...(await this.#interact({ ...rest, command, terminal: { rows, columns } })),
    );
  }
}

/** A command in the background. Its output and exit code are kept after it ends. */
export class Process {
  readonly id: number;
  readonly #api: Api;
  readonly #route: string;

  /** @internal */
  constructor(api: Api, id: number) {
    this.id = id;
    this.#api = api;
    this.#route = `/processes/${id}`;
  }

  info(): Promise<ProcessInfo> {
    return this.#api.call("GET", this.#route);
  }

  /** Waits for its end. After `timeout` it throws `TimeoutError`, and the command goes on. */
  async wait({
    timeout,
    signal,
  }: { timeout?: Duration | undefined } & Cancellable = {}): Promise<CommandResult> {
    if (timeout !== undefined)
      await this.#api.call("POST", `${this.#route}/wait`, { json: { timeout }, signal });
    return toEnd(await this.#events(true, signal), {});
  }

  /** Its output from the start until now or, with `follow`, until it ends. */
  async output(options: { follow?: boolean | undefined } & LineOptions & Cancellable = {}): Promise<Output> {
    const [output] = await collect(await this.#events(options.follow, options.signal), options);
    return output;
  }

  /** Writes to its standard input, which is open until `close`. */
  async write(data: Contents, { close }: { close?: boolean | undefined } = {}): Promise<void> {
    await this.#api.call("POST", `${this.#route}/input`, { body: toBody(data), query: { close } });
  }

  /** Ends it and all that it started, or else only sends them a signal. */
  async kill(signal?: Signal): Promise<void> {
    return this.#api.call("POST", `${this.#route}/kill`, { json: { signal: signalNumber(signal) } });
  }

  #events(follow: boolean | undefined, signal: AbortSignal | undefined): Promise<Events<CommandEvent>> {
    return this.#api.events("GET", `${this.#route}/output`, { query: { follow }, signal });
  }
}

/** Sent this way, the rest is dropped as soon as the server answers. */
async function* inChunks(data: Uint8Array): AsyncGenerator<Uint8Array> {
  for (let start = 0; start < data.length; start += MAX_INLINE_INPUT) {
    yield data.subarray(start, start + MAX_INLINE_INPUT);
  }
}

async function toEnd(events: Events<CommandEvent>, options: LineOptions): Promise<CommandResult> {
  const [output, exit] = await collect(events, options);
  if (!exit) throw new UnavailableError("the sandbox stopped before the command ended");
  return { ...output, ...exit };
}
