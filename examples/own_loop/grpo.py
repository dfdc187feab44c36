"""GRPO teaches a small language model to repeat its prompt backwards, from rewards alone.

pip install transformers
python -m ray_ddp.train --script examples/own_loop/grpo.py --num-workers 2
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ray_ddp

DIGITS, LENGTH = 8, 2  # of the vocabulary, and of a prompt
PROMPTS, GROUP = 32, 8  # of a step, and the answers to each
UPDATES, CLIP = 2, 0.2
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
config = LlamaConfig(vocab_size=DIGITS, num_hidden_layers=2, eos_token_id=None, **sizes)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)


# Each worker calls these two on its own rows, and all get the whole result.
@ray_ddp.per_sample
def sample(prompts):
    mask = torch.ones_like(prompts)
    return model.generate(prompts, attention_mask=mask, max_new_tokens=LENGTH, do_sample=True)


@ray_ddp.per_sample
def log_probabilities(texts):
    scores = model(texts[:, :-1], use_cache=False).logits[:, -LENGTH:].log_softmax(2)
    return scores.gather(2, texts[:, -LENGTH:, None])[..., 0]


run = ray_ddp.start(model=model, optimizer=optimizer)
for step in run.steps(args.steps):
    prompts = torch.randint(DIGITS, (PROMPTS, LENGTH)).repeat_interleave(GROUP, 0).to(run.device)
    with torch.no_grad():
        texts = sample(prompts)
        old = log_probabilities(texts)
    rewards = (texts[:, LENGTH:] == prompts.flip(1)).float().mean(1).view(PROMPTS, GROUP)
    # An answer is as good as it is better than the others to the same prompt.
    centred = rewards - rewards.mean(1, keepdim=True)
    advantages = (centred / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    for _ in range(UPDATES):
        ratio = (log_probabilities(texts) - old).exp()
        gains = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        (-gains.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    run.log("train_reward", rewards.mean())
    if step % 10 == 0 or step + 1 == args.steps:
        print(f"step {step + 1}: reward {rewards.mean():.2f}")
