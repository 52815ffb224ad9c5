# GSM8K on one GPU. It has only been run on a tiny model, and nothing in it is tuned.
# Give each run its own --output_dir and --seed. To tune, add --dataset_test_split validation.
estimator: tailrl

model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dtype: float32  # The weights: in bfloat16, updates this small would be rounded away.
bf16: true
dataset_name: build/gsm8k  # From `python -m examples.gsm8k`.
reward_funcs: [examples.gsm8k.reward]

num_generations: 16  # Keep it large. At 2, which many notebooks use, TailRL is RLOO.
per_device_train_batch_size: 32
gradient_accumulation_steps: 8  # So a step has 16 prompts.
max_completion_length: 384
learning_rate: 3.0e-6
max_steps: 1000
beta: 0.0  # A KL term would weigh differently beside each estimator.

eval_strategy: steps
eval_steps: 200
eval_on_start: true
num_generations_eval: 16
per_device_eval_batch_size: 64
save_steps: 200
save_total_limit: 1
report_to: none
