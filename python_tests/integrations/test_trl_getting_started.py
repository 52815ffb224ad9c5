"""The getting-started page runs from top to bottom, and shows what it says."""

from ..test_docs import NEEDS_TRL, run_page


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page(NEEDS_TRL)
    untrained = page["sample_rewards"](page["new_model"]()).mean()
    assert all(rewards.mean() > 3 * untrained for rewards in page["results"].values())
    grpo, tailrl = (page["report"].figures[name] for name in ("grpo", "tailrl"))
    assert tailrl["by_rank"][-1] > grpo["by_rank"][-1]
    assert page["history"].step.tolist() == [25, 50, 75, 100]
    assert (tmp_path / "best_of_k.png").stat().st_size > 0
