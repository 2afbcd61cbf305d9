"""Train PPO on a Gymnasium environment with discrete actions, and plot its return.

python examples/ppo.py --seed 0
"""

import argparse
import copy
import statistics
import time

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

from steepest import recipes

ENVS, HORIZON = 8, 256  # a rollout is HORIZON steps of each of ENVS environments
EPOCHS, BATCH, LR = 10, 64, 1e-3
EPISODES = 20  # of an evaluation


def network(inputs, outputs, gain):
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer in layers:
        nn.init.orthogonal_(layer.weight, gain if layer is layers[-1] else 2**0.5)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def make_ppo(policy, value, on_torch):
    ppo = recipes.PPOOptimizer(policy, value, lr=LR)
    if on_torch:  # the same losses, with torch's clipping and Adam
        params = [*policy.parameters(), *value.parameters()]

        def clip(*_):
            nn.utils.clip_grad_norm_(params, 0.5)

        ppo.optimizer = torch.optim.Adam(params, LR, eps=1e-5)
        ppo.optimizer.register_step_pre_hook(clip)
    return ppo


def tensor(array):
    return torch.tensor(array, dtype=torch.float32)


@torch.no_grad()
def collect(envs, observation, policy, value):
    """A rollout as flat tensors, and the observation to go on from."""
    steps = []
    for _ in range(HORIZON):
        before = tensor(observation)
        choice = Categorical(logits=policy(before), validate_args=False)
        action = choice.sample()
        observation, reward, terminated, truncated, info = envs.step(action.numpy())
        # Where an episode ended, `observation` is of the next one already. The step itself led to the final one.
        after = observation.copy()
        for env in np.flatnonzero(terminated | truncated):
            after[env] = info["final_obs"][env]
        steps.append((before, action, choice.log_prob(action), *map(tensor, (after, reward, terminated, truncated))))
    before, actions, log_probs, after, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
    advantages, returns = recipes.gae(rewards, value(before), value(after), terminated, truncated)
    return [part.flatten(0, 1) for part in (before, actions, log_probs, advantages, returns)], observation


def update(ppo, policy, value, minibatch):
    observations, actions, old_log_prob, advantages, returns = minibatch
    log_prob = Categorical(logits=policy(observations), validate_args=False).log_prob(actions)
    return ppo.step(log_prob, old_log_prob, advantages, value(observations), returns)


def minibatches(rollout):
    for _ in range(EPOCHS):
        for rows in torch.randperm(ENVS * HORIZON).split(BATCH):
            yield [part[rows] for part in rollout]


@torch.no_grad()
def evaluate(envs, policy):
    """The mean return of the likeliest actions, over each environment's first episode."""
    observation, _ = envs.reset()
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        observation, reward, terminated, truncated, _ = envs.step(policy(tensor(observation)).argmax(-1).numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def compare(networks, rollout):
    """Time an update on each optimizer. They take turns, so that other load on the machine slows both alike."""
    copies = {name: copy.deepcopy(networks) for name in ("steepest", "torch")}
    ppos = {name: make_ppo(*copies[name], on_torch=name == "torch") for name in copies}
    seconds = {name: [] for name in copies}
    for minibatch in minibatches(rollout):
        for name, ppo in ppos.items():
            start = time.perf_counter()
            update(ppo, *copies[name], minibatch)
            seconds[name].append(time.perf_counter() - start)
    ours, torchs = map(statistics.median, seconds.values())
    print(f"an update: {ours * 1e3:.2f} ms, or {torchs * 1e3:.2f} ms on torch.optim ({torchs / ours:.2f} times)")


def plot(history, title, path):
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*history, strict=True), marker="o")
    axes.set(title=title, xlabel="environment steps", ylabel=f"mean return of {EPISODES} episodes")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=30_000, help="at most so many environment steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--torch", action="store_true", help="run the same loop on torch.optim")
    parser.add_argument("--compare", action="store_true", help="afterwards, time an update on both optimizers")
    parser.add_argument("--plot", default="ppo.png")
    args = parser.parse_args(argv)
    if args.steps < ENVS * HORIZON:
        parser.error(f"--steps must be at least one rollout, {ENVS * HORIZON}; got {args.steps}")

    # By default Gymnasium resets on the step after an episode's last, which is no transition to learn from.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(args.env, ENVS, "sync", same_step, wrappers=[gym.wrappers.FlattenObservation])
    if not isinstance(envs.single_action_space, gym.spaces.Discrete):
        parser.error(f"{args.env} has the actions {envs.single_action_space}, but this policy needs discrete ones")
    test_envs = gym.make_vec(args.env, EPISODES, "sync", wrappers=[gym.wrappers.FlattenObservation])
    observation, _ = envs.reset(seed=args.seed * 100)
    test_envs.reset(seed=args.seed * 100 + ENVS)
    torch.manual_seed(args.seed)

    features = observation.shape[1]
    policy, value = network(features, int(envs.single_action_space.n), gain=0.01), network(features, 1, gain=1)
    ppo = make_ppo(policy, value, args.torch)

    history, start = [], time.perf_counter()
    for steps in (bar := tqdm(range(ENVS * HORIZON, args.steps + 1, ENVS * HORIZON), unit="rollout")):
        rollout, observation = collect(envs, observation, policy, value)
        for minibatch in minibatches(rollout):
            if update(ppo, policy, value, minibatch).stopped:  # only ever with a target_kl
                break
        history.append((steps, evaluate(test_envs, policy)))
        bar.set_postfix(mean_return=history[-1][1])
    print(f"mean return {history[-1][1]:.1f} after {steps} steps, in {time.perf_counter() - start:.1f} s")
    if (goal := gym.spec(args.env).reward_threshold) is not None:
        print(f"first reached {goal:g} at step:", next((steps for steps, mean in history if mean >= goal), "never"))

    plot(history, f"PPO on {args.env}, seed {args.seed}", args.plot)
    if args.compare:
        compare((policy, value), rollout)
    return history


if __name__ == "__main__":
    main()
