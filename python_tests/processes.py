"""Runs Python in processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, check=True, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, capture_output=True, timeout=900
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def on_ranks(count, module, *arguments):
    """Runs a module on gloo ranks over loopback. It fails if any rank does."""
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    return python(*launcher, *options, "-m", module, *arguments, GLOO_SOCKET_IFNAME="lo")
