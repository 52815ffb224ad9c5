"""Object localization, with a finite set of boxes.

The digits are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak). Each is
stretched to a random size and dropped on a noisy canvas; the policy has to box it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import tailrl_kernels as tk

from ..harness.training import ascend

CANVAS = 24
SIDES = (6, 8, 10, 12)
NOISE = 0.1
BATCH = 64

# A box is one interval on each axis: 34 x 34 = 1156 boxes. They start on even pixels and digits on
# any, so most digits have no perfect box.
INTERVALS = torch.tensor([(a, a + side) for side in SIDES for a in range(0, CANVAS - side + 1, 2)])

EVERY_BOX = torch.cartesian_prod(*[torch.arange(len(INTERVALS))] * 2).T  # [axis, boxes]

# From the network's output and the scenes to what training maximises.
Objective = Callable[[Tensor, "Scenes"], Tensor]


@dataclass
class Scenes:
    images: Tensor  # [n, CANVAS * CANVAS]
    boxes: Tensor  # [n, axis, (start, end)]

    def sample(self, count: int) -> "Scenes":
        chosen = torch.randint(len(self.images), (count,))
        return Scenes(self.images[chosen], self.boxes[chosen])

    def rewards(self, boxes: Tensor) -> Tensor:
        """The IoU with the true box of ``[n, axis, boxes]`` choices of interval."""
        start, end = self.boxes.float().unsqueeze(2).unbind(-1)
        overlap = (end.minimum(INTERVALS[:, 1]) - start.maximum(INTERVALS[:, 0])).clamp(min=0)
        sides = (INTERVALS[:, 1] - INTERVALS[:, 0]).float().expand_as(overlap)
        shared = overlap.gather(2, boxes).prod(1)
        return shared / ((end - start).prod(1) + sides.gather(2, boxes).prod(1) - shared)


def _place(digits: Tensor, count: int, generator: torch.Generator) -> Scenes:
    chosen = digits[torch.randint(len(digits), (count,), generator=generator)]
    sides = torch.tensor(SIDES)[torch.randint(len(SIDES), (count, 2), generator=generator)]
    starts = (torch.rand(count, 2, generator=generator) * (CANVAS - sides + 1)).long()
    source = (torch.arange(CANVAS) - starts[..., None]) * 8 // sides[..., None]
    stretch = (source[..., None] == torch.arange(8)).float()  # [count, axis, canvas, digit]
    images = stretch[:, 0] @ chosen @ stretch[:, 1].mT
    images += NOISE * torch.randn(images.shape, generator=generator)
    return Scenes(images.flatten(1), torch.stack([starts, starts + sides], -1))


def make_splits() -> tuple[Scenes, Scenes, Scenes]:
    """Training, validation and test scenes, which share no handwriting sample."""
    generator = torch.Generator().manual_seed(0)
    digits = torch.tensor(load_digits().images, dtype=torch.float32) / 16
    train, validation, test = digits[:-600], digits[-600:-300], digits[-300:]
    return (
        _place(train, 50_000, generator),
        _place(validation, 2_000, generator),
        _place(test, 2_000, generator),
    )


def _network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(CANVAS * CANVAS, 192),
        nn.ReLU(),
        nn.Linear(192, 192),
        nn.ReLU(),
        nn.Linear(192, outputs),
    )


class Policy(nn.Module):
    """Chooses the two intervals independently: log-probabilities ``[n, axis, intervals]``."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = _network(2 * len(INTERVALS))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images).unflatten(1, (2, -1)).log_softmax(-1)


