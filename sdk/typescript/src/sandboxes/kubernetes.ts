import type { Duration, Provider, ProviderOptions } from "../options.js";

export type KubernetesOptions = ProviderOptions<{
  /** Such as `"kata"`. */
  runtimeClass: string;
  /** Labels that its node must have. */
  nodeSelector: Readonly<Record<string, string>>;
  /** Each is `KEY[=VALUE][:EFFECT]`. */
  tolerations: readonly string[];
  /** The size of its disk: bytes, or text such as `"20G"`. */
  storage: number | string;
  /** The default is the cluster's. */
  storageClass: string;
  /** Secrets in its namespace. */
  imagePullSecret: string | readonly string[];
  /** How long to wait for a node. */
  scheduleTimeout: Duration;
}>;

/** A pod in the server's cluster. */
export function kubernetes(options: KubernetesOptions = {}): Provider<"kubernetes"> {
  return { ...options, name: "kubernetes" };
}
