"""Whatever happens to a table between steps, each way of stepping it follows."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import steepest
from steepest.runtime import sparse as engine
from tests.compact import assert_identical, snapshot
from tests.sparse.support import lookups, table, train

pytestmark = pytest.mark.filterwarnings("ignore:.*lazy=True is the fast way")
every_way = pytest.mark.parametrize("options", [{}, {"rowwise": True}, {"weight_decay": 0.1}], ids=str)
CHANGES = {
    "weights move": lambda optimizer, param: setattr(param, "data", param.data.clone()),
    "weights are transposed": lambda optimizer, param: setattr(param, "data", param.data.T.contiguous().T),
    "weights are shared": lambda optimizer, param: param.data.share_memory_(),
    "state moves": lambda optimizer, param: optimizer.state[param].update(sum=optimizer.state[param]["sum"].clone()),
    "state is loaded": lambda optimizer, param: optimizer.load_state_dict(optimizer.state_dict()),
}


@every_way
@pytest.mark.parametrize("change", CHANGES)
def test_tensors_that_move_are_followed(change, options, backend):
    params = [table(device=backend.device) for _ in range(2)]
    moving, still = (steepest.Adagrad([param], backend=backend.name, **options) for param in params)
    for step in range(3):
        train(moving, [step])
        CHANGES[change](moving, params[0])
    train(still, range(3))
    assert_close(snapshot(moving), snapshot(still), rtol=1e-12, atol=1e-12)


def test_the_function_steps_the_table_that_it_is_given():
    rule, tables = steepest.rules.SGD(lr=1.0), [table().detach() for _ in range(2)]
    state = steepest.functional.init(rule, tables[0])
    for each in tables:
        steepest.functional.update_(rule, each, lookups(each, 0), state)
    assert_close(tables, [table() - lookups(tables[0], 0).to_dense()] * 2)


def test_its_dense_copy_goes_with_the_table():
    rule, param = steepest.rules.SGD(momentum=0.9), table().detach()
    before = {id(each) for each in gc.get_objects() if type(each) is engine._DenseCopy}
    steepest.functional.update_(rule, param, lookups(param, 0), steepest.functional.init(rule, param))
    copies = [
        weakref.ref(each) for each in gc.get_objects() if type(each) is engine._DenseCopy and id(each) not in before
    ]
    del param
    gc.collect()
    assert [copy() for copy in copies] in ([], [None])


@every_way
@pytest.mark.parametrize("name", ["llvm", "torch"])
def test_the_default_device_does_not_matter(name, options):
    optimizers = [steepest.Adagrad([table()], backend=name, **options) for _ in range(2)]
    train(optimizers[0], range(1))
    (param,) = optimizers[1].param_groups[0]["params"]
    param.grad = lookups(param, 0)
    with torch.device("meta"):
        optimizers[1].step()
    assert_identical(*map(snapshot, optimizers))


@pytest.mark.parametrize("part", ["_indices", "_values"])
def test_a_gradient_whose_memory_was_freed_is_an_error(part):
    optimizer = steepest.SparseAdam([param := table()])
    train(optimizer, range(1))
    getattr(param.grad, part)().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"gradient of parameter 0.*has been freed"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:steepest steps .* not plain memory")
def test_fake_tensors_get_their_state():
    with FakeTensorMode():
        layer = torch.nn.Embedding(9, 3, sparse=True)
        layer(torch.tensor([1])).sum().backward()
        optimizer = steepest.SGD(layer, momentum=0.9)
        optimizer.step()
    assert optimizer.state[layer.weight]["momentum_buffer"].shape == (9, 3)


def test_a_subclass_of_sgd_that_needs_all_rows_gets_them():
    @dataclass(frozen=True)
    class Normalized(steepest.rules.SGD):
        def update(self, param, grad, state, step):
            return super().update(param, grad / steepest.ops.norm(grad), state, step)

    train(steepest.Optimizer([param := table()], Normalized(lr=1.0)), [0])
    grad = lookups(param, 0).to_dense()
    assert_close(param, table() - grad / grad.norm())
