import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

from steepest.recipes import PPOOptimizer, gae


def networks(shared=False):
    torch.manual_seed(1)
    trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    policy = nn.Sequential(trunk, nn.Linear(8, 3))
    return policy, nn.Sequential(trunk if shared else copy.deepcopy(trunk), nn.Linear(8, 1))


def minibatch(policy, value, seed=0, size=16):
    """The arguments of `step`. The old policy is far enough for some ratios to be clipped."""
    generator = torch.Generator().manual_seed(seed)
    observations = torch.randn(size, 4, generator=generator)
    noise, advantages, returns = torch.randn(3, size, generator=generator)
    choice = Categorical(logits=policy(observations))
    return {
        "log_prob": choice.log_prob(torch.randint(3, (size,), generator=generator)),
        "old_log_prob": math.log(1 / 3) + 0.2 * noise,
        "advantages": advantages + 1,
        "values": value(observations),
        "returns": 5 * returns,
        "entropy": choice.entropy(),
    }


def policy_part(batch):
    return {key: batch[key] for key in ("log_prob", "old_log_prob", "advantages", "entropy")}


def weights(*modules):
    return [param.detach().clone() for module in modules for param in module.parameters()]


@pytest.mark.parametrize(
    ("env", "ours", "theirs"),
    [
        ("CartPole-v1", {}, {}),
        ("CartPole-v1", {"normalize_advantages": False}, {"normalize_advantage": False}),
        ("CartPole-v1", {"target_kl": 0.003}, {"target_kl": 0.003}),
        (
            "Pendulum-v1",
            {"entropy_coef": 0.3, "value_coef": 0.01, "clip_range": 0.1, "max_grad_norm": 2.0},
            {"ent_coef": 0.3, "vf_coef": 0.01, "clip_range": 0.1, "max_grad_norm": 2.0},
        ),
    ],
)
def test_losses_and_weights_match_stable_baselines3(env, ours, theirs):
    sb3 = pytest.importorskip("stable_baselines3")
    peer = sb3.PPO("MlpPolicy", env, 0.01, n_steps=64, batch_size=64, n_epochs=1, seed=0, device="cpu", **theirs)
    _, callback = peer._setup_learn(64)
    peer.collect_rollouts(peer.env, callback, peer.rollout_buffer, 64)
    (data,) = peer.rollout_buffer.get()
    actions = data.actions.long().flatten() if env == "CartPole-v1" else data.actions
    net = copy.deepcopy(peer.policy)
    ppo = PPOOptimizer(net, nn.ModuleList([net.mlp_extractor.value_net, net.value_net]), lr=0.01, **ours)

    seen = []
    for _ in range(5):
        peer.train()
        values, log_prob, entropy = net.evaluate_actions(data.observations, actions)
        stats = ppo.step(log_prob, data.old_log_prob, data.advantages, values, data.returns, entropy)
        found = [stats.policy_loss, stats.value_loss, -stats.entropy, stats.approx_kl, stats.clip_fraction]
        keys = ["policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction"]
        logged = [float(peer.logger.name_to_value[f"train/{key}"]) for key in keys]
        assert [float(number) for number in found] == pytest.approx(logged, rel=1e-4, abs=2e-6)
        assert_close(weights(net), weights(peer.policy), rtol=0, atol=1e-5)
        seen.append(stats)
    assert any(stats.clip_fraction > 0 for stats in seen)
    assert any(stats.stopped for stats in seen) == ("target_kl" in ours)


