import gymnasium as gym
import pytest
import torch

from examples import ppo


def test_a_short_run_learns_to_balance(tmp_path, capsys):
    history = ppo.main(["--steps", "6144", "--compare", "--plot", str(tmp_path / "plot.png")])
    assert history[-1][1] > 150  # random actions get 22
    assert "on torch.optim" in capsys.readouterr().out
    assert (tmp_path / "plot.png").stat().st_size


def test_torchs_optimizer_makes_the_same_updates():
    weights = []
    for on_torch in (False, True):
        torch.manual_seed(0)
        policy, value = ppo.network(4, 2, gain=1), ppo.network(4, 1, gain=1)
        optimizer = ppo.make_ppo(policy, value, on_torch)
        for _ in range(5):
            ppo.update(optimizer, policy, value, (torch.randn(8, 4), torch.randint(2, (8,)), *torch.randn(3, 8)))
        weights.append([*policy.parameters(), *value.parameters()])
    torch.testing.assert_close(*weights)


class Counter(gym.Env):
    """Observes the number of steps taken, rewards each with 1, and is cut short after 2."""

    observation_space, action_space = gym.spaces.Box(0, 2, (1,)), gym.spaces.Discrete(2)

    def reset(self, **_):
        self.count = self.observation_space.low
        return self.count, {}

    def step(self, action):
        self.count = self.count + 1
        return self.count, 1.0, False, self.count[0] == 2, {}


def test_a_rollout_bootstraps_from_final_observations_and_holds_no_reset():
    envs = gym.vector.SyncVectorEnv([Counter], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    rollout, _ = ppo.collect(envs, envs.reset()[0], ppo.network(1, 2, gain=1), lambda count: 5 * count)
    observations, *_, returns = rollout
    assert observations[:4, 0].tolist() == [0, 1, 0, 1]
    assert returns[1].item() == pytest.approx(1 + 0.99 * 10)


def test_continuous_actions_are_refused(capsys):
    with pytest.raises(SystemExit):
        ppo.main(["--env", "Pendulum-v1"])
    assert "needs discrete ones" in capsys.readouterr().err
