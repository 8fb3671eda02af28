"""A recurrent policy's update with episode boundaries, against the usual loop over steps.

The task needs memory: an episode shows a cue in its first step, and rewards repeating it later.
Both policies start equal and take the same PPO updates on the same rollouts.
"""

import argparse
import copy
import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

import seqfuse.torch

STEPS, ENVIRONMENTS, CUES, WIDTH = 128, 16, 4, 128


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(CUES, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.actor = nn.Linear(WIDTH, CUES)

    def forward(self, observations: Tensor, starts: Tensor) -> torch.distributions.Categorical:
        features = self.encoder(observations).tanh()
        if isinstance(self.lstm, seqfuse.torch.LSTM):
            memory = self.lstm(features, resets=starts)[0]
        else:
            memory = self.step_by_step(features, starts)
        return torch.distributions.Categorical(logits=self.actor(memory))

    def step_by_step(self, features: Tensor, starts: Tensor) -> Tensor:
        state, outputs = (torch.zeros(1, ENVIRONMENTS, WIDTH),) * 2, []
        for step, goes_on in zip(features, ~starts[..., None], strict=True):
            output, state = self.lstm(step[None], (state[0] * goes_on, state[1] * goes_on))
            outputs.append(output)
        return torch.cat(outputs)


class Rollout(NamedTuple):
    observations: Tensor
    starts: Tensor
    actions: Tensor
    log_probabilities: Tensor
    rewards: Tensor


@torch.no_grad()
def roll_out(policy: Policy) -> Rollout:
    starts = torch.rand(STEPS, ENVIRONMENTS) < 0.1
    starts[0] = True
    cues = torch.randint(CUES, (STEPS + 1, ENVIRONMENTS)).gather(0, starts.cumsum(0))
    observations = nn.functional.one_hot(cues, CUES).float() * starts[..., None]
    choices = policy(observations, starts)
    actions = choices.sample()
    return Rollout(
        observations, starts, actions, choices.log_prob(actions), (actions == cues).float()
    )


def update(policy: Policy, optimizer: torch.optim.Optimizer, rollout: Rollout) -> float:
    """Two epochs of PPO's clipped objective. Returns the seconds that they took."""
    start = time.perf_counter()
    advantages = rollout.rewards - rollout.rewards.mean()
    for _ in range(2):
        choices = policy(rollout.observations, rollout.starts)
        ratios = (choices.log_prob(rollout.actions) - rollout.log_probabilities).exp()
        loss = -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100)
    updates = parser.parse_args().updates

    torch.manual_seed(0)
    looped = Policy()
    policies = {"loop": looped, "seqfuse": seqfuse.torch.accelerate(copy.deepcopy(looped))}
    optimizers = {name: torch.optim.Adam(p.parameters(), 1e-3) for name, p in policies.items()}
    seconds = dict.fromkeys(policies, 0.0)
    for index in range(1, updates + 1):
        rollout = roll_out(policies["seqfuse"])
        for name, policy in policies.items():
            seconds[name] += update(policy, optimizers[name], rollout)
        if index % 10 == 0 or index == updates:
            rewards = ", ".join(
                f"{name} {roll_out(p).rewards.mean():.2f}" for name, p in policies.items()
            )
            print(f"update {index:3}: reward a step: {rewards}", flush=True)
    for name, total in seconds.items():
        print(f"{name:8}{1000 * total / updates:7.1f} ms an update")
    print(f"seqfuse is {seconds['loop'] / seconds['seqfuse']:.1f}x as fast.")


if __name__ == "__main__":
    main()
