import type { Duration, Provider, ProviderOptions } from "../options.js";

export type VercelOptions = ProviderOptions<{
  /** The default is `VERCEL_TEAM_ID`. */
  teamId: string;
  /** The default is `VERCEL_PROJECT_ID`. */
  projectId: string;
  /** Such as `"fra1"`. */
  region: string;
  /** How long the machine runs on after sandmount was last heard from. The default is 5 minutes. */
  lease: Duration;
}>;

/** A machine from Vercel Sandbox. The server needs `VERCEL_TOKEN` or `VERCEL_OIDC_TOKEN`. */
export function vercel(options: VercelOptions = {}): Provider<"vercel"> {
  return { ...options, name: "vercel" };
}
