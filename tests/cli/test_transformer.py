import torch

from steepest.cli.transformer import Transformer


def test_a_prediction_sees_the_past_and_not_the_future():
    model = Transformer(vocabulary=5, context=8, width=16, depth=2)
    first, second = model(torch.tensor([[0, 1, 2, 3, 4], [0, 1, 4, 3, 4]]))
    torch.testing.assert_close(first[:2], second[:2])
    assert (first[3:] - second[3:]).abs().amax(-1).min() > 1e-4
