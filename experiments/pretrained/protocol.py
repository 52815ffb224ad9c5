"""How the model is trained, tuned and tested.

The tasks, the constants below and the measures were committed before any training, except
where a comment says otherwise.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

import tailrl_kernels as tk

from ..harness.lab import Entrant, Lab, Scores, Trial, row, searched
from ..harness.training import Setting
from ..tasks.addition import LONGEST_REPLY, NO_PARTIAL_CREDIT, TASKS, Problem, Task, splits
from ..tasks.language_model import Policy, Tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
TRAINED_LAYERS = 4
STEPS = 240
PROMPTS, ROLLOUTS = 4, 16
# Each as TailRLTrainer scales it. The scale matters here, since the gradient is clipped.
ESTIMATORS: dict[str, Callable[..., Tensor]] = {
    "TailRL": partial(tk.tailrl_advantage, scale_by_group_size=True),
    "GRPO": tk.grpo_advantage,
    "RLOO + entropy": tk.rloo_advantage,
    "best_of": lambda x, k: tk.rank_advantage(
        x, tk.objectives.best_of(k), scale_by_group_size=True
    ),
}
# Tuning is by the last Pass@1 on the validation split: these rates, then two beside the best.
RATES = (3e-5, 1e-4, 3e-4, 1e-3)
# Five random tokens have 54 nats, so from 0.02 up the bonus pays more for noise than the task does
# for the sum. These replace weights ten times as large, under which two trials ended in noise.
BONUSES = (0.003, 0.001, 0.01)
# The measures: Pass@k on the test split at the last step, and the steps to reach a Pass@1.
KS = (1, 8, 64)
LEVELS = {"rarely right": (0.1, 0.3, 0.5), "often right": (0.5, 0.6, 0.7)}
CHECKPOINTS = 20
SAMPLES, SAMPLES_MIDWAY = 256, 32  # For each problem: at the first and last step, and between.
# Added during tuning, when GRPO was still improving at the last step: the first task again, with
# more steps. Its search over multiples of each tuned rate was added after runs at that rate alone.
LONGER, LONGER_FACTOR = "rarely right, longer", 3
LONGER_METHODS = "TailRL", "GRPO", "RLOO + entropy"
LONGER_MULTIPLES = 0.5, 1, 2
LEVELS[LONGER] = LEVELS["rarely right"]
# Added after the other results, to tell the effect of a rare answer from that of partial credit.
CONTROL_METHODS = "TailRL", "GRPO"
LEVELS[NO_PARTIAL_CREDIT] = LEVELS["rarely right"]

_EVALUATION_BATCH = 32


def load_model(quick: bool) -> tuple[Any, Any]:
    """With its tokenizer. If `quick`, a tiny random one with a token for each character."""
    if not quick:
        model = AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    vocabulary = {character: i for i, character in enumerate("_\n +=0123456789")}
    characters = Tokenizer(models.WordLevel(vocabulary, "_"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": TRAINED_LAYERS + 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(vocabulary), initializer_range=0.2, **sizes, **heads)
    return LlamaForCausalLM(config), PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="_"
    )


@cache
def _policy(quick: bool) -> Policy:
    """A process keeps it from trial to trial, for what its frozen layers have computed."""
    return Policy(*load_model(quick), TRAINED_LAYERS)


def loss(
    policy: Policy,
    setting: Setting,
    prompts: Sequence[Tokens],
    replies: Sequence[Sequence[Tokens]],
    rewards: Tensor,
) -> Tensor:
    """Its gradient is that of TRL's default loss, a mean over the batch's tokens."""
    log_probs = policy.log_probs(prompts, replies)
    advantages = ESTIMATORS[setting.method](rewards, **setting.options)
    advantages = advantages + setting.entropy_advantages(log_probs)
    return -(advantages * log_probs).sum() / sum(len(x) for own in replies for x in own)


def _rollouts(
    policy: Policy, task: Task, problems: list[Problem], generator: torch.Generator
) -> tuple[list[Tokens], list[list[Tokens]], Tensor]:
    """Samples a group for each problem. Returns the prompts, the replies and their rewards."""
    prompts = [policy.encode(task.prompt(problem)) for problem in problems]
    drawn = policy.sample(prompts, ROLLOUTS, LONGEST_REPLY, generator)
    replies = [list(group.elements()) for group in drawn]
    rewards = [
        [task.reward(problem, policy.decode(reply)) for reply in group]
        for problem, group in zip(problems, replies, strict=True)
    ]
    return prompts, replies, torch.tensor(rewards)


def first_rewards(task: str, prompts: int, seed: int, quick: bool) -> Tensor:
    """Returns ``[prompts, ROLLOUTS]`` rewards of the untrained model."""
    policy = _policy(quick)
    policy.reset()
    generator = torch.Generator().manual_seed(seed)
    problems = splits()["train"]
    order = torch.randperm(len(problems), generator=generator)[:prompts]
    batches = ([problems[i] for i in indices] for indices in order.split(_EVALUATION_BATCH))
    return torch.cat([_rollouts(policy, TASKS[task], batch, generator)[2] for batch in batches])


def train(
    policy: Policy, task: Task, setting: Setting, steps: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yields the rewards after each update, which has TRL's default schedule and clipping."""
    problems, parameters = splits()["train"], list(policy.trained.parameters())
    optimizer = torch.optim.Adam(parameters, setting.rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)
    order = torch.utils.data.RandomSampler(problems, False, steps * PROMPTS, generator)
    for indices in torch.tensor(list(order)).split(PROMPTS):
        batch = [problems[i] for i in indices]
        prompts, replies, rewards = _rollouts(policy, task, batch, generator)
        optimizer.zero_grad()
        loss(policy, setting, prompts, replies, rewards).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        yield rewards


