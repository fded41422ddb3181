import type { Provider, ProviderOptions } from "../options.js";

/** Linux namespaces on the server's own machine. It is the default. */
export function native(options: ProviderOptions = {}): Provider<"native"> {
  return { ...options, name: "native" };
}