@pytest.mark.usefixtures("float64_default")
@pytest.mark.parametrize("shared", [False, True])
def test_separate_steps_each_clip_by_their_own_norm(shared):
    policy, value = networks(shared)
    ppo = PPOOptimizer(policy, value, 0.01, 0.03, entropy_coef=0.1, value_coef=0.2, max_grad_norm=0.1, eps=0.01)
    actor, critic = networks(shared)
    own = (critic[1] if shared else critic).parameters()
    adam = torch.optim.Adam([{"params": actor.parameters()}, {"params": own, "lr": 0.03}], 0.01, eps=0.01)

    def descend(network, loss):
        adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        adam.step()

    for seed in range(3):
        ppo.step_policy(**policy_part(minibatch(policy, value, seed)))
        batch = minibatch(policy, value, seed)
        stats = ppo.step_value(batch["values"], batch["returns"])

        batch = minibatch(actor, critic, seed)
        ratio = (batch["log_prob"] - batch["old_log_prob"]).exp()
        gain = (batch["advantages"] - batch["advantages"].mean()) / (batch["advantages"].std() + 1e-8)
        surrogate = gain * torch.where(gain > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
        descend(actor, -surrogate.mean() - 0.1 * batch["entropy"].mean())
        batch = minibatch(actor, critic, seed)
        error = nn.functional.mse_loss(batch["values"][:, 0], batch["returns"])
        descend(critic, 0.2 * error)
        assert_close(stats.value_loss, error)
    assert_close(weights(policy, value), weights(actor, critic), rtol=0, atol=1e-12)


def test_a_shared_trunk_is_stepped_once_at_the_policys_rate():
    policy, value = networks(shared=True)
    parts = policy[0], policy[1], value[1]
    before = [weights(part)[0] for part in parts]
    PPOOptimizer(policy, value, lr=0.01, value_lr=0.05, eps=1e-12).step(**minibatch(policy, value))
    for part, old, rate in zip(parts, before, (0.01, 0.01, 0.05), strict=True):  # Adam's first step is its rate
        assert_close((weights(part)[0] - old).abs(), torch.full_like(old, rate))


def test_stale_gradients_are_not_stepped_and_none_are_left():
    policy, value = networks()
    ppo, before = PPOOptimizer(policy, value), weights(value)
    value(torch.ones(4)).sum().backward()
    ppo.step_policy(**policy_part(minibatch(policy, value)))
    assert_close(weights(value), before, rtol=0, atol=0)
    assert all(param.grad is None for param in [*policy.parameters(), *value.parameters()])


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize(("factor", "stopped"), [(1.49, False), (1.51, True)])
def test_nothing_is_updated_past_one_and_a_half_target_kl(factor, stopped, joint):
    policy, value = networks()
    batch, before = minibatch(policy, value), weights(policy, value)
    batch["old_log_prob"] = batch["log_prob"] - 0.5
    kl = math.exp(0.5) - 1 - 0.5
    ppo = PPOOptimizer(policy, value, target_kl=kl / factor)
    stats = ppo.step(**batch) if joint else ppo.step_policy(**policy_part(batch))
    assert stats.approx_kl.item() == pytest.approx(kl, rel=1e-5)
    assert stats.stopped == stopped
    assert all(map(torch.equal, weights(policy, value), before)) == stopped


def test_stats_are_detached_numbers_and_log_prob_estimates_a_missing_entropy():
    policy, value = networks()
    batch = minibatch(policy, value) | {"entropy": None}
    stats = PPOOptimizer(policy, value, entropy_coef=0.1).step(**batch)
    assert all(number.shape == () and not number.requires_grad for number in vars(stats).values())
    assert_close(stats.entropy, -batch["log_prob"].mean())


def test_no_gradient_flows_into_the_targets():
    policy, value = networks()
    batch = minibatch(policy, value)
    targets = [batch[key].requires_grad_() for key in ("old_log_prob", "advantages", "returns")]
    PPOOptimizer(policy, value).step(**batch)
    assert all(target.grad is None for target in targets)


def test_a_minibatch_of_one_sample_is_not_normalized():
    policy, value = networks()
    batch = minibatch(policy, value, size=1)
    batch |= {"old_log_prob": batch["log_prob"], "values": batch["values"].squeeze()}
    stats = PPOOptimizer(policy, value).step(**batch)
    assert_close(stats.policy_loss, -batch["advantages"][0])
    assert all(weight.isfinite().all() for weight in weights(policy, value))


@pytest.mark.parametrize("column", ["log_prob", "old_log_prob", "advantages", "values", "returns", "entropy"])
def test_a_column_is_never_broadcast_against_a_row(column):
    results = []
    for columns in ((), (column,)):
        policy, value = networks()
        batch = {key: x.view((16, 1) if key in columns else (16,)) for key, x in minibatch(policy, value).items()}
        results.append(vars(PPOOptimizer(policy, value).step(**batch)))
    assert_close(*results)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("returns", lambda x: x[:1], r"values has the shape \(16, 1\) but returns has \(1,\)"),
        ("returns", lambda x: x.view(4, 4), "one number a sample"),
        ("log_prob", lambda x: x[:, None].expand(16, 2), r"log_prob has the shape \(16, 2\)"),
        ("entropy", lambda x: x[:, None].expand(16, 2), r"entropy has \(16, 2\)"),
        ("log_prob", lambda x: x[:0], "log_prob is empty"),
        ("advantages", lambda x: x.numpy(), "advantages must be a tensor"),
        *((key, torch.detach, f"{key} has no gradient") for key in ("log_prob", "values", "entropy")),
    ],
)
def test_a_faulty_minibatch_is_named(key, change, message):
    policy, value = networks()
    batch = minibatch(policy, value)
    with pytest.raises((ValueError, TypeError), match=message):
        PPOOptimizer(policy, value, entropy_coef=0.1).step(**batch | {key: change(batch[key])})


@pytest.mark.parametrize("name", ["lr", "value_lr", "clip_range", "entropy_coef", "value_coef", "target_kl", "eps"])
@pytest.mark.parametrize("number", [-1.0, math.nan])
def test_a_setting_out_of_range_is_named(name, number):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        PPOOptimizer(*networks(), **{name: number})


def test_a_value_rate_without_parameters_of_its_own_is_an_error():
    policy, _ = networks()
    with pytest.raises(ValueError, match="value_lr would have no effect"):
        PPOOptimizer(policy, policy, value_lr=0.1)


