"""A Llama-style model as a policy for short replies, fast enough to train on one CPU core.

Rollouts share most of their prefixes, so they are computed as a tree: each distinct prefix is one
position, which attends to its ancestors. Only the last layers are trained, so what the others
make of a prefix is computed once and kept.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

Tokens = tuple[int, ...]

_KEPT = 60_000  # Prefixes. Each takes 42 kB in SmolLM2-135M.


def _tree(prefixes: Iterable[Tokens]) -> list[Tokens]:
    """They and their ancestors, once each."""
    return list(dict.fromkeys(p[:end] for p in prefixes for end in range(1, len(p) + 1)))


class _FewRows(nn.Linear):
    """On a CPU, this order of the factors is up to twice as fast for a few rows."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if len(rows) > 12 or self.bias is not None:
            return super().forward(x)
        return (self.weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)


class _Context:
    """In the place of transformers' cache, it gives each layer the older keys and values."""

    def __init__(self, older: list[Tensor]) -> None:
        self.older = torch.stack(older, -2) if older else None
        self.new: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        both = torch.stack([keys, values])
        self.new.append(both)
        if self.older is not None:
            both = torch.cat([self.older[len(self.new) - 1], both], -2)
        return both.unbind()


class _Layers:
    """Consecutive layers. A call gives their output at the last token of each prefix."""

    def __init__(self, layers: Any, rotary: Any, below: Callable[[list[Tokens]], Tensor]) -> None:
        self.layers, self.rotary, self.below = layers, rotary, below
        self.known: dict[Tokens, tuple[Tensor, Tensor]] = {}  # The output; the keys and values.

    def compute(self, old: list[Tokens], new: list[Tokens]) -> tuple[Tensor, list[Tensor]]:
        """For `new`, whose ancestors are in either list. Those in `old` are known."""
        column = {prefix: i for i, prefix in enumerate(old + new)}
        mask = torch.full((len(new), len(column)), -torch.inf)
        for row, prefix in zip(mask, new, strict=True):
            row[[column[ancestor] for ancestor in _tree([prefix])]] = 0
        hidden, context = self.below(new)[None], _Context([self.known[p][1] for p in old])
        angles = self.rotary(hidden, torch.tensor([[len(prefix) - 1 for prefix in new]]))
        for layer in self.layers:
            hidden = layer(
                hidden, mask[None, None], position_embeddings=angles, past_key_values=context
            )
        return hidden[0], context.new

    @torch.no_grad()
    def __call__(self, prefixes: list[Tokens]) -> Tensor:
        if len(self.known) > _KEPT:
            self.known.clear()
        if tree := _tree(prefix for prefix in prefixes if prefix not in self.known):
            new = [prefix for prefix in tree if prefix not in self.known]
            outputs, states = self.compute([prefix for prefix in tree if prefix in self.known], new)
            found = zip(outputs, torch.stack(states).unbind(-2), strict=True)
            self.known.update(zip(new, found, strict=True))
        return torch.stack([self.known[prefix][0] for prefix in prefixes])


class Policy:
    """Freezes all of `model` but its last `trained_layers`. A line break ends a reply."""

    def __init__(self, model: Any, tokenizer: Any, trained_layers: int) -> None:
        body = model.requires_grad_(False).model
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _FewRows
        self.trained: nn.Module = body.layers[-trained_layers:].requires_grad_()
        self._start = deepcopy(self.trained.state_dict())
        self._head = nn.Sequential(body.norm, model.lm_head)
        self._frozen = _Layers(
            body.layers[:-trained_layers],
            body.rotary_emb,
            lambda prefixes: body.embed_tokens(torch.tensor([p[-1] for p in prefixes])),
        )
        self._rotary, self.tokenizer = body.rotary_emb, tokenizer
        (self.end,) = self.encode("\n")

    def reset(self) -> None:
        self.trained.load_state_dict(self._start)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _top(self) -> _Layers:
        """It holds only until the next update."""
        return _Layers(self.trained, self._rotary, self._frozen)

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Tokens],
        count: int,
        limit: int,
        generator: torch.Generator,
        goes_on: Callable[[int, Tokens], bool] = lambda *_: True,
    ) -> list[Counter[Tokens]]:
        """`count` replies to each prompt, at temperature 1 and from the whole vocabulary.

        A reply is cut short once `goes_on(the prompt's index, the reply)` is false.
        """
        top, done = self._top(), [Counter[Tokens]() for _ in prompts]
        live: dict[tuple[int, Tokens], int] = {(i, ()): count for i in range(len(prompts))}
        while live:
            logits = self._head(top([prompts[i] + reply for i, reply in live]))
            parents, live = live, {}
            for ((i, parent), number), row in zip(parents.items(), logits, strict=True):
                totals = row.softmax(0).cumsum(0, dtype=torch.float64)
                points = torch.rand(number, dtype=torch.float64, generator=generator) * totals[-1]
                drawn = torch.searchsorted(totals, points, right=True)
                for token, times in Counter(drawn.tolist()).items():
                    reply = (*parent, token)
                    if token != self.end and len(reply) < limit and goes_on(i, reply):
                        live[i, reply] = times
                    else:
                        done[i][reply] = times
        return done

    def log_probs(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[Tokens]]) -> Tensor:
        """Of each whole reply, as ``[prompts, replies]`` with a gradient."""
        pairs = [(p, reply) for p, own in zip(prompts, replies, strict=True) for reply in own]
        choices = [
            (i, prompt + reply[:position], token)
            for i, (prompt, reply) in enumerate(pairs)
            for position, token in enumerate(reply)
        ]
        owners, prefixes, tokens = zip(*choices, strict=True)
        row = {prefix: i for i, prefix in enumerate(dict.fromkeys(prefixes))}
        tree = _tree(row)
        hidden = self._top().compute([], tree)[0][[tree.index(prefix) for prefix in row]]
        chosen = self._head(hidden).log_softmax(1)[[row[p] for p in prefixes], list(tokens)]
        totals = torch.zeros(len(pairs)).index_add(0, torch.tensor(owners), chosen)
        return totals.view(len(prompts), -1)
