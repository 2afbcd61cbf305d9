"""From Triton source to something that can be launched: compiled for a GPU, or interpreted on the CPU."""

import functools
import hashlib
import linecache
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

WARPS = 8

Launch = Callable[..., None]


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def _numpy_libdevice() -> types.SimpleNamespace:
    """The interpreter cannot call the GPU's math library."""
    from triton.runtime.interpreter import TensorHandle

    def wrap(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            like = max(args, key=lambda arg: arg.handle.data.size)
            return tl.tensor(TensorHandle(function(*(arg.handle.data for arg in args)), like.handle.dtype), like.type)

        return call

    functions = {"pow": np.power, "exp": np.exp, "log": np.log, "tanh": np.tanh, "atan2": np.arctan2}
    return types.SimpleNamespace(**{name: wrap(function) for name, function in functions.items()})


def _jit(source: str) -> Any:
    # Triton reads a function's source through `inspect`, which looks in the line cache before it looks for a file.
    filename = f"<steepest-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    library = _numpy_libdevice() if interpreting() else libdevice
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), {"__name__": __name__, "tl": tl, "libdevice": library}, defined)
    return triton.jit(*defined.values())


def compiled(source: str, target: Any = None) -> Any:
    """Machine code for `target`, by default the current GPU. Nothing is tuned, so nothing is tried on live tensors."""
    function = _jit(source)
    signature = dict.fromkeys(function.arg_names, "i64")
    return triton.compile(triton.compiler.ASTSource(function, signature), target=target, options={"num_warps": WARPS})


@functools.cache
def _loaded(source: str, device: torch.device) -> Any:
    return _jit(source) if interpreting() else compiled(source)


def launch_of(source: str, blocks: int, device: torch.device) -> Launch:
    """A function of the kernel's arguments and `stream`. `device` must be the current one."""
    launch: Launch = _loaded(source, device)[blocks, 1, 1]
    if not interpreting():
        return launch

    def quietly(*args: int, stream: int) -> None:
        with np.errstate(all="ignore"):  # a GPU does not warn of an inf either
            launch(*args)

    return quietly
