"""A rollout engine of transformers' `generate`, which gets the actor's weights as vLLM would."""

from collections import Counter

import ray
import torch
from transformers import AutoModelForCausalLM
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput


@ray.remote(num_cpus=0)
class Server:
    def __init__(self, path, limit):
        self.model, self.limit, self.step = AutoModelForCausalLM.from_pretrained(path), limit, 0
        self.requests = Counter()

    def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step = step

    def weights(self):
        return self.model.state_dict()

    def generate(self, prompt_ids, sampling_params, **_):
        # Requests arrive in any order, so each has a seed of its own.
        request = (self.step or 0, *prompt_ids)
        self.requests[request] += 1
        torch.manual_seed(hash((*request, self.requests[request])))
        prompt = torch.tensor([prompt_ids])
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=int(torch.randint(self.limit // 2, self.limit + 1, ())),
            do_sample=True,
            output_scores=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0, len(prompt_ids) :].tolist()
        logs = [s[0].log_softmax(-1)[i].item() for s, i in zip(output.scores, ids, strict=True)]
        return TokenOutput(
            token_ids=ids,
            log_probs=logs,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )


class Replica(RolloutReplica):
    async def launch_servers(self):  # self.servers stays empty, so sleep and abort do nothing.
        self._server_address = f"toy{self.replica_rank}"
        self._server_handle = Server.options(name=self._server_address).remote(
            self.model_config.path, self.config.response_length
        )


class Adapter(BaseRollout):
    async def resume(self, *_, **__):
        pass

    release = resume

    async def update_weights(self, weights, global_steps=None, **_):
        weights = {name: w.detach().clone() for name, w in weights}  # A collective: on all ranks.
        replica, rank = divmod(torch.distributed.get_rank(), self.config.tensor_model_parallel_size)
        if rank == 0:
            await ray.get_actor(f"toy{replica}").load.remote(weights, global_steps)
