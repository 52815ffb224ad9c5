"""Runs the docs' snippets. A comment that is a list or a number is its line's value.

A block with a title says what it needs, and is only parsed.
"""

import ast
import re

import pytest
import torch

from tailrl_kernels import grpo_advantage, tailrl_advantage

from .processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES += [ROOT / folder / "README.md" for folder in ("bench", "experiments", "tools/ptxsim")]
BLOCK = re.compile(r"^```python(.*?)\n(.*?)^```", re.MULTILINE | re.DOTALL)
VALUE = re.compile(r"# (\[[-\d., \[\]]+\]|-?[\d.]+)(,|$)")


def run_page(page):
    scope = {}
    for title, source in BLOCK.findall(page.read_text()):
        statements = ast.parse(source).body
        for statement in [] if title else statements:
            stated = VALUE.search(source.splitlines()[statement.end_lineno - 1])
            if stated and isinstance(statement, ast.Expr):
                got = eval(ast.unparse(statement), scope)
                want = torch.tensor(ast.literal_eval(stated[1]), dtype=got.dtype)
                torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
            else:
                exec(ast.unparse(statement), scope)
    return scope


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if "```python" in p.read_text()],
    ids=lambda p: p.name,
)
def test_snippets(page):
    run_page(page)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
        ):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
                assert anchor in anchors, page


def test_the_scale_that_is_quoted_for_moving_from_grpo():
    rewards = 0.3 + 0.02 * torch.randn(20_000, 8)
    assert tailrl_advantage(rewards, scale_by_group_size=True).std() == pytest.approx(
        0.06, abs=5e-3
    )
    assert grpo_advantage(rewards).std() == pytest.approx(0.94, abs=5e-3)
