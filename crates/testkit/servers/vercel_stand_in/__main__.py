"""Prints its URL, token, team and project on one line, and serves until its input closes.

It must be pid 1 of private pid and mount namespaces, so that its machines and mounts end with it.
"""

import argparse
import os
import resource
import secrets
import select
import sys
import tempfile
import threading
from pathlib import Path

from .api import Api
from .faults import Faults
from .image import Image
from .server import Account, Server

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="an empty folder for the machines' files")
parser.add_argument("sudo", type=Path, help="the unpacked sudo package")
parser.add_argument("--calm", action="store_true", help="inject only the faults that a test asks for")
arguments = parser.parse_args()
if os.getpid() != 1:
    parser.error("start it with scripts/providers/vercel")

os.umask(0o022)
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
tempfile.tempdir = str(arguments.folder)
account = Account(secrets.token_hex(12), "team_standin", "prj_standin")
api = Api(Image(arguments.folder, arguments.sudo), arguments.folder)
faults = Faults(None if arguments.calm else account.project)
server = Server(api, faults, account)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"http://127.0.0.1:{server.server_port}", account.token, account.team, account.project, flush=True)

while not select.select([sys.stdin], [], [], 0.2)[0]:
    api.enforce_deadlines()
if faults.injected:
    counts = ", ".join(f"{count} x {fault}" for fault, count in sorted(faults.injected.items()))
    print(f"The Vercel stand-in injected: {counts}", file=sys.stderr, flush=True)
os._exit(0)
