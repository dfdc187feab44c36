"""PPO on Gymnasium's CartPole, until an episode lasts 475 steps on average. Changes are marked.

pip install gymnasium
python -m ray_ddp.train --script examples/own_loop/ppo.py --num-workers 2
"""

import argparse
import collections
import statistics

import gymnasium
import torch
from torch import nn

import ray_ddp  # new

GAMES, LENGTH, DISCOUNT, TRACE, CLIP = 8, 64, 0.98, 0.8, 0.2
parser = argparse.ArgumentParser()
parser.add_argument("--rollouts", type=int, default=300)
args = parser.parse_args()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def forward(self, views):
        return self.actor(views).log_softmax(1), self.critic(views)[:, 0]


def play(views):
    """Returns a rollout, and the views that it ends with."""
    rows = []
    for _ in range(LENGTH):
        odds, values = model(views)
        actions = odds.exp().multinomial(1)
        following, rewards, ends = [], torch.ones(GAMES), torch.zeros(GAMES)
        for number, game in enumerate(games):
            view, _, has_fallen, is_over, about = game.step(actions[number].item())
            if is_over and not has_fallen:
                rewards[number] += DISCOUNT * model(torch.Tensor([view.tolist()]))[1].item()
            if has_fallen or is_over:
                lengths.append(about["episode"]["l"])
                view, ends[number] = game.reset()[0], 1
            following.append(view.tolist())
        rows.append((views, actions, odds.gather(1, actions), values, rewards, ends))
        views = torch.Tensor(following)
    seen, actions, odds, values, rewards, ends = map(torch.stack, zip(*rows, strict=True))
    gains, gain, later = torch.zeros_like(values), 0, model(views)[1]
    for time in reversed(range(LENGTH)):
        ahead = DISCOUNT * (1 - ends[time]) * (later + TRACE * gain)
        gains[time] = gain = rewards[time] + ahead - values[time]
        later = values[time]
    return [each.flatten(0, 1) for each in (seen, actions, odds, gains, gains + values)], views


torch.manual_seed(0)
games = [gymnasium.make("CartPole-v1") for _ in range(GAMES)]
games = [gymnasium.wrappers.RecordEpisodeStatistics(game) for game in games]
views = torch.Tensor([game.reset(seed=number)[0].tolist() for number, game in enumerate(games)])
model, lengths = Agent(), collections.deque([0], maxlen=20)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

run = ray_ddp.start(model=model, optimizer=optimizer)  # new
for rollout in run.steps(args.rollouts):  # was range(args.rollouts)
    with torch.no_grad():
        (seen, actions, old, gains, returns), views = play(views)
    gains = (gains - gains.mean()) / gains.std()
    for _ in range(10):
        for part in torch.randperm(len(seen)).chunk(2):
            odds, values = model(seen[part])
            ratio = (odds.gather(1, actions[part]) - old[part]).exp()[:, 0]
            kept = torch.min(ratio * gains[part], ratio.clamp(1 - CLIP, 1 + CLIP) * gains[part])
            optimizer.zero_grad()
            (0.5 * (values - returns[part]).square().mean() - kept.mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    print(f"rollout {rollout + 1}: episodes last {statistics.mean(lengths):.0f} steps")
    if statistics.mean(lengths) >= 475:
        print("Solved.")
        break
