"""GRPO on SmolLM2-135M: teach it to continue a sentence with a number.

    export BATON_CLUSTER_KEY=$(openssl rand -hex 16)
    baton serve HuggingFaceTB/SmolLM2-135M-Instruct &
    baton rollouts serve &
    python examples/grpo.py            # needs torch and transformers

Each step samples groups into the queue, scores them, takes one gradient step, and sends the weights to the engines.
"""

import argparse
import random
import re

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from baton.rollouts import Engines, connect, fill

OPENINGS = [
    f"{who} {verb}"
    for who in ("She", "We", "They", "The farmer", "My friend", "Tom")
    for verb in ("bought", "found", "has got", "counted", "sold", "needs")
]
NUMBER = re.compile(r"\s*(\d|(one|two|three|four|five|six|seven|eight|nine|ten)\b)")
GROUP, PROMPTS = 8, 4


def score(queue, partition):
    """A task of its own, which could as well run in another process."""
    with queue.take(partition, "reward", ["text"], GROUP * PROMPTS) as batch:
        rewards = torch.tensor([float(bool(NUMBER.match(text))) for text in batch["text"]])
        queue.put(partition, {"reward": rewards}, rows=batch.rows)


def response_logprobs(model, prompts, responses):
    """Of all the responses' tokens, end to end."""
    ids = pad_sequence([torch.tensor([*p, *r]) for p, r in zip(prompts, responses, strict=True)], batch_first=True)
    hidden = model.model(ids[:, :-1]).last_hidden_state  # padding comes last, so causal attention never sees it
    states = [row[len(p) - 1 :][: len(r)] for row, p, r in zip(hidden, prompts, responses, strict=True)]
    chosen = torch.tensor([token for response in responses for token in response])
    return -torch.nn.functional.cross_entropy(model.lm_head(torch.cat(states)), chosen, reduction="none")


def train(model, optimizer, batch):
    """Returns the largest gap between the engine's logprobs and the trainer's."""
    rewards = batch["reward"].view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.flatten().repeat_interleave(torch.tensor([len(r) for r in batch["response_ids"]]))
    sampled = torch.cat([torch.from_numpy(logprobs) for logprobs in batch["logprobs"]])
    logprobs = response_logprobs(model, batch["prompt_ids"], batch["response_ids"])
    ratio = (logprobs - sampled).exp()
    loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return (logprobs.detach() - sampled).abs().max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--queue", default="tcp://127.0.0.1:7000")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-5, fused=True)
    queue, engines, rng = connect(arguments.queue), Engines(arguments.server), random.Random(0)
    fields = ["prompt_ids", "response_ids", "logprobs", "weight_version", "reward", "text"]
    for step in range(arguments.steps):
        version, partition = engines.update_weights(model.state_dict()), f"step-{step}"
        queue.clear(partition)  # of an earlier, interrupted run
        fill(queue, partition, rng.sample(OPENINGS, PROMPTS), engines=engines.url, n=GROUP, seed=step, max_tokens=2)
        score(queue, partition)
        with queue.take(partition, "train", fields, GROUP * PROMPTS, group=GROUP) as batch:
            assert (batch["weight_version"] == version).all()
            gap = train(model, optimizer, batch)
        queue.clear(partition)
        reward = batch["reward"].mean()
        print(f"step {step:2}  reward {reward:.2f}  logprob gap {gap:.5f}  {batch['text'][::GROUP]}", flush=True)


if __name__ == "__main__":
    main()
