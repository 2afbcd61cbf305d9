import copy

import pytest
import torch
from torch import nn

from steepest.recipes import GANOptimizer

pytestmark = pytest.mark.usefixtures("float64_default")

LOSSES = {
    "wasserstein": (lambda real, fake: fake.mean() - real.mean(), lambda fake: -fake.mean()),
    "hinge": (lambda real, fake: ((1 - real).clamp(0) + (1 + fake).clamp(0)).mean(), lambda fake: -fake.mean()),
    "logistic": (
        lambda real, fake: -(real.sigmoid().log() + (1 - fake.sigmoid()).log()).mean(),
        lambda fake: -fake.sigmoid().log().mean(),
    ),
}


class Network(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 8), nn.Linear(8, outputs, bias=False)

    def forward(self, inputs, condition=0):
        return 4 * self.last((self.first(inputs) + condition).tanh())  # scores on both sides of the hinge


def make_networks():
    return nn.ModuleList([Network(2, 3), Network(3, 1)])


def make_batch():
    return torch.randn(6, 3), torch.randn(6, 2)


def reference_penalty(name, discriminator, real, fake, condition):
    if name is None:
        return torch.zeros(())
    points = real + torch.rand(6, 1) * (fake - real) if name == "gp" else real
    grads = torch.func.grad(lambda points: discriminator(points, condition).sum())(points)
    return ((grads.norm(dim=1) - 1) ** 2).mean() if name == "gp" else (grads**2).sum(1).mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("penalty", "weight"), [("gp", 10), ("r1", 5), (None, 0)])
@pytest.mark.parametrize("d_steps", [1, 3])
def test_matches_the_loop_written_out_with_torch(loss, penalty, weight, d_steps):
    networks = make_networks()
    gan = GANOptimizer(*networks, g_lr=0.01, d_lr=0.04, loss=loss, penalty=penalty, d_steps=d_steps)
    generator, discriminator = peers = copy.deepcopy(networks)
    g_optimizer = torch.optim.Adam(generator.parameters(), 0.01, (0.0, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), 0.04, (0.0, 0.999))
    d_loss_of, g_loss_of = LOSSES[loss]
    for step in range(1, 8):
        (real, noise), condition = make_batch(), torch.randn(6, 1)
        with torch.random.fork_rng(devices=[]):
            stats = gan.step(real, noise, condition)
        fake = generator(noise, condition).detach()
        d_loss = d_loss_of(discriminator(real, condition), discriminator(fake, condition))
        term = reference_penalty(penalty, discriminator, real, fake, condition)
        descend(d_optimizer, d_loss + weight * term)
        g_loss = None
        if step % d_steps == 0:
            g_loss = g_loss_of(discriminator(generator(noise, condition), condition))
            descend(g_optimizer, g_loss)
        torch.testing.assert_close(tuple(stats), (d_loss, term, g_loss))
        assert not any(value.requires_grad for value in stats if value is not None)
    torch.testing.assert_close(networks.state_dict(), peers.state_dict())


def test_losses_of_ones_own_step_one_network_and_leave_no_gradient():
    generator, discriminator = networks = make_networks()
    gan = GANOptimizer(*networks, d_steps=2)

    def assert_steps_only(network, step, *arguments):
        before = {param: param.clone() for param in networks.parameters()}
        step(*arguments)
        assert {param for param, old in before.items() if not param.equal(old)} == set(network.parameters())
        assert all(param.grad is None for param in networks.parameters())

    real, noise = make_batch()
    fake = generator(noise)  # never detached, and used in three losses
    for _ in range(2):
        assert not gan.generator_due
        assert_steps_only(discriminator, gan.step_discriminator, discriminator(fake).square().mean(), real, fake)
    assert gan.generator_due
    assert_steps_only(generator, gan.step_generator, discriminator(fake).mean())
    assert not gan.generator_due


