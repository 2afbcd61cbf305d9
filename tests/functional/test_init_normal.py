"""Reproducible first weights."""

import numpy as np
import pytest
import torch

from steepest import init_normal_


def filled(params, seed=0, **options):
    init_normal_(params, seed, **options)
    return params


def test_values_are_normal_and_differ_by_seed_and_tensor():
    first, second = filled([torch.empty(1100, 1000), torch.empty(1100, 1000)], std=0.5)
    assert abs(first.mean()) < 0.002
    assert abs(first.std() - 0.5) < 0.002
    assert abs((first.abs() < 0.5).float().mean() - 0.6827) < 0.002
    assert abs((first * second).mean()) < 0.001
    assert not torch.equal(filled(torch.empty(9), 1), filled(torch.empty(9), 2))


def test_values_do_not_depend_on_threads_layout_or_kind_of_array():
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(filled(torch.empty(300, 400)))
    finally:
        torch.set_num_threads(threads)
    results += [filled(torch.empty(400, 300).T), torch.from_numpy(filled(np.empty((300, 400)))).float()]
    assert all(torch.equal(result, results[0]) for result in results)


def test_tied_weights_are_filled_once_and_the_global_generator_is_left_alone():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    before, tied = torch.get_rng_state(), torch.empty(4, 4)
    expected = filled([torch.empty(4, 4), torch.empty(4), torch.empty(4)])
    torch.testing.assert_close(list(filled(model).parameters()), expected)
    torch.testing.assert_close(filled([tied, torch.empty(4), tied.T, torch.empty(4)])[::3], expected[::2])
    assert torch.equal(torch.get_rng_state(), before)


def test_empty_and_0d_tensors_are_taken():
    assert filled([torch.empty(0, 3), torch.empty(3, 0), torch.zeros(())])[2] != 0


@pytest.mark.parametrize("wrong", [torch.zeros(2).long(), torch.zeros(2, device="meta"), torch.zeros(1).expand(2)])
def test_a_leaf_that_cannot_be_filled_is_refused_before_any_write(wrong):
    first = torch.zeros(2)
    with pytest.raises((TypeError, ValueError), match=r"params\[1\]"):
        init_normal_([first, wrong], 0)
    assert not first.any()