def successes(
    policy: Policy, task: Task, problems: list[Problem], samples: int, generator: torch.Generator
) -> list[int]:
    """How many samples of each problem give the sum. One stops when it can no longer do so."""
    counts = []
    for first in range(0, len(problems), _EVALUATION_BATCH):
        batch = problems[first : first + _EVALUATION_BATCH]

        def may_win(i: int, reply: Tokens, batch: list[Problem] = batch) -> bool:
            return task.best(batch[i]).startswith(policy.decode(reply))

        prompts = [policy.encode(task.prompt(problem)) for problem in batch]
        drawn = policy.sample(prompts, samples, LONGEST_REPLY, generator, may_win)
        counts += [
            sum(n for reply, n in own.items() if task.reward(problem, policy.decode(reply)) == 1)
            for problem, own in zip(batch, drawn, strict=True)
        ]
    return counts


def run(trial: Trial) -> Scores:
    torch.set_flush_denormal(True)  # A sure policy's softmax is full of slow subnormals.
    if trial.condition == LONGER:
        trial = trial._replace(condition="rarely right", steps=LONGER_FACTOR * trial.steps)
    policy, task = _policy(trial.quick), TASKS[trial.condition]
    problems = splits()[trial.split][: 8 if trial.quick else None]
    training, scoring = (torch.Generator().manual_seed(2 * trial.seed + i) for i in range(2))
    evaluations: list[dict[str, Any]] = []

    def evaluate(step: int) -> None:
        samples = SAMPLES if step in (0, trial.steps) else SAMPLES_MIDWAY
        counts = successes(policy, task, problems, samples, scoring)
        evaluations.append({"step": step, "samples": samples, "successes": counts})

    policy.reset()
    if trial.split == "test":
        evaluate(0)
    sums, consolations = [], []
    for step, rewards in enumerate(train(policy, task, trial.setting, trial.steps, training), 1):
        sums.append(int((rewards == 1).sum()))
        consolations.append(int((rewards > 0).sum()) - sums[-1])
        if step in trial.checkpoints(CHECKPOINTS):
            evaluate(step)
    return {
        "Pass@1": sum(evaluations[-1]["successes"]) / (SAMPLES * len(problems)),
        "evaluations": evaluations,
        "sums": sums,  # Of each step's training rollouts.
        "consolations": consolations,
    }


def tune_and_test(lab: Lab) -> list[dict[str, Any]]:
    entrants = [
        Entrant(task, method, bonuses=BONUSES)
        for task in TASKS
        for method in (CONTROL_METHODS if task == NO_PARTIAL_CREDIT else ESTIMATORS)
    ]
    rows = lab.compare(run, entrants, RATES, "Pass@1")
    settings = {
        Entrant(LONGER, x["method"]): [
            Setting(x["method"], multiple * x["rate"], x["k"], x["bonus"])
            for multiple in LONGER_MULTIPLES[: 1 if lab.quick else None]
        ]
        for x in rows
        if x["condition"] == "rarely right" and x["method"] in LONGER_METHODS
    }
    tried = lab.validate("Tuning the longer runs", run, settings)
    best = {e: max(own, key=lambda s: own[s]["Pass@1"]) for e, own in tried.items()}
    longer = lab.test(run, best)
    return rows + [row(e, searched(best[e], tried[e]), longer[e]) for e in best]