def test_stale_gradients_and_frozen_weights_stay_out_of_the_step():
    clean = make_networks()
    clean[1].first.requires_grad_(False)
    stale = copy.deepcopy(clean)
    for param in stale.parameters():
        param.grad = torch.full_like(param, torch.nan)
    batch = make_batch()
    for networks in (clean, stale):
        GANOptimizer(*networks, penalty="r1").step(*batch)
    torch.testing.assert_close(stale.state_dict(), clean.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("penalty", "samples"), [("gp", 0), ("gp", 1), ("r1", 0)])
def test_a_penalty_without_its_samples_is_an_error(penalty, samples):
    generator, discriminator = make_networks()
    gan, (real, _) = GANOptimizer(generator, discriminator, penalty=penalty), make_batch()
    with pytest.raises(ValueError, match="needs its samples"):
        gan.step_discriminator(discriminator(real).mean(), *[real] * samples)
    assert not gan.generator_due


def test_a_discriminator_with_attention_trains():
    attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    gan = GANOptimizer(nn.Linear(2, 8), nn.Sequential(attention, nn.Linear(8, 1)), spectral_norm=True)
    for _ in range(2):
        assert torch.stack(gan.step(torch.randn(6, 3, 8), torch.randn(6, 3, 2))).isfinite().all()


def test_the_average_is_of_the_generators_weights_and_not_its_buffers():
    generator = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    gan = GANOptimizer(generator, Network(3, 1), g_lr=0.1, d_steps=2, ema_decay=0.75, ema_warmup=False)
    average = generator[0].weight.detach().clone()
    for _ in range(6):
        if gan.step(*make_batch()).g_loss is not None:
            average = 0.75 * average + 0.25 * generator[0].weight.detach()
    running_mean = generator[1].running_mean.clone()
    with gan.generator_optimizer.ema_weights():
        torch.testing.assert_close(generator[0].weight, average)
        assert torch.equal(generator[1].running_mean, running_mean)
    assert gan.discriminator_optimizer.param_groups[0]["ema_decay"] is None


def test_options_reach_both_optimizers():
    gan = GANOptimizer(*make_networks(), max_grad_norm=1e-6)
    gan.step(*make_batch())
    assert gan.generator_optimizer.last_step.clipped
    assert gan.discriminator_optimizer.last_step.clipped


@pytest.mark.parametrize(
    "bad", [{"loss": "wgan"}, {"penalty": "r2"}, {"penalty_weight": -1}, {"d_steps": 0}, {"d_steps": 1.5}], ids=str
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        GANOptimizer(*make_networks(), **bad)


def test_resuming_inside_a_cycle_matches_a_run_that_never_stopped(tmp_path):
    def start():
        networks = make_networks()
        return networks, GANOptimizer(*networks, spectral_norm=True, d_steps=3, ema_decay=0.9)

    def finish(networks, gan):
        torch.manual_seed(1)
        for _ in range(5):
            gan.step(*make_batch())
        with gan.generator_optimizer.ema_weights():
            averaged = copy.deepcopy(networks.state_dict())
        return networks.state_dict(), averaged

    whole, resumed = start(), start()
    for _ in range(4):
        whole[1].step(*make_batch())
    torch.save([part.state_dict() for part in whole], tmp_path / "checkpoint.pt")
    for part, saved in zip(resumed, torch.load(tmp_path / "checkpoint.pt", weights_only=True), strict=True):
        part.load_state_dict(saved)
    torch.testing.assert_close(finish(*resumed), finish(*whole), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    other = GANOptimizer(Network(2, 3), Network(3, 2), g_lr=0.5)
    other.step(*make_batch())
    gan = GANOptimizer(*make_networks())
    with pytest.raises(ValueError, match="shape"):
        gan.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="has the keys"):
        gan.load_state_dict(other.generator_optimizer.state_dict())
    assert gan.generator_optimizer.lr == 1e-4
    assert not any(gan.generator_optimizer.state.values())
