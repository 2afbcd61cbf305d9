"""The tensor that stands in `p.grad` for a gradient in 8 bits."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from steepest import internals
from steepest.backends.quantized_grads import TOP
from steepest.gradients.store import Store
from steepest.internals import subclasses
from steepest.runtime import norms
from steepest.tensors import layout, pytrees

aten = torch.ops.aten


class QuantizedGrad(torch.Tensor):
    """It has the gradient's shape and dtype, and takes any operation. Its views share its store.

    What training does to a gradient has a shortcut. For anything else, the blocks in question are decoded, and if
    they are written to, encoded again.
    """

    store: Store
    unfused_because = (  # for a step that does not expect codes
        "another optimizer holds its gradient in 8 bits: delete that one, or give this one grad_dtype=torch.int8 too"
    )
    __torch_function__ = subclasses.no_torch_function

    @staticmethod
    def of(store: Store, view: torch.Tensor | None = None) -> "QuantizedGrad":
        place = (store.shape, store.strides, 0) if view is None else (view.shape, view.stride(), view.storage_offset())
        grad = subclasses.without_memory(QuantizedGrad, *place, store.dtype, store.device)
        grad.store = store
        return grad

    def codes(self) -> torch.Tensor | None:
        """If they are all of its values, each in its place."""
        store = self.store
        is_whole = store.plain is None and (self.shape, self.stride()) == (store.shape, store.strides)
        return store.codes if is_whole else None

    def within(self, memory: torch.Tensor, span: range) -> torch.Tensor:
        """The same view of plain `memory`, which has that span of the store."""
        offset = self.storage_offset() - span.start if self.numel() else 0
        return memory.as_strided(self.shape, self.stride(), memory.storage_offset() + offset)

    @classmethod
    @internals.outside_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not NotImplemented:
            return result
        if subclasses.is_foreach(func):  # so that one tensor is decoded at a time
            return subclasses.one_by_one(func, args, kwargs)
        if func.is_view:
            result = func.decompose(*args, **kwargs)  # `to` and `reshape` may copy
            return _view(func, *args, **kwargs) if result is NotImplemented else result
        if torch.Tag.inplace_view in func.tags:
            raise _refusal(func)
        return _on_values(func, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """That is how a module is cast or moved."""
        if values is not self:
            values = values.clone() if isinstance(values, QuantizedGrad) else values
            if not can_encode(values):
                raise _refusal(f"data of {values.dtype} in the layout {values.layout}")
            other = QuantizedGrad.of(self.store.replaced_by(values))
            subclasses.set_data(self, other)
            self.store = other.store

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"QuantizedGrad({self.clone()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.clone())


def _refusal(what: object) -> RuntimeError:
    return RuntimeError(f"with grad_dtype, p.grad is held in 8 bits, and cannot take {what}: use p.grad.clone()")


def _view(func: Any, grad: QuantizedGrad, *args: Any, **kwargs: Any) -> Any:
    def shown(view: torch.Tensor) -> QuantizedGrad:
        if view.dtype != grad.dtype or view.is_neg() or _end(view) > len(grad.store.whole):
            raise _refusal(func)
        return QuantizedGrad.of(grad.store, view)

    outline = torch.empty(len(grad.store.whole), dtype=grad.dtype, device="meta")
    return pytrees.mapped(
        shown, func(outline.as_strided(grad.shape, grad.stride(), grad.storage_offset()), *args, **kwargs)
    )


def _end(view: torch.Tensor) -> int:
    return int(view.storage_offset()) + layout.extent(view) // view.itemsize


def _on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    grads = [each for each in internals.pytree.tree_leaves((args, kwargs)) if isinstance(each, QuantizedGrad)]
    spans, memory = dict[Store, range](), dict[Store, torch.Tensor]()
    for store in {grad.store: None for grad in grads}:
        if func.namespace == "c10d":  # a collective does not say what it writes, and may write it later
            store.hold(store.read(store.whole))
        own = [grad for grad in grads if grad.store is store]
        spans[store] = store.span(min([int(grad.storage_offset()) for grad in own]), max(map(_end, own)))
        memory[store] = store.read(spans[store])

    real = {id(grad): grad.within(memory[grad.store], spans[grad.store]) for grad in grads}
    given = internals.pytree.tree_map(lambda each: real.get(id(each), each), (args, kwargs))
    result = func(*given[0], **given[1])
    written = [each for each in subclasses.written(func, args, kwargs) if isinstance(each, QuantizedGrad)]
    if any(real[id(grad)].shape != grad.shape for grad in written):
        raise _refusal("a result of another shape")
    for store in {grad.store: None for grad in written}:
        store.write(spans[store], memory[store])
    shown = {id(real[id(grad)]): grad for grad in written}
    return internals.pytree.tree_map(lambda each: shown.get(id(each), each), result)


def _is_coded(grad: Any) -> bool:
    """Whether it is quantized, and has each of its store's values once, in any order."""
    is_whole = isinstance(grad, QuantizedGrad) and grad.numel() == len(grad.store.whole) and layout.is_dense(grad)
    return is_whole and grad.store.plain is None


def _add(grad: Any, other: Any, alpha: float = 1) -> Any:
    if not (isinstance(grad, QuantizedGrad) and grad.codes() is not None and isinstance(other, torch.Tensor)):
        return NotImplemented
    if not (can_encode(other) and (other.shape, other.device) == (grad.shape, grad.device)):
        return NotImplemented
    grad.store.take("add", other, grad.store.whole, alpha)
    return grad


def can_encode(values: torch.Tensor) -> bool:
    is_float = values.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    return is_float and layout.is_plain(values) and values.numel() > 0 and layout.is_backed(values)


def _on_scales(func: Callable[[torch.Tensor, Any], object]) -> Callable[..., Any]:
    def shortcut(grad: Any, factor: Any) -> Any:
        if not _is_coded(grad) or getattr(factor, "ndim", 0) > 0:
            return NotImplemented
        func(grad.store.scales, factor)
        return grad

    return shortcut


def _zero(grad: Any) -> Any:
    if not _is_coded(grad):
        return NotImplemented
    grad.store.zero()
    return grad


def _copy(grad: Any, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """That is how DDP hands every rank the mean."""
    if _is_coded(grad):
        memory = torch.empty(grad.numel(), dtype=grad.dtype, device=grad.device)
        memory.as_strided(grad.shape, grad.stride()).copy_(source, non_blocking)
        grad.store.hold(memory)
        return grad
    return NotImplemented


def _norm(grad: Any, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    if not _is_coded(grad) or order != 2 or dim or keepdim:
        return NotImplemented
    with torch.no_grad():
        return norms.norm([grad.store.codes], grad.store.backend).to(dtype or grad.dtype, copy=True)


def _unscale(grads: Sequence[Any], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    for grad in grads:
        if _is_coded(grad):
            least, most = torch.aminmax(grad.store.codes)
            found_inf.masked_fill_((least < -TOP) | (most > TOP), 1)
            subclasses.UNSCALE([grad.store.scales], found_inf, factor)
        else:
            _on_values(subclasses.UNSCALE, ([grad], found_inf, factor), {})


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.add_.Tensor: _add,
    **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar), _on_scales(torch.Tensor.mul_)),
    **dict.fromkeys((aten.div_.Tensor, aten.div_.Scalar), _on_scales(torch.Tensor.div_)),
    aten.zero_.default: _zero,
    aten.copy_.default: _copy,
    aten.linalg_vector_norm.default: _norm,
    subclasses.UNSCALE: _unscale,
}
