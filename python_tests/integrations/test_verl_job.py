"""Real steps of verl's default trainer under a local Ray, set up by settings alone."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import lm

from ..processes import ROOT
from . import tiny
from .verl_job import QUESTIONS, recorded

# Ray asks cloud metadata services about the machine, so it gets a network with loopback alone.
LOOPBACK_UP = (
    "import fcntl,socket,struct; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x49))"  # SIOCSIFFLAGS
)
ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    f'"$0" -c "{LOOPBACK_UP}" && exec "$0" "$@"',
    sys.executable,
]


def run_job(folder, *overrides):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "-c", ""]).returncode:
        pytest.skip("Ray is run only in a network namespace, and this system allows none")
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\nmax_workers: 0\n")
    environment = os.environ | {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
    }
    command = [*ISOLATED, "-m", "python_tests.integrations.verl_job", str(folder), *overrides]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, capture_output=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return json.loads((folder / "steps.json").read_text())


def test_grpo_with_the_whole_of_rlcpr(tmp_path):
    steps = run_job(
        tmp_path,
        "algorithm.adv_estimator=grpo",
        "+algorithm.rlcpr={length_quantile:0.1,range_quantile:1.0}",
        "+algorithm.rlcpr_posterior=policy",
        "+algorithm.rlcpr_sampler=true",
        "+algorithm.rlcpr_marker={opening:'[',closing:']',lead_in:'='}",
    )
    model, questions = tiny.model(), list(QUESTIONS)
    entropies = lm.direct_entropies(
        model, tiny.tokenizer(), [f"{q}:" for q in questions], marker=tiny.MARKER
    )
    sampler = tk.RetentionSampler(entropies, 12, advance_epochs=True)
    drawn = [questions[i] for _ in range(2) for i in sampler]
    for number, step in enumerate(steps):
        rows = sorted(row for row in step["rows"] if not row[0].startswith("pad"))
        assert len(rows) == 12 < len(step["rows"])
        asked = ["".join(tiny.PIECES[i] for i in prompt[:-1]) for _, prompt, _ in rows[::3]]
        assert sorted(asked) == sorted(drawn[4 * number : 4 * number + 4])
        posteriors = torch.tensor(
            [[tiny.posterior(model, f"{q}:", t, QUESTIONS[q]) for t in recorded(q)] for q in asked]
        )
        lengths = torch.tensor([[len(text) + 1 for text in recorded(q)] for q in asked])
        shaped = tk.reference.rlcpr_rewards(
            posteriors, lengths, length_quantile=0.1, range_quantile=1.0
        )
        expected = tk.reference.grpo_advantage(shaped.rewards).flatten().tolist()
        assert [row[2] for row in rows] == pytest.approx(expected, abs=2e-3)
        assert step["metrics"]["rlcpr/gated_share"] == shaped.gated.float().mean()
        assert step["metrics"]["rlcpr/length_threshold"] == pytest.approx(
            shaped.length_threshold.item()
        )
        assert step["left in the queue"] == 0
    assert any(step["metrics"]["rlcpr/gated_share"] for step in steps)
