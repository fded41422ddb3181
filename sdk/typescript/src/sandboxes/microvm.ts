import type { Provider, ProviderOptions } from "../options.js";

/** A virtual machine on the server's own machine. */
export function microvm(options: ProviderOptions = {}): Provider<"microvm"> {
  return { ...options, name: "microvm" };
}
