"""The experiments' verifiers, splits and samplers, the tuning, and the page that reports them."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from unittest import mock

import pytest
import torch

from experiments.harness import command
from experiments.harness.lab import SEARCH_SEED, Entrant, Lab, trials_of
from experiments.harness.training import METHODS, WITH_BONUS, Setting
from experiments.tasks import grounding, localization, maze

from ..batches import assert_close
from ..processes import ROOT

NEED_MODELS = "pretrained", "preview", "rlcpr"  # Their tests are among the integrations.


def assert_disjoint(splits):
    assert len(splits) == 3
    assert all(splits)
    assert all(a.isdisjoint(b) for a, b in combinations(splits, 2))


def room(*inner_walls):
    walls = torch.ones(maze.SIDE, maze.SIDE, dtype=torch.bool)
    walls[1:-1, 1:-1] = False
    for cell in inner_walls:
        walls[cell] = True
    return maze.Mazes.of(walls.view(1, -1))


@pytest.mark.parametrize(
    ("walk", "reward", "is_shortest"),
    [
        ("d" * 8 + "r" * 8 + ".", 1, True),
        ("d" * 8 + "r" * 8 + ".uuuuuuuuuuuu", 1, True),  # Nothing counts after DONE.
        ("rl" + "d" * 8 + "r" * 8 + ".", 0.5 + 0.5 * 16 / 18, False),
        ("d" * 8 + "r" * 8, 0, False),
        ("d" * 8 + "r" * 8 + "l.", 0.5 * 15 / 16, False),
        ("dddd.", 0.5 * 4 / 16, False),
        (".", 0, False),
        ("ud" + "d" * 8 + "r" * 8 + ".", 0, False),
        ("dr.", 0, False),
        ("dr" + "d" * 7 + "r" * 7 + ".", 0, False),  # Through the wall.
    ],
)
def test_the_maze_verifier(walk, reward, is_shortest):
    moves = torch.tensor([[["udlr.".index(move) for move in walk]]])
    rewards, shortest = maze.verify(room((2, 2)), moves)
    assert (rewards.item(), shortest.item()) == (pytest.approx(reward), is_shortest)


def test_distances_go_round_walls():
    zigzag = room(*((2, c) for c in range(1, 9)), *((4, c) for c in range(2, 10)))
    assert zigzag.distances[0, maze.START] == 32


def test_mazes_can_be_solved_and_are_in_one_split_each():
    splits = maze.splits(True).values()
    assert_disjoint([set(map(tuple, mazes.walls.tolist())) for mazes in splits])
    assert all(maze.verify(mazes, maze.shortest_paths(mazes))[1].all() for mazes in splits)


@pytest.mark.parametrize("feels_walls", [False, True])
def test_walks_are_drawn_with_the_probabilities_that_training_uses(feels_walls):
    mazes = maze.Mazes(*map(torch.cat, zip(room((2, 2)), room((1, 2)), strict=True)))
    policy = maze.Policy(mazes, feels_walls)
    for one, walks in enumerate(policy.walk(mazes, 20_000)):
        distinct, counts = walks.unique(dim=0, return_counts=True)
        chances = policy.log_probs(mazes, distinct.expand(2, -1, -1))[one].detach().exp()
        torch.testing.assert_close(counts / 20_000, chances, rtol=0, atol=0.012)
        assert chances.sum() == pytest.approx(0.99, abs=0.0101)


def test_the_click_verifier():
    screen = grounding.Screens(torch.empty(1, 0), torch.zeros(1), torch.tensor([[3, 6]]))
    clicks = torch.tensor([[3 * 16 + 6, 4 * 16 + 5, 3 * 16 + 8, 15 * 16 + 15]])
    rewards, hits = grounding.verify(screen, clicks)
    assert_close(rewards, [[2, 2 - 2 / 225, 1 - 4 / 225, 0]])
    assert hits.tolist() == [[True, True, False, False]]


def test_a_screen_shows_the_named_icon_at_its_target(monkeypatch):
    monkeypatch.setattr(grounding, "NOISE", 0)
    icons = torch.arange(1.0, grounding.KINDS + 1)[:, None].expand(-1, 9)
    for pixels, name, (row, column) in zip(*grounding._screens(icons, 20, None), strict=True):
        assert (pixels[row - 1 : row + 2, column - 1 : column + 2] == name + 1).all()
        assert (pixels == name + 1).sum() == 9


def test_nucleus_sampling_keeps_the_fewest_choices_that_reach_top_p():
    kept = grounding.nucleus(torch.tensor([1.0, 4, 2, 3]).log(), 0.5, 0.9)
    assert_close(kept, [0, 16 / 30, 4 / 30, 9 / 30])


def test_a_reward_is_the_overlap_with_the_true_box():
    scenes = localization.Scenes(torch.empty(1, 0), torch.tensor([[[1, 7], [2, 10]]]))
    assert localization.INTERVALS[[0, 9]].tolist() == [[0, 6], [18, 24]]
    rewards = scenes.rewards(torch.tensor([[[0, 9], [0, 0]]]))
    assert_close(rewards, [[5 * 4 / (48 + 36 - 20), 0]])


def test_the_supervised_objectives():
    scenes = localization.Scenes(torch.empty(1, 0), torch.tensor([[[1, 7], [2, 10]]]))
    near, far = torch.tensor([[[[0.0, 6], [0, 6]]], [[[18, 24], [0, 6]]]])
    assert localization.l1(near, scenes) == -2
    assert_close(localization.giou(near, scenes), 20 / 64 - (70 - 64) / 70)
    assert_close(localization.giou(far, scenes), -(230 - 84) / 230)
    detr = 2 * (20 / 64 - 6 / 70) - 5 * (1 + 0 + 3 + 2) / 24
    assert_close(localization.l1_and_giou(near, scenes), detr)
    assert localization.nearest_on_grid(far + 0.3).flatten().tolist() == [9, 0]


def test_tuning_is_equal_for_all_and_never_sees_the_test_split():
    trials = []

    def run(trial):
        trials.append(trial)
        return {"score": (trial.setting.k or 0) - abs(trial.setting.rate - 0.016)}

    with ThreadPoolExecutor(1) as pool:
        entrants = [Entrant(None, method) for method in METHODS]
        rows = Lab(5, 3, False, pool).compare(run, entrants, (0.001, 0.01, 0.1), "score")
    assert [(row["rate"], row["k"]) for row in rows] == [(0.017, None)] * 3 + [(0.01, 8)]
    for method in METHODS:
        own = [(trial.split, trial.seed) for trial in trials if trial.setting.method == method]
        assert own == [("validation", SEARCH_SEED)] * 5 + [("test", seed) for seed in range(3)]


def test_a_second_refinement_tunes_the_rate_of_the_best_k_or_bonus():
    def run(trial):
        setting = trial.setting
        miss = abs(math.log(setting.rate / 0.013)) / 100
        return {"score": (setting.k or 0) + (setting.bonus or 0) - miss}

    with ThreadPoolExecutor(1) as pool:
        entrants = [Entrant(None, method) for method in ("RLOO", "PKPO", "RLOO + entropy")]
        rows = Lab(5, 1, False, pool).compare(run, entrants, (0.001, 0.03, 0.3), "score", 2)
    found = [(row["rate"], row["k"], row["bonus"]) for row in rows]
    assert found == [(0.014, None, None), (0.018, 8, None), (0.018, None, 0.06)]
    assert [len(row["search"]) for row in rows] == [7] * 3


def test_extending_saved_data_runs_only_what_it_lacks_and_ends_as_a_whole_run_does():
    trials = []

    def run(trial):
        trials.append(trial)
        return {"score": trial.seed % 7 - abs(trial.setting.rate - 0.016)}

    entrants, rates = [Entrant("a", "PKPO"), Entrant("a", "RLOO + entropy")], (0.01, 0.1)
    with ThreadPoolExecutor(1) as pool:
        whole = Lab(5, 3, False, pool).compare(run, entrants, rates, "score")
        trials.clear()
        known = trials_of(json.loads(json.dumps(whole[:1])))
        assert Lab(5, 3, False, pool, known).compare(run, entrants, rates, "score") == whole
    assert [trial.setting.method for trial in trials] == ["RLOO + entropy"] * 7


def test_an_interrupted_run_goes_on_and_ends_as_a_whole_one_does(tmp_path, monkeypatch):
    trials, settings = [], {"breaks_at": None, "code": 0}

    def run(trial):
        if len(trials) == settings["breaks_at"]:
            raise KeyboardInterrupt
        trials.append(trial)
        return {"score": settings["code"] + trial.seed % 7 - abs(trial.setting.rate - 0.016)}

    @contextmanager
    def open_lab(steps, seeds, _, quick):
        with ThreadPoolExecutor(1) as pool:
            yield Lab(steps, seeds, quick, pool)

    def main(*flags, **changes):
        trials.clear()
        settings.update(changes)
        command.main(["maze", "--out", str(tmp_path), *flags])
        return command.read("maze", tmp_path)["rows"]

    entrants = [Entrant("a b", "PKPO"), Entrant("a b", "RLOO + entropy")]
    experiment = mock.MagicMock(STEPS=5)
    experiment.study = lambda lab: {"rows": lab.compare(run, entrants, (0.01, 0.1), "score")}
    monkeypatch.setattr(command, "load", lambda _: experiment)
    monkeypatch.setattr(command, "open_lab", open_lab)
    whole = main()
    assert len(trials) == 14
    assert main(code=10) != whole  # Saved data of other code, which must not be taken up below.
    with pytest.raises(KeyboardInterrupt):
        main(breaks_at=9, code=0)
    with pytest.raises(ValueError, match="unfinished run: go on with --extend"):
        main()
    with pytest.raises(ValueError, match="were run with other --steps"):
        main("--extend", "--steps", "6")
    assert main("--extend", breaks_at=None) == whole
    assert len(trials) == 5
    assert (main("--extend"), trials) == (whole, [])
    assert [path.name for path in tmp_path.iterdir()] == ["maze.json"]


@pytest.mark.parametrize("method", WITH_BONUS)
def test_the_bonus_has_the_gradient_of_the_entropy(method):
    logits = torch.tensor([0.3, -1.0, 0.8], dtype=torch.float64, requires_grad=True)
    log_probs = logits.log_softmax(0)
    groups = torch.cartesian_prod(*[torch.arange(3)] * 4)
    setting, rewards = Setting(method, 0, bonus=0.5), torch.zeros(1, 4, dtype=torch.float64)
    expected = sum(
        log_probs[group].sum().exp().detach() * setting.surrogate(rewards, log_probs[group][None])
        for group in groups
    )
    entropy = -(log_probs.exp() * log_probs).sum()
    (found,) = torch.autograd.grad(expected / 4, logits, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(0.5 * entropy, logits)[0])


@pytest.mark.parametrize("name", [name for name in command.EXPERIMENTS if name not in NEED_MODELS])
def test_the_page_has_the_tables_of_the_saved_data(name):
    check_page(name)


def check_page(name):
    experiment, results = command.load(name), command.read(name)
    assert results["steps"] == experiment.STEPS
    assert all(len(row["runs"]) == 3 for row in results["rows"])
    page = (ROOT / "experiments/README.md").read_text()
    assert [table for table in experiment.tables(results) if table not in page] == []
