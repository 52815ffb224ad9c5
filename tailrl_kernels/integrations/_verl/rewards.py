"""verl's reward function, and its share of the reward beside the policy's posteriors."""

from typing import Any

from omegaconf import OmegaConf

from _tailrl_verl_plugin import uses_our_reward

from ...lm._drafts import Reply, is_exact_match
from ...lm._markers import Marker
from ...lm._references import acceptable, fault
from ...lm._replies import answers_in_text
from ...lm._tokens import ReplyReader
from .settings import marker_of, setting, uses_policy_posteriors


def default_score(data_source: str, solution_str: str, ground_truth: Any, **more: Any) -> Any:
    """Returns verl's own score, or the exact match for data that it has no verifier for.

    It is only logged. verl must call some function, and its own would raise.
    """
    from verl.utils.reward_score import default_compute_score

    try:
        return default_compute_score(data_source, solution_str, ground_truth, more["extra_info"])
    except NotImplementedError:
        marker = Marker.of(more["marker"])
    reply = Reply(solution_str, answers_in_text(more["prompt"], solution_str, marker))
    references = [] if fault(ground_truth, marker) else acceptable(ground_truth, marker)
    return float(any(is_exact_match(reply, reference) for reference in references))


def default_weights(config: Any) -> dict[str, float | None]:
    """Returns the defaults of the format and reward weights. None where only the user can say."""
    function = config.reward.custom_reward_function
    algorithm = config.algorithm
    is_configured = bool(function.path or config.reward.reward_model.enable)
    if not (function.path and function.name == "format_reward"):
        return {"format_weight": 1.0, "reward_weight": None if is_configured else 0.0}
    is_replaced = bool(setting(algorithm, "rlcpr_format_weight"))
    return {"format_weight": 0.0, "reward_weight": float(not is_replaced)}


def set_up(config: Any, tokenizer: Any) -> None:
    """Chooses a reward function if none is configured, and gives ours the marker and a prompt.

    A reward function sees only the reply, so it must be told how prompts end.
    """
    reward, algorithm = config.reward, config.algorithm
    function = reward.custom_reward_function
    is_absent = not (
        function.path or reward.reward_model.enable or setting(reward, "sandbox_fusion", "url")
    )
    if (
        is_absent
        and uses_policy_posteriors(algorithm)
        and not setting(algorithm, "rlcpr_reward_weight")
    ):
        function.path = f"pkg://{__name__}"
        function.name = default_score.__name__
    elif not uses_our_reward(config):
        return
    reader = ReplyReader(tokenizer, marker_of(algorithm))
    prompt = ""
    if reader.tokenizer.chat_template:
        template = setting(config.data, "apply_chat_template_kwargs")
        ids = reader.prompt([{"role": "user", "content": "?"}], template)
        prompt = reader.tokenizer.decode(ids, skip_special_tokens=True)  # As verl does the reply.
    for key, value in {"marker": reader.marker._asdict(), "prompt": prompt}.items():
        if setting(function, "reward_kwargs", key) is None:
            OmegaConf.update(function, f"reward_kwargs.{key}", value, force_add=True)
