"""Runs verl's own `run_ppo`, with real Hydra overrides, a Ray actor and a TransferQueue.

What needs a GPU is stood in for: rollouts are recorded, and the actor is a tiny Hugging Face model
behind verl's queue bridge. The trainer's loader, replay buffer, step and advantages are verl's.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from tensordict import TensorDict
from transformers import AutoModelForCausalLM
from verl.trainer.main_ppo import run_ppo
from verl.utils.tensordict_utils import list_of_dict_to_tensordict
from verl.utils.transferqueue_utils import tqbridge

from . import tiny

QUESTIONS = {f"{a}+{b}?": str(a + b) for a in (1, 7, 30) for b in range(4)}


def recorded(question):
    """Three rollouts, whose lengths differ from one question to the next."""
    times = 2 + int(QUESTIONS[question]) % 5
    return ["a" * times, "b c" * times, "c" * times + "[9]"]


class Actor:
    def __init__(self, path):
        self.model = AutoModelForCausalLM.from_pretrained(path)
        self._dispatch_info = {"actor": [0, 1]}

    @tqbridge()
    def compute_log_prob(self, data):
        log_probs, entropies = [], []
        for ids in data["input_ids"].unbind():
            with torch.no_grad():
                logs = self.model(ids[None]).logits[0].log_softmax(-1)
            log_probs.append(logs[range(len(ids)), ids.roll(-1)])
            entropies.append(-(logs.exp() * logs).sum(-1))
        fields = {"log_probs": log_probs, "entropy": entropies}
        nested = {
            k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in fields.items()
        }
        return TensorDict(nested, batch_size=len(data))

    def update_actor(self, batch):
        return {"metrics": {"mfu": [0.0]}}


def replay(batch):
    """Puts rollouts into the queue as verl's agent loop does."""
    for uid, chat, truth in zip(
        batch["uid"], batch["raw_prompt"], batch["reward_model"], strict=True
    ):
        question, rows, tags = chat[0]["content"], [], []
        for text in recorded(question):
            prompt, response = (
                torch.tensor(tiny.ids(f"{question}:")),
                torch.tensor([*tiny.ids(text), 1]),
            )
            ids, mask = torch.cat([prompt, response]), torch.ones_like(response)
            rows.append(
                {
                    **{"uid": uid, "reward_model": truth, "prompts": prompt, "responses": response},
                    **{"input_ids": ids, "position_ids": torch.arange(len(ids))},
                    **{"response_mask": mask, "loss_mask": mask, "rm_scores": mask * 0.0},
                }
            )
            lengths = {
                "prompt_len": len(prompt),
                "response_len": len(response),
                "seq_len": len(ids),
            }
            steps = dict.fromkeys(
                ("global_steps", "min_global_steps", "max_global_steps"), batch["global_steps"]
            )
            tags.append({"status": "success", **lengths, **steps})
        keys = [f"{uid}_{i}_0" for i in range(len(rows))]
        tq.kv_batch_put(
            keys=keys, partition_id="train", fields=list_of_dict_to_tensordict(rows), tags=tags
        )
        tq.kv_put(key=uid, partition_id="train", tag={"status": "finished"})


class Runner:
    def run(self, config):
        from verl.trainer.ppo.v1 import get_trainer_cls

        OmegaConf.resolve(config)
        tq.init(config.transfer_queue)
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
        trainer._init_tokenizer()
        trainer._init_dataloader()
        trainer.actor_rollout_wg = Actor(config.actor_rollout_ref.model.path)
        trainer.agent_loop_manager = SimpleNamespace(generate_sequences=replay)
        trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        trainer.checkpoint_manager = SimpleNamespace(sleep_replicas=lambda: None)
        trainer.curr_step_profile, steps = False, []
        for trainer.global_steps in range(1, 5):
            metrics = {}
            batch = trainer.step(metrics, {})
            where = {"keys": batch.keys, "partition_id": batch.partition_id}
            data = tq.kv_batch_get(**where, select_fields=["prompts", "advantages"])
            rows = zip(
                batch.keys, data["prompts"].unbind(), data["advantages"].unbind(), strict=True
            )
            steps.append(
                {
                    "rows": [(key, prompt.tolist(), a[0].item()) for key, prompt, a in rows],
                    "metrics": {
                        k: float(v)
                        for k, v in metrics.items()
                        if k.startswith(("rlcpr/", "tailrl/"))
                    },
                    "left in the queue": len(tq.kv_list().get("train_rlcpr", {})),
                }
            )
            tq.kv_clear(**where)
        Path(config.trainer.default_local_dir, "steps.json").write_text(json.dumps(steps))
        tq.close()


def main(folder, *overrides):
    tiny.model().save_pretrained(f"{folder}/model")
    tiny.tokenizer().save_pretrained(f"{folder}/model")
    rows = [
        {
            "prompt": [{"role": "user", "content": q}],
            "reward_model": {"ground_truth": a},
            "data_source": "sums",
        }
        for q, a in QUESTIONS.items()
    ]
    pd.DataFrame(rows).to_parquet(f"{folder}/sums.parquet")
    settings = [
        *(f"data.{name}_files={folder}/sums.parquet" for name in ("train", "val")),
        "data.train_batch_size=4",
        "data.dataloader_num_workers=0",
        "data.filter_overlong_prompts=false",
        f"actor_rollout_ref.model.path={folder}/model",
        "actor_rollout_ref.rollout.n=3",
        "actor_rollout_ref.rollout.calculate_log_probs=false",
        "actor_rollout_ref.actor.ppo_mini_batch_size=3",  # So verl pads 12 rows to 18.
        f"trainer.default_local_dir={folder}",
        "transfer_queue.enable=true",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [*settings, *overrides])
    ray.init(
        num_cpus=8, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1"
    )
    from python_tests.integrations.verl_job import (
        Runner,  # By a name that Ray's workers can import.
    )

    run_ppo(config, ray.remote(num_cpus=1)(Runner))
    ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
