import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from steepest.recipes import gradient_penalty, r1_penalty

pytestmark = pytest.mark.usefixtures("float64_default")
both_penalties = pytest.mark.parametrize(
    "penalty", [gradient_penalty, lambda critic, real, fake: r1_penalty(critic, fake)], ids=["gp", "r1"]
)


@pytest.mark.parametrize("shape", [(12,), (3, 2, 2)], ids=["vectors", "images"])
def test_a_linear_critic_has_the_closed_forms(shape):
    critic = nn.Sequential(nn.Flatten(), nn.Linear(12, 1))
    weight = critic[1].weight
    real, fake = torch.randn(2, 5, *shape)
    for actual, expected in [
        (gradient_penalty(critic, real, fake), (weight.norm() - 1) ** 2),
        (r1_penalty(critic, real), weight.norm() ** 2),
    ]:
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.autograd.grad(actual, weight), torch.autograd.grad(expected, weight))


def test_the_scores_of_patches_are_summed():
    critic = nn.Conv2d(3, 1, kernel_size=2, stride=2)
    real, fake = torch.randn(2, 5, 3, 4, 4)
    norm = 2 * critic.weight.norm()  # four patches that do not overlap
    torch.testing.assert_close(gradient_penalty(critic, real, fake), (norm - 1) ** 2)
    torch.testing.assert_close(r1_penalty(critic, real), norm**2)


def test_each_sample_has_its_own_norm_and_condition():
    def critic(samples, slopes):
        return samples * slopes

    samples, slopes = torch.randn(2), torch.tensor([1.0, 3.0])
    assert gradient_penalty(critic, samples, -samples, slopes) == (0 + 4) / 2
    assert r1_penalty(critic, samples, slopes) == (1 + 9) / 2


def test_the_points_are_uniform_on_the_line_between_the_samples():
    seen = []

    def critic(samples):
        seen.append(samples.detach())
        return samples.sum(1)

    gradient_penalty(critic, torch.zeros(4000, 2), torch.ones(4000, 2))
    (points,) = seen
    assert torch.equal(points[:, 0], points[:, 1])
    torch.testing.assert_close(points[:, 0].sort().values, torch.linspace(0, 1, 4000), atol=0.03, rtol=0)


@both_penalties
def test_a_zero_input_gradient_gives_finite_weight_gradients(penalty):
    critic = nn.Linear(3, 1)
    nn.init.zeros_(critic.weight)
    penalty(critic, *torch.randn(2, 5, 3)).backward()
    assert critic.weight.grad.isfinite().all()


@both_penalties
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_gradient_reaches_only_the_critic(penalty, mode):
    generator, critic, real = nn.Linear(2, 3), nn.Linear(3, 1), torch.randn(5, 3)
    fake = generator(torch.randn(5, 2))
    with mode():
        value = penalty(critic, real, fake)
    value.backward()
    assert critic.weight.grad.any()
    assert generator.weight.grad is None
    assert not real.requires_grad


@both_penalties
def test_attention_has_a_second_derivative(penalty):
    real, fake = torch.randn(2, 2, 1, 3, 4)

    def value(weight):
        torch.manual_seed(0)
        return penalty(lambda x: nn.functional.scaled_dot_product_attention(x @ weight, x, x), real, fake)

    assert torch.autograd.gradcheck(value, torch.randn(4, 4, requires_grad=True))


def test_float16_gradients_do_not_overflow_when_squared():
    assert r1_penalty(lambda x: 1000 * x, torch.ones(2, 1, dtype=torch.float16)) == 1e6


def test_batches_of_two_shapes_are_an_error():
    with pytest.raises(ValueError, match=r"\(5, 3\) and \(1, 3\)"):
        gradient_penalty(nn.Linear(3, 1), torch.randn(5, 3), torch.randn(1, 3))


def test_a_weight_normed_critic_gets_the_true_gradient_of_its_penalty():
    layers = [torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 3)) for _ in range(2)]
    critic = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1]).double()
    real = torch.randn(4, 3, dtype=torch.float64)
    weights = [param for name, param in critic.named_parameters() if "weight" in name]
    assert torch.autograd.gradcheck(lambda *_: r1_penalty(critic, real), weights)


class Doubled(torch.autograd.Function):
    """It saves its tensor outside any torch function, and is the first to ask for one in the backward pass."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


BLOCKS = {
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "dropout": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
}


@both_penalties
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("depth", [1, 2], ids=["checkpoint", "nested"])
def test_activation_checkpointing_changes_no_gradient(penalty, block, depth):
    layer, (real, fake) = BLOCKS[block](), torch.randn(2, 5, 3, 4)

    def critic(x, depth):
        return checkpoint(critic, x, depth - 1, use_reentrant=False) if depth else Doubled.apply(layer(x))

    def gradients(depth):
        torch.manual_seed(0)
        loss = critic(real, depth).mean() + penalty(lambda x: critic(x, depth), real, fake)
        return torch.autograd.grad(loss, list(layer.parameters()))

    torch.testing.assert_close(gradients(depth), gradients(0))
