import type { Duration, Provider, ProviderOptions } from "../options.js";

export type E2bOptions = ProviderOptions<{
  /** How long the machine runs on after sandmount was last heard from. The default is 5 minutes. */
  lease: Duration;
}>;

/** A machine from E2B, whose template is the sandbox's `image`. The server needs `E2B_API_KEY`. */
export function e2b(options: E2bOptions = {}): Provider<"e2b"> {
  return { ...options, name: "e2b" };
}