class Regressor(nn.Module):
    """The same network for supervised training. It gives one box, which need not be on the grid."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = _network(4)

    def forward(self, images: Tensor) -> Tensor:
        centre, side = (CANVAS * self.layers(images).sigmoid()).unflatten(1, (2, 2)).unbind(-1)
        return torch.stack([centre - side / 2, centre + side / 2], -1)


def overlaps(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU and the generalised IoU of boxes ``[n, axis, (start, end)]``."""
    lower, upper = boxes.minimum(truth), boxes.maximum(truth)
    shared = (lower[..., 1] - upper[..., 0]).clamp(min=0).prod(1)
    hull = (upper[..., 1] - lower[..., 0]).prod(1)
    union = boxes.diff()[..., 0].prod(1) + truth.diff()[..., 0].prod(1) - shared
    return shared / union, shared / union - 1 + union / hull


def l1(boxes: Tensor, scenes: Scenes) -> Tensor:
    return -(boxes - scenes.boxes).abs().mean()


def giou(boxes: Tensor, scenes: Scenes) -> Tensor:
    return overlaps(boxes, scenes.boxes)[1].mean()


def l1_and_giou(boxes: Tensor, scenes: Scenes) -> Tensor:
    """DETR's loss: 5 times the L1 distance of the normalised centres and sides, and twice GIoU."""
    error = (boxes - scenes.boxes) / CANVAS
    distance = (error.mean(-1).abs() + error.diff()[..., 0].abs()).sum(1).mean()
    return 2 * giou(boxes, scenes) - 5 * distance


def nearest_on_grid(boxes: Tensor) -> Tensor:
    """For each axis the interval that overlaps most, as ``[n, axis, 1]``."""
    lower, upper = boxes[:, :, None].minimum(INTERVALS), boxes[:, :, None].maximum(INTERVALS)
    return ((lower[..., 1] - upper[..., 0]) / (upper[..., 1] - lower[..., 0])).argmax(-1, True)


def draw_boxes(log_probs: Tensor, rollouts: int) -> Tensor:
    drawn = log_probs.detach().exp().flatten(0, 1).multinomial(rollouts, replacement=True)
    return drawn.unflatten(0, (-1, 2))


def on_samples(surrogate: Callable[[Tensor, Tensor], Tensor], rollouts: int) -> Objective:
    """`surrogate` sees only the sampled boxes' rewards and log-probabilities."""

    def objective(log_probs: Tensor, scenes: Scenes) -> Tensor:
        boxes = draw_boxes(log_probs, rollouts)
        return surrogate(scenes.rewards(boxes), log_probs.gather(2, boxes).sum(1))

    return objective


def sampled(advantage: Callable[[Tensor], Tensor], rollouts: int) -> Objective:
    """The policy-gradient surrogate of an estimator."""
    return on_samples(lambda rewards, logs: (advantage(rewards) * logs).sum(1).mean(), rollouts)


def exact(log_probs: Tensor, scenes: Scenes) -> Tensor:
    boxes = EVERY_BOX.expand(len(log_probs), -1, -1)
    return tk.tail_likelihood(log_probs.gather(2, boxes).sum(1), scenes.rewards(boxes)).mean()


def train(
    policy: nn.Module,
    scenes: Scenes,
    objective: Objective,
    learning_rate: float,
    steps: int,
    progress: Callable[[range], Iterable[int]] = iter,
) -> None:
    def on_a_batch() -> Tensor:
        batch = scenes.sample(BATCH)
        return objective(policy(batch.images), batch)

    ascend(policy, on_a_batch, learning_rate, steps, anneal=True, progress=progress)


def summary(ious: Tensor) -> dict[str, float]:
    """CorLoc at a threshold is the share of boxes whose IoU reaches it."""
    shares = {f"IoU >= {least}": (ious >= least).float().mean().item() for least in (0.5, 0.75)}
    return {"mean IoU": ious.mean().item(), **shares}


@torch.no_grad()
def evaluate(policy: Policy, scenes: Scenes, ks: list[int]) -> dict[str, float]:
    """Scores of boxes sampled from the policy, not of its single likeliest box."""
    ious = scenes.rewards(draw_boxes(policy(scenes.images), 4 * max(ks)))
    best = tk.best_of_k(ious, ks).mean(0).tolist()
    return summary(ious) | {f"best of {k}": score for k, score in zip(ks, best, strict=True)}
