"""Sharding and offloading free a tensor's storage and keep the tensor. A step must not touch that memory."""

import pytest
import torch

import steepest
from steepest import functional, rules

SIZE = 100


def view_at(offset, device):
    """With an offset, the address of a freed tensor is not 0."""
    return torch.ones(offset + SIZE, device=device)[offset:]


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("offset", [0, 7])
@pytest.mark.parametrize("victim", ["param", "grad", "exp_avg"])
def test_freed_memory_is_named_before_anything_is_written(backend, victim, offset, earlier_steps):
    first, param, grad, exp_avg = (view_at(offset, backend.device) for _ in range(4))
    optimizer = steepest.Adam(
        [("first", first), ("second", param)], max_grad_norm=1.0, ema_decay=0.9, backend=backend.name
    )
    optimizer.state[param].update(step=1, exp_avg=exp_avg, exp_avg_sq=torch.ones_like(param))
    first.grad, param.grad = torch.ones_like(first), grad
    for _ in range(earlier_steps):
        optimizer.step()
    before = first.clone()
    storage = {"param": param, "grad": grad, "exp_avg": exp_avg}[victim].untyped_storage()
    storage.resize_(0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"parameter 'second'.* has been freed"):
            optimizer.step()
    assert torch.equal(first, before)

    storage.resize_(4 * (offset + SIZE)).fill_(0)
    optimizer.step()
    assert (first < before).all()


def test_the_norm_and_the_functional_form_refuse_it_too(backend):
    param, grad = view_at(0, backend.device), view_at(7, backend.device)
    param.grad = grad
    grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        steepest.SGD([param], backend=backend.name).grad_norm()
    with pytest.raises(RuntimeError, match="has been freed"):
        functional.update_(rules.SGD(), param, grad, functional.init(rules.SGD(), param))
