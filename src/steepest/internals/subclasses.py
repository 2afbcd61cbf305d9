"""Of tensor subclasses, and the operations that reach them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

T = TypeVar("T", bound=torch.Tensor)
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
set_data: Any = vars(torch._C.TensorBase)["data"].__set__
no_torch_function: Any = torch._C._disabled_torch_function_impl


def without_memory(
    cls: type[T], shape: Sequence[int], strides: Sequence[int], offset: Any, dtype: torch.dtype, device: torch.device
) -> T:
    """Code that asks for its address gets an error."""
    if torch.is_inference_mode_enabled():  # it may be a view of an ordinary tensor
        with torch.inference_mode(False):
            return without_memory(cls, shape, strides, offset, dtype, device)
    tensor: T = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_foreach(func: Any) -> bool:
    has_loop = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutograd)
    return bool(func.name().startswith("aten::_foreach_") and has_loop)


def one_by_one(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A foreach operation, as torch's own loop over the tensors."""
    return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that an operation says it writes to."""
    schema = func._schema.arguments
    given = dict(zip([each.name for each in schema], args, strict=False)) | dict(kwargs)
    return _pytree.tree_leaves(
        [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    )
