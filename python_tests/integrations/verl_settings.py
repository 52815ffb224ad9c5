"""A tiny model, a dataset of sums, and the settings with which verl trains on them on a CPU."""

import pandas as pd

from ..lm import tiny

ANSWERS = {f"{a}+{b}?": [str(a + b)] for a in (1, 7, 30) for b in range(4)}
ANSWERS |= {"2+2?": ["4", "04", "abc"], "a+b?": [" "]}
MARKER = "+algorithm.rlcpr_marker={opening:'[',closing:']',lead_in:'='}"
FORMAT_REWARD = [
    "reward.custom_reward_function.path=pkg://tailrl_kernels.integrations.verl",
    "reward.custom_reward_function.name=format_reward",
]


def overrides(folder):
    if not (folder / "model").exists():
        tiny.model().save_pretrained(folder / "model")
        tiny.tokenizer().save_pretrained(folder / "model")
        rows = [
            {
                "prompt": [{"role": "user", "content": question}],
                "reward_model": {"ground_truth": answer},
                "data_source": "sums",
            }
            for question, answer in ANSWERS.items()
        ]
        pd.DataFrame(rows).to_parquet(folder / "sums.parquet")
    return [
        "ray_kwargs.ray_init.num_cpus=14",
        "+ray_kwargs.ray_init.num_gpus=2",
        "+ray_kwargs.ray_init.include_dashboard=false",
        "+ray_kwargs.ray_init._node_ip_address=127.0.0.1",
        "+ray_kwargs.ray_init.object_store_memory=134217728",
        "trainer.device=cpu",
        "trainer.n_gpus_per_node=2",
        "trainer.logger=[console]",
        "trainer.val_before_train=false",
        "trainer.total_training_steps=4",
        "trainer.save_freq=2",
        f"trainer.default_local_dir={folder}/out",
        f"data.train_files={folder}/sums.parquet",
        f"data.val_files={folder}/sums.parquet",
        "data.train_batch_size=4",
        "data.dataloader_num_workers=0",
        "data.filter_overlong_prompts=false",
        "data.max_prompt_length=16",
        "data.max_response_length=24",
        f"actor_rollout_ref.model.path={folder}/model",
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        "actor_rollout_ref.actor.strategy=fsdp2",
        "actor_rollout_ref.actor.ppo_mini_batch_size=6",  # So verl pads 12 rows to 18.
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        "+actor_rollout_ref.actor.fsdp_config.mixed_precision={param_dtype:fp32}",
        "actor_rollout_ref.rollout.name=toy",
        "actor_rollout_ref.rollout.n=3",
        "actor_rollout_ref.rollout.agent.num_workers=1",
        "reward.num_workers=1",
        "transfer_queue.enable=true",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
