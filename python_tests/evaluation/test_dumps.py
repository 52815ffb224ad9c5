"""Which rollouts are one problem in verl's and TRL's files. integrations/ has their own writers."""

import json
import random
import uuid

import pandas as pd
import pytest

from tailrl_kernels.evaluation import evaluate_logs, read_log

# Twelve images. Three are solved, once or more in four rollouts.
IMAGES = [[1, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 0], *[[0] * 4] * 9]


def verl(folder, groups, step=1, **extras):
    """Writes (prompt, rewards) as verl does: in the order of their random uids."""
    rows = [
        {"input": prompt, "gts": "A", "score": reward, "step": step, "uid": f"{uid}_{i}_0"}
        | {name: value(prompt, i) for name, value in extras.items()}
        for uid, (prompt, rewards) in sorted((str(uuid.uuid4()), group) for group in groups)
        for i, reward in enumerate(rewards)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_images_that_share_a_question_are_problems_of_their_own(tmp_path):
    one, two = (verl(tmp_path / name, [("Which?", x) for x in IMAGES]) for name in "ab")
    report = evaluate_logs(one, two, ks=[1, 4])
    assert report.curves[str(one)].mean.tolist() == [0.125, 0.25]
    assert report.result.difference.tolist() == pytest.approx([0, 0])
    assert "count as problems of their own" in report.read[0]


def test_seeds_do_not_make_such_images_seem_alike(tmp_path):
    seeds = [verl(tmp_path / name, [("Which?", x) for x in IMAGES * 10]) for name in "abc"]
    one, three = (evaluate_logs(runs).result for runs in (seeds[0], seeds))
    assert (three.high - three.low >= one.high - one.low - 1e-9).all()
    assert three.mean.tolist() == pytest.approx(one.mean.tolist())


def test_a_set_that_is_stored_several_times_over(tmp_path):
    rows = [(f"Question {i}", [x]) for i, rewards in enumerate(IMAGES) for x in rewards]
    report = evaluate_logs(verl(tmp_path / "copies", rows))
    assert (report.result.k.tolist(), report.result.mean[-1]) == ([1, 2, 4], 0.25)
    assert "stored several times over" in report.read[0]

    # Questions that merely recur are no copies, so there is no Pass@2 to give.
    rows = [("Is it a cat?", [1])] * 2 + [("Is it a dog?", [0])] * 3
    assert evaluate_logs(verl(tmp_path / "recurring", rows)).result.mean.tolist() == [0.4]


def test_rollouts_of_one_uid_are_one_problem_whatever_their_text(tmp_path):
    rows = [
        {"input": f"Board {i}", "score": i % 4 == 0, "uid": f"{i // 4}_{i % 4}_0"}
        for i in range(12)
    ]
    pd.DataFrame(rows).to_json(tmp_path / "1.jsonl.gz", orient="records", lines=True)
    assert evaluate_logs(tmp_path).result.mean.tolist() == [0.25, 0.5, 1]


@pytest.mark.parametrize("kept", [0, -20])
def test_the_last_file_of_a_run_that_crashed(tmp_path, kept):
    for step in (9, 10, 11):
        verl(tmp_path, [(f"Question {i}", x) for i, x in enumerate(IMAGES)], step)
    (tmp_path / "11.jsonl").write_bytes((tmp_path / "11.jsonl").read_bytes()[:kept])
    report = evaluate_logs(tmp_path, reach=[0.1])
    assert "step 10, 12 groups" in report.read[0]
    assert (report.read[0].count("Not read: '11.jsonl'"), report.steps) == (1, [[9]])
    with pytest.warns(UserWarning, match=r"Not read: '11\.jsonl'"):
        assert read_log(tmp_path).steps.unique().tolist() == [9, 10]
    with pytest.raises(ValueError, match=r"'11\.jsonl': it"):
        read_log(tmp_path, step=11)


def test_validation_inside_the_folder_of_rollouts(tmp_path):
    verl(tmp_path / "run/rollouts", [("a", [1, 1]), ("b", [1, 0])])
    verl(tmp_path / "run/rollouts/val", [("c", [0, 0]), ("d", [1, 0])])
    report = evaluate_logs(tmp_path / "run/rollouts")
    assert (report.result.mean[0], "other logs: 'val'" in report.read[0]) == (0.75, True)
    assert evaluate_logs(tmp_path / "run/rollouts/val").result.mean[0] == 0.25
    with pytest.raises(ValueError, match=r"several logs; name one of .*rollouts', .*val'"):
        read_log(tmp_path / "run")


def test_problems_without_a_reward_are_counted(tmp_path):
    groups = [(f"Question {i}", [1, 0]) for i in range(20)]
    few = verl(tmp_path / "a", groups, acc=lambda prompt, i: i if int(prompt[9:]) < 4 else None)
    report = evaluate_logs(few, verl(tmp_path / "b", groups, acc=lambda *_: 0), reward="acc")
    assert "32 of 40 rollouts, and 16 of 20 problems" in report.read[0]
    assert "16 of its 20 problems" in report.read[1]
    assert report.result.difference.tolist() == [0.5, 1]
    with pytest.raises(ValueError, match="only some of its rollouts"):
        read_log(verl(tmp_path / "c", groups, acc=lambda _, i: i or None), reward="acc")


def test_runs_that_do_not_pair_show_how_their_prompts_differ(tmp_path):
    def run(day, count=5):
        system = f"{'You are helpful. ' * 9}Today Date: {day} Jan 2027. {'Be brief. ' * 9}"
        return verl(
            tmp_path / f"{day}-{count}", [(f"{system}Question {i}", [1, 0]) for i in range(count)]
        )

    with pytest.raises(
        ValueError, match=r"5 of the 5 .*Date: 01 Jan.* closest .*Date: 02 Jan.* date in"
    ):
        evaluate_logs(run("01"), run("02"))
    with pytest.raises(ValueError, match=r"1 of the 6 in .*01-6' are not in .* One is 'You are"):
        evaluate_logs(run("01"), run("01", 6))


@pytest.mark.parametrize("questions", [1, 2, 12])
@pytest.mark.parametrize("seed", range(4))
def test_trls_groups_are_told_apart_by_their_advantages(tmp_path, questions, seed):
    images = random.Random(seed).sample(IMAGES, 12)
    rows = [
        (f"Question {i * questions // 12}", "", reward, reward - sum(rewards) / 4)
        for i, rewards in enumerate(images)
        for reward in rewards
    ]
    table = pd.DataFrame(rows, columns=["prompt", "completion", "correct", "advantage"])
    table.to_parquet(tmp_path / "completions_00001.parquet")
    assert evaluate_logs(tmp_path, ks=[1, 4]).result.mean.tolist() == [0.125, 0.25]


def test_trl_evaluates_copies_of_a_set_with_one_rollout_each(tmp_path):
    rows = [(f"Question {i}", "", x, 0.0) for i, rewards in enumerate(IMAGES) for x in rewards]
    random.Random(0).shuffle(rows)
    table = pd.DataFrame(rows, columns=["prompt", "completion", "correct", "advantage"])
    assert (table.prompt == table.prompt.shift()).any()
    table.to_parquet(tmp_path / "completions_00001.parquet")
    assert evaluate_logs(tmp_path, ks=[1, 4]).result.mean.tolist() == [0.125, 0.25]
