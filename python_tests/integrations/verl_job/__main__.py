"""verl's own entry point, with a task runner that also records each step."""

import os
import sys
from pathlib import Path

import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from verl.trainer import main_ppo


def record_steps():
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    advantage, measure = PPOTrainer._compute_advantage, PPOTrainer._compute_metrics

    def with_weights(self, batch, metrics):
        self.weights = ray.get(ray.get_actor("toy0").weights.remote())
        return advantage(self, batch, metrics)

    def record(self, batch, metrics, *arguments, **keywords):
        measure(self, batch, metrics, *arguments, **keywords)
        fields = ["prompts", "responses", "advantages", "token_level_rewards"]
        data = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=fields)
        step = {
            "keys": batch.keys,
            "is_padding": [bool(tag.get("is_padding")) for tag in batch.tags],
            **{name: [row.tolist() for row in rows.unbind()] for name, rows in data.items()},
            "metrics": {name: float(value) for name, value in metrics.items()},
            "weights": self.weights,
            "left in the queue": len(tq.kv_list().get("train_rlcpr", {})),
        }
        torch.save(step, Path(os.environ["STEPS"], f"{self.global_steps}.pt"))

    PPOTrainer._compute_advantage, PPOTrainer._compute_metrics = with_weights, record


class Runner(main_ppo.TaskRunnerV1.__ray_actor_class__):
    def run(self, config):
        record_steps()
        super().run(config)


with initialize_config_module("verl.trainer.config", version_base=None):
    config = compose("ppo_trainer", sys.argv[1:])
main_ppo.run_ppo(config, ray.remote(num_cpus=1)(Runner))
ray.shutdown()
