import type { Provider, ProviderOptions } from "../options.js";

/** A container on the server's Docker engine. */
export function docker(options: ProviderOptions = {}): Provider<"docker"> {
  return { ...options, name: "docker" };
}
