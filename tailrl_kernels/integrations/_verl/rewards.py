"""verl's reward function, and its share of the reward beside the policy's posteriors."""

from typing import Any

from omegaconf import OmegaConf

from _tailrl_verl_plugin import uses_our_reward

from ...lm._tokens import AnswerSplicer
from ..verl import format_reward
from .settings import marker_of, setting, uses_policy_posteriors


def default_score(data_source: str, solution_str: str, ground_truth: Any, **more: Any) -> Any:
    """Only logged. verl must call a function, and its own raises on data that has no verifier."""
    from verl.utils.reward_score import default_compute_score

    try:
        return default_compute_score(data_source, solution_str, ground_truth, more["extra_info"])
    except NotImplementedError:
        return format_reward(solution_str, more["marker"], more["prompt"])


def default_weights(config: Any) -> dict[str, float | None]:
    """For the weights that are not named. None where only the user can say."""
    function, algorithm = config.reward.custom_reward_function, config.algorithm
    is_configured = bool(function.path or config.reward.reward_model.enable)
    if not (function.path and function.name == "format_reward"):
        return {"format_weight": 1.0, "reward_weight": None if is_configured else 0.0}
    is_replaced = bool(setting(algorithm, "rlcpr_format_weight"))
    return {"format_weight": 0.0, "reward_weight": float(not is_replaced)}


def set_up(config: Any, tokenizer: Any) -> None:
    """A reward function sees only the reply, so ours is told the marker and how prompts end."""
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
        function.path, function.name = f"pkg://{__name__}", default_score.__name__
    elif not uses_our_reward(config):
        return
    splicer, prompt = AnswerSplicer(tokenizer, marker_of(algorithm)), ""
    if splicer.tokenizer.chat_template:
        template = setting(config.data, "apply_chat_template_kwargs")
        ids = splicer.prompt([{"role": "user", "content": "?"}], template)
        prompt = splicer.tokenizer.decode(ids, skip_special_tokens=True)  # As verl does the reply.
    for key, value in {"marker": splicer.marker._asdict(), "prompt": prompt}.items():
        if setting(function, "reward_kwargs", key) is None:
            OmegaConf.update(function, f"reward_kwargs.{key}", value, force_add=True)
