"""The error of a mean over problems and seeds, and the confidence that several k need together.

Every seed is scored on every problem. So a mean's variance has three parts: from the seeds, from
the problems, and from the noise of sampling each pair. The spread of the seeds' means shows the
first and the last, and that of the problems' means the last two. The noise must count only once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._intervals import student_quantile


class Variances(NamedTuple):
    """The parts of the variance of a mean, or of a difference of means. Each tensor is ``[ks]``.

    Attributes:
        problems: What the spread over problems shows, beyond what that over seeds does.
        problem_count: How many problems there are.
        seeds: For each side with several seeds, what their spread shows, and their number.
    """

    problems: Tensor
    problem_count: int
    seeds: list[tuple[Tensor, int]]

    @staticmethod
    def of(scores: Tensor, sides: Sequence[Tensor]) -> "Variances":
        """From ``[problems, ks]`` scores, and each side's ``[seeds, problems, ks]`` behind them."""
        count = len(scores)
        over_problems = (scores - scores.mean(0)).square().mean(0) / (count - 1)
        seeds = []
        for side in (side for side in sides if len(side) > 1):
            about_problems = side - side.mean(0)
            of_seeds = about_problems.mean(1, keepdim=True)
            noise = (about_problems - of_seeds).square().mean((0, 1))
            over_problems = over_problems - noise / ((count - 1) * (len(side) - 1))
            seeds.append((of_seeds.square().mean((0, 1)) / (len(side) - 1), len(side)))
        return Variances(over_problems.clamp(min=0), count, seeds)

    def standard_error(self) -> Tensor:
        """Returns the square root of all the parts."""
        return (self.problems + sum(variance for variance, _ in self.seeds)).sqrt()

    def half_width(self, confidence: float) -> Tensor:
        """Returns Welch's half-width over the seeds and Student's over the problems, in quadrature.

        One quantile for both would be too small whenever a few seeds happen to agree.
        """
        squares = self.problems * float(student_quantile(confidence, self.problem_count - 1)) ** 2
        if self.seeds:
            total = torch.stack([variance for variance, _ in self.seeds]).sum(0)
            shares = [(variance / total).square() / (count - 1) for variance, count in self.seeds]
            degrees = torch.stack(shares).sum(0).reciprocal().nan_to_num(1)  # NaN if none differ.
            squares += total * torch.from_numpy(student_quantile(confidence, degrees.numpy())) ** 2
        return squares.sqrt()


def confidence_for_each(scores: Tensor, ks: Sequence[int], confidence: float) -> float:
    """Returns the confidence that each k needs, so that all hold together with the given one.

    A curve that strays above a limit either starts above it, or crosses it between two neighbouring
    k. The sum of those chances is the bound of Hunter (1976) and Worsley (1982). Neighbours are
    strongly correlated, so it is far below Bonferroni's, and hardly grows as more k are added.

    Args:
        scores: ``[problems, ks]``, whose correlations are used.
        ks: The k of each column.
        confidence: For all of them together.
    """
    from scipy import optimize, special

    # The correlation of each k with the next. A k whose scores do not vary cannot stray.
    centred = (scores - scores.mean(0))[:, torch.tensor(ks).argsort()]
    norms = centred.norm(dim=0)
    varies = norms > 1e-9 * norms.max()
    units = centred[:, varies] / norms[varies]
    if units.shape[1] < 2:
        return confidence
    correlations = (units[:, 1:] * units[:, :-1]).sum(0).abs().clamp(max=1)
    slopes = ((1 - correlations) / (1 + correlations)).sqrt().numpy()

    def excess(limit: float) -> float:
        """Returns the chance of straying beyond ± the limit, less the chance that is allowed."""
        crossings = 2 * special.owens_t(limit, slopes).sum()
        return 2 * (special.ndtr(-limit) + crossings) - (1 - confidence)

    return 1 - 2 * special.ndtr(-optimize.brentq(excess, 0, 40))
