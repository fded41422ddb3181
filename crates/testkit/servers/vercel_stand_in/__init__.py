"""A stand-in for the Vercel Sandbox API, for tests. `scripts/providers/vercel` starts it, as root.

It follows what the official clients send and expect, and refuses any other route, field or value. A session
is a set of namespaces in which real commands run. Routes under `/_stand-in` let a test inject faults.
"""
