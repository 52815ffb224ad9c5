"""Whole jobs of verl's default trainer under a local Ray, with two FSDP2 workers."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import lm
from tailrl_kernels.evaluation import read_log

from ..lm import tiny
from ..processes import ROOT
from .verl_settings import ANSWERS, FORMAT_REWARD, MARKER, overrides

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


JOB = "python_tests.integrations.verl_job"
GATE = {"length_quantile": 0.1, "range_quantile": 1.0}
RLCPR = [
    "algorithm.adv_estimator=grpo",
    "+algorithm.rlcpr={length_quantile:0.1,range_quantile:1.0,tie_tolerance:null}",
    "+algorithm.rlcpr_posterior=policy",
    "+algorithm.rlcpr_sampler=true",
    "+algorithm.rlcpr_drop_bad_answers=true",
    MARKER,
]


def run_job(folder, name, *settings):
    """The steps that it took, by number."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "-c", ""]).returncode:
        pytest.skip("Ray is run only in a network namespace, and this system allows none")
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\nmax_workers: 0\n")
    (folder / name).mkdir()
    environment = os.environ | {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "VERL_USE_EXTERNAL_MODULES": f"{JOB}.glue",
        "TORCHDYNAMO_DISABLE": "1",
        "STEPS": str(folder / name),
    }
    command = [*ISOLATED, "-m", JOB, *overrides(folder), *settings]
    done = subprocess.run(
        command, cwd=folder, env=environment, text=True, capture_output=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return {int(path.stem): torch.load(path) for path in sorted((folder / name).iterdir())}


def column(step, name):
    """Of the real rows, group by group."""
    rows = zip(step["keys"], step["is_padding"], step[name], strict=True)
    return [value for _, is_padding, value in sorted(rows) if not is_padding]


def questions(step):
    return [tiny.text(prompt[:-1]) for prompt in column(step, "prompts")]


def format_rewards(step):
    texts = tiny.tokenizer().batch_decode(column(step, "responses"), skip_special_tokens=True)
    return torch.tensor(lm.format_reward(texts, marker=tiny.MARKER)).view(4, 3)


def check_advantages(step, expected):
    got = torch.tensor([row[0] for row in column(step, "advantages")])
    torch.testing.assert_close(got, expected.flatten(), atol=2e-3, rtol=0)


def check_rlcpr(step, reward_weight, **options):
    model = tiny.model()
    model.load_state_dict(step["weights"])
    prompts, responses = column(step, "prompts"), column(step, "responses")
    answers = [ANSWERS[question] for question in questions(step)]
    posteriors = lm.answer_posteriors(
        model, tiny.tokenizer(), prompts, responses, answers, marker=tiny.MARKER, **options
    ).view(4, 3)
    answered, metrics = format_rewards(step), step["metrics"]
    rewards = posteriors + reward_weight * answered
    stored = torch.tensor([sum(row) for row in column(step, "token_level_rewards")])
    torch.testing.assert_close(stored, rewards.flatten(), rtol=1e-4, atol=1e-7)
    assert metrics["critic/rewards/mean"] == pytest.approx(rewards.mean().item(), rel=1e-4)
    assert metrics["rlcpr/posterior"] == pytest.approx(posteriors.mean().item(), rel=1e-4)

    lengths = torch.tensor([len(response) for response in responses]).view(4, 3)
    shaped = tk.reference.rlcpr_rewards(posteriors, lengths, base_rewards=rewards, **GATE)
    is_missing = (1 - answered) * answered.amax(1, keepdim=True)
    lowered = shaped.rewards - (0.25 - reward_weight) * is_missing
    check_advantages(step, tk.reference.grpo_advantage(lowered))
    assert metrics["rlcpr/answered_share"] == pytest.approx(answered.mean().item())
    assert metrics["rlcpr/pass_at_1"] == pytest.approx(metrics["rlcpr/exact_match"])
    assert metrics["rlcpr/gated_share"] == shaped.gated.float().mean()
    assert metrics["rlcpr/length_threshold"] == pytest.approx(shaped.length_threshold.item())
    assert step["left in the queue"] == 0


def have_moved(steps):
    first, last = (steps[number]["weights"]["lm_head.weight"] for number in (1, max(steps)))
    return (first - last).abs().max() > 1e-3


@pytest.mark.extended
def test_tailrl(tmp_path):
    (tmp_path / "reward.py").write_text(
        "def score(solution_str, **_):\n    return len(set(solution_str)) / 16\n"
    )
    function = [f"reward.custom_reward_function.{x}" for x in ("path=reward.py", "name=score")]
    dumps = [f"trainer.{kind}_data_dir={tmp_path}/{kind}" for kind in ("rollout", "validation")]
    dumps += ["trainer.test_freq=4", "actor_rollout_ref.rollout.val_kwargs.n=2"]
    steps = run_job(tmp_path, "steps", "algorithm.adv_estimator=tailrl", *function, *dumps)
    assert "step 4, 14 groups of 2 rollouts" in str(read_log(tmp_path / "validation"))
    assert list(steps) == [1, 2, 3, 4]
    for number, step in steps.items():
        rewards = [len(set(ids) - {0, 1}) / 16 for ids in column(step, "responses")]
        assert read_log(tmp_path / "rollout", step=number).rewards.tolist() == rewards
        best = torch.tensor(rewards).view(4, 3).amax(1).mean().item()
        assert step["metrics"]["tailrl/best_of_3"] == pytest.approx(best)
        expected = tk.reference.tailrl_advantage(
            torch.tensor(rewards).view(4, 3), scale_by_group_size=True
        )
        check_advantages(step, expected)
        rms = expected.square().mean().sqrt().item()
        assert step["metrics"]["tailrl/advantage_rms"] == pytest.approx(rms, rel=1e-4)
    assert have_moved(steps)


@pytest.mark.extended
def test_the_whole_of_rlcpr_and_resuming_it(tmp_path):
    steps = run_job(
        tmp_path,
        "steps",
        *RLCPR,
        "+algorithm.rlcpr_score=closed",
        "+algorithm.rlcpr_format_weight=0.25",
    )
    usable = [question for question, answer in ANSWERS.items() if answer != [" "]]
    entropies = lm.direct_entropies(
        tiny.model(), tiny.tokenizer(), [f"{q}:" for q in usable], marker=tiny.MARKER
    )
    sampler = tk.RetentionSampler(entropies, 12, advance_epochs=True)
    drawn = [usable[i] for _ in range(2) for i in sampler]
    assert list(steps) == [1, 2, 3, 4]
    for number, step in steps.items():
        assert any(step["is_padding"])
        assert sorted(questions(step)[::3]) == sorted(drawn[4 * number - 4 : 4 * number])
        check_rlcpr(step, reward_weight=0, score="closed")
    assert have_moved(steps)
    assert any(step["metrics"]["rlcpr/gated_share"] for step in steps.values())

    # Into another folder. It names no score, and has the format reward as its reward function.
    resumed = run_job(
        tmp_path,
        "resumed",
        *RLCPR,
        *FORMAT_REWARD,
        "+algorithm.rlcpr_reward_weight=0.25",
        "+algorithm.rlcpr_format_weight=0",
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={tmp_path}/out/global_step_2",
        f"trainer.default_local_dir={tmp_path}/elsewhere",
    )
    assert list(resumed) == [3, 4]
    assert all(map(torch.equal, resumed[3]["weights"].values(), steps[3]["weights"].values()))
    for number, step in resumed.items():
        assert sorted(questions(step)) == sorted(questions(steps[number]))
        check_rlcpr(step, reward_weight=0.25, score="closed")
