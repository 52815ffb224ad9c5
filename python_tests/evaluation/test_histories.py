"""Our trainers' log after restarts, crashes and upgrades. integrations/ has real runs."""

import json

import pytest

from tailrl_kernels._reward_log import FILE
from tailrl_kernels.evaluation import evaluate_logs, read_log

pytestmark = pytest.mark.filterwarnings("ignore:in .*(Not read|evaluated)")


def batch(version, step, reward, split="train", prompts="ab", **more):
    rewards = [[reward, 0]] * len(prompts)
    line = {"split": split, "step": step, "prompts": [*prompts], "rewards": rewards}
    return {"version": version, **line, **more}


def attempt(version, first, last, reward):
    """The lines of a run from a step on, which saves every second step."""
    lines = [{"version": version, "start": first or {1: -1, 2: 0}[version]}]
    for step in range(first + 1, last + 1):
        lines.append(batch(version, step, reward))
        if version == 2 and step % 2 == 0:
            marks = {"fingerprint": f"{reward}{step}", "checkpoint": f"checkpoint-{step}"}
            lines.append({"version": 2, "reached": step, **marks})
    return lines


def write(folder, *parts):
    lines = [x if isinstance(x, str) else json.dumps(x) + "\n" for part in parts for x in part]
    (folder / FILE).write_text("".join(lines))


def by_step(folder, **options):
    log = read_log(folder, **options)
    return dict(zip(log.steps[::2].tolist(), log.rewards[::2].tolist(), strict=True))


@pytest.mark.parametrize(("old", "new"), [(1, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("forgotten", [0, 1, 3])
def test_a_start_that_forgot_to_resume(tmp_path, old, new, forgotten):
    lines = attempt(old, 0, 5, 1) + attempt(new, 0, forgotten, 2)
    write(tmp_path, lines)
    first = dict.fromkeys(range(1, 6), 1)
    assert by_step(tmp_path) == (dict.fromkeys(range(1, forgotten + 1), 2) or first)
    assert by_step(tmp_path, where={"attempt": 1}) == first
    assert ("--where attempt=1 (to step 5)" in evaluate_logs(tmp_path, bounds=(0, 3)).read[0]) == (
        forgotten > 0
    )
    write(tmp_path, lines, attempt(new, 4, 6, 3))
    assert by_step(tmp_path) == {1: 1, 2: 1, 3: 1, 4: 1, 5: 3, 6: 3}


@pytest.mark.parametrize("version", [1, 2])
def test_a_resume_goes_on_from_the_checkpoint_that_is_on_disk(tmp_path, version):
    write(tmp_path, attempt(version, 0, 5, 1), attempt(version, 0, 2, 2), attempt(version, 2, 3, 3))
    assert by_step(tmp_path) == {1: 2, 2: 2, 3: 3}
    write(tmp_path, attempt(version, 0, 5, 1), attempt(version, 2, 2, 3))  # It died at once.
    assert by_step(tmp_path) == dict.fromkeys(range(1, 6), 1)
    write(tmp_path, attempt(version, 0, 3, 1), attempt(version, 2, 4, 3))
    assert "Not read" not in evaluate_logs(tmp_path, bounds=(0, 3)).read[0]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_line_that_a_full_disk_cut(tmp_path, version, end):
    for length in range(1, len(json.dumps(batch(version, 2, 1)))):
        cut = json.dumps(batch(version, 2, 1))[:length] + end
        write(
            tmp_path, attempt(version, 0, 1, 1), [cut, batch(version, 3, 1), batch(version, 4, 1)]
        )
        with pytest.warns(UserWarning, match="damaged: lines 3"):
            assert by_step(tmp_path) == {1: 1, 3: 1, 4: 1}


def test_a_start_that_is_lost_and_lines_that_are_not_ours(tmp_path):
    junk = ["[1]\n", "null\n", '{"version": 2}\n', "\0\0\0\n"]
    write(tmp_path, attempt(2, 0, 5, 1), junk, attempt(2, 2, 5, 2)[1:])
    assert by_step(tmp_path) == {1: 1, 2: 1, 3: 2, 4: 2, 5: 2}
    write(tmp_path, [{"version": 3, "new": 1}])
    with pytest.raises(ValueError, match="version 3; this release reads 1 to 2"):
        read_log(tmp_path)


def test_version_1_keeps_its_groups_benchmarks_and_first_step(tmp_path):
    write(
        tmp_path,
        [batch(1, 0, 0.25, "eval"), {"version": 1, "start": 0}, batch(1, 1, 1)],
        [batch(1, 1, 0.5, "eval"), batch(1, 1, 0.75, "eval", prompts="xxy")],
        [batch(1, 0, 1, "eval")],  # A trained model, in a new process.
    )
    assert by_step(tmp_path, step=0) == {0: 0.25}
    with pytest.raises(ValueError, match="several datasets were evaluated") as refusal:
        read_log(tmp_path, step="last")
    first, second = (part[:8] for part in str(refusal.value).split("--where dataset=")[1:])
    assert by_step(tmp_path, split="eval", where={"dataset": first}) == {0: 0.25, 1: 0.5}
    assert "3 groups of 2" in evaluate_logs(tmp_path, where={"dataset": second}).read[0]
    with pytest.raises(ValueError, match="each function's reward, as it is in version 1"):
        read_log(tmp_path, reward="correct")


def test_an_upgraded_run_keeps_its_earlier_evaluations(tmp_path):
    later = batch(2, 4, 1, "eval", contents=["c", "d"], model={"in_training": True})
    write(tmp_path, attempt(1, 0, 2, 1), [batch(1, 2, 0.5, "eval")], attempt(2, 2, 4, 1), [later])
    assert evaluate_logs(tmp_path, reach=[0.25, 0.5]).steps == [[2], [4]]