def test_further_options_reach_the_optimizer():
    policy, value = networks()
    ppo, batch, before = PPOOptimizer(policy, value, skip_nonfinite=True), minibatch(policy, value), weights(policy)
    ppo.step(**batch | {"returns": batch["returns"] * math.inf})
    assert ppo.optimizer.last_step.skipped
    assert_close(weights(policy), before, rtol=0, atol=0)


def test_a_resumed_run_matches_one_that_never_stopped():
    def start():
        policy, value = networks(shared=True)
        ppo = PPOOptimizer(policy, value, lr=0.01, value_lr=0.02)
        return policy, value, ppo, torch.optim.lr_scheduler.LambdaLR(ppo.optimizer, lambda step: 1 - step / 10)

    def train(parts, seeds):
        policy, value, ppo, scheduler = parts
        for seed in seeds:
            ppo.step(**minibatch(policy, value, seed))
            ppo.clip_range *= np.float64(0.8)
            scheduler.step()

    whole, resumed, file = start(), start(), io.BytesIO()
    train(whole, range(3))
    torch.save([part.state_dict() for part in whole], file)
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    for parts in (whole, resumed):
        train(parts, range(3, 6))
    assert_close(weights(*resumed[:2]), weights(*whole[:2]), rtol=0, atol=0)
    with pytest.raises(ValueError, match="not the checkpoint of a PPOOptimizer"):
        resumed[2].load_state_dict(whole[2].optimizer.state_dict())


@pytest.mark.parametrize(("terminated", "truncated", "expected"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
def test_only_a_truncated_episode_is_bootstrapped_and_nothing_crosses_the_reset(terminated, truncated, expected):
    rewards, values, next_values = torch.tensor([[1.0, math.nan], [3.0, 0.0], [10.0, 0.0]])
    flags = torch.tensor([terminated, 0]), torch.tensor([truncated, 0])
    advantages, returns = gae(rewards, values, next_values, *flags, gamma=0.9)
    assert (advantages[0].item(), returns[0].item()) == pytest.approx((expected - 3, expected))


@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_advantages_are_discounted_sums_of_errors_within_each_episode(lam):
    rewards, values, next_values = torch.randn(3, 12, 4, dtype=torch.float64)
    terminated, truncated = torch.rand(2, 12, 4) < 0.15
    errors = rewards + 0.9 * next_values * ~terminated - values
    expected = torch.zeros_like(errors)
    for time, env in np.ndindex(12, 4):
        for later in range(time, 12):
            expected[time, env] += (0.9 * lam) ** (later - time) * errors[later, env]
            if terminated[later, env] or truncated[later, env]:
                break
    advantages, returns = gae(rewards, values[..., None].requires_grad_(), next_values, terminated, truncated, 0.9, lam)
    assert_close((advantages, returns), (expected, expected + values))
    assert not returns.requires_grad


def test_gae_names_what_does_not_fit():
    zeros = torch.zeros(3, 2)
    with pytest.raises(ValueError, match=r"next_values has \(2,\)"):
        gae(zeros, zeros, zeros[0], zeros, zeros)
    with pytest.raises(ValueError, match="gamma must be between 0 and 1"):
        gae(zeros, zeros, zeros, zeros, zeros, gamma=99)


def policy_step(log_ratios, advantages, dtype=torch.float32, **options):
    """One step of a policy whose weights are its log-probabilities. The move, at a rate of 0.1, and the statistics."""
    policy, value = nn.ParameterList([torch.zeros(len(log_ratios), dtype=dtype)]), nn.Linear(1, 1)
    ppo = PPOOptimizer(policy, value, lr=0.1, **options)
    old_log_prob, advantages = -torch.tensor(log_ratios, dtype=dtype), torch.tensor(advantages, dtype=dtype)
    values = value(torch.ones(len(log_ratios), 1)).to(dtype)
    stats = ppo.step(policy[0] * 1, old_log_prob, advantages, values, torch.full_like(advantages, 1000))
    assert all(tensor.isfinite().all() for tensor in [*weights(policy, value), *vars(stats).values()])
    return policy[0].tolist(), stats


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("log_ratio", [12.0, 100.0, 1e4, math.inf])
def test_a_clipped_sample_has_no_gradient_however_large_its_ratio(log_ratio, dtype):
    moves, stats = policy_step([log_ratio, 0.0], [1.0, -1.0], dtype, normalize_advantages=False, max_grad_norm=None)
    assert moves == [0, pytest.approx(-0.1, rel=0.01)]
    assert stats.policy_loss.item() == pytest.approx(-(1.2 - 1) / 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_bad_action_with_a_huge_ratio_is_still_pushed_down(dtype):
    moves, _ = policy_step([100.0, 100.0], [-1.0, 0.0], dtype, normalize_advantages=False)
    assert moves == [pytest.approx(-0.1, rel=0.02), 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_constant_16_bit_advantages_move_no_policy(dtype):
    assert policy_step([0.1, 0.0, -0.1], [3.0] * 3, dtype)[0] == [0, 0, 0]
