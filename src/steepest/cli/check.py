"""Step every optimizer and storage format on this machine, and compare with the torch back end on the CPU."""

import importlib.metadata
import importlib.util
import platform
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import llvmlite
import numpy as np
import torch
from tqdm import tqdm

from steepest.backends.llvm.target import host
from steepest.cli import devices
from steepest.cli.tables import table
from steepest.optim.optimizer import Optimizer
from steepest.optim.registry import OPTIMIZERS
from steepest.runtime import probe
from steepest.tensors.devices import widest_float

_STEPS = 3
_SHAPES = ((259, 259), (3, 3))  # several chunks of any kernel, a partial one, and one that is less than a vector
_MATRICES = ((65, 65), (3, 3))  # quicker to decompose
_EVERY_OPTION = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.5}
_EXACT, _ROUNDED = 1e-3, 0.02  # of the update's norm. A last place may tip a rounding, and Lion's or Rprop's sign


class Case(NamedTuple):
    label: str
    optimizer: str
    options: dict[str, Any]
    dtype: torch.dtype = torch.float32
    tolerance: float = _EXACT
    shapes: tuple[tuple[int, ...], ...] = _SHAPES
    is_transposed: bool = False


def _cases(device: torch.device) -> Iterator[Case]:
    for name in OPTIMIZERS:
        options = _EVERY_OPTION | {"SGD": {"momentum": 0.9}, "Prodigy": {"d0": 1.0}}.get(name, {})
        if name in ("Muon", "NorMuon", "SOAP"):  # a device may multiply in fewer bits, and has its own decompositions
            yield Case(name, name, options, tolerance=0.1, shapes=_MATRICES)
        else:
            yield Case(name, name, options)
    for state in ("bfloat16", "int8", "int4"):
        yield Case(f"{state} state", "AdamW", {"state_dtype": state}, tolerance=_ROUNDED)
    for dtype, rounding in [(torch.bfloat16, "stochastic"), (torch.bfloat16, "nearest"), (torch.float16, "stochastic")]:
        yield Case(f"{str(dtype).removeprefix('torch.')}, {rounding}", "AdamW", {"rounding": rounding}, dtype, _ROUNDED)
    yield Case("bfloat16, compensated", "AdamW", {"rounding": "compensated"}, torch.bfloat16, _ROUNDED)
    least = {"state_dtype": "int4", "max_grad_norm": 1.0, "clip_by": "tensor"}
    yield Case("bfloat16, int4 state, transposed", "AdamW", least, torch.bfloat16, _ROUNDED, is_transposed=True)
    if widest_float(device) == torch.float64:
        yield Case("float64", "AdamW", {}, torch.float64, 1e-9)
    if device.type in ("cpu", "cuda"):
        yield Case("sparse gradients", "AdamW", {"lazy": True})


def _update(case: Case, device: torch.device, backend: str) -> tuple[torch.Tensor, Optimizer]:
    """How far the weights and their average have moved."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...], scale: float) -> torch.Tensor:
        values = (scale * torch.randn(shape, generator=generator)).to(device, case.dtype)
        return values.mT if case.is_transposed else values

    def weights() -> torch.Tensor:
        return torch.cat([param.to("cpu").double().flatten() for param in params])

    params = [drawn(shape, 0.1) for shape in case.shapes]
    start, optimizer = weights(), OPTIMIZERS[case.optimizer](params, lr=0.1, backend=backend, **case.options)
    for step in range(_STEPS):
        for param, shape in zip(params, case.shapes, strict=True):
            param.grad = drawn(shape, 1.0)
            if case.options.get("lazy"):
                param.grad[step::3] = 0
                param.grad = param.grad.to_sparse(1)
        optimizer.step()
    if "ema_decay" not in case.options:
        return weights() - start, optimizer
    last = weights()
    with optimizer.ema_weights():
        return torch.cat([last - start, weights() - start]), optimizer


def _row(case: Case, device: torch.device) -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "steepest steps")  # the report says so
            found, optimizer = _update(case, device, "auto")
            expected, _ = _update(case, torch.device("cpu"), "torch")
    except Exception as error:  # whatever it is, it belongs in the report
        return [case.label, "", "", f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"]
    (backend, reason, *_), *_ = optimizer._stepper.routes().values()
    error_norm = ((found - expected).norm() / expected.norm()).item()
    verdict = "ok" if error_norm <= case.tolerance and reason != probe.DISAGREED else "FAILED"
    return [case.label, backend, f"{error_norm:.0e}", f"{verdict}: not fused, because {reason}" if reason else verdict]


def _machine(device: torch.device) -> list[str]:
    modules = {"torch": torch, "llvmlite": llvmlite, "numpy": np}
    versions = [f"{name} {module.__version__}" for name, module in modules.items()]
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        versions.append(f"triton {importlib.import_module('triton').__version__}")
    return [
        f"steepest {_version()}, Python {platform.python_version()}, {', '.join(versions)}",
        f"{platform.platform()}; {host().triple}, {host().cpu}, vectors of {8 * host().vector_bytes} bits",
        f"Device: {devices.describe(device)}",
    ]


def _version() -> str:
    return next((each.version for each in importlib.metadata.distributions(name="steepest")), "(not installed)")


def run(device: torch.device) -> tuple[str, bool]:
    """The report, and whether all agreed."""
    rows = [_row(case, device) for case in tqdm(list(_cases(device)), desc="checking", leave=False, disable=None)]
    failed = [label for label, *_, verdict in rows if not verdict.startswith("ok")]
    rows.insert(0, ["", "back end", "error", ""])
    lines = table([row[:-1] for row in rows]).splitlines()
    lines = [f"{line}   {row[-1]}".rstrip() for line, row in zip(lines, rows, strict=True)]
    summary = (
        f"{len(failed)} of {len(rows) - 1} FAILED: {'; '.join(failed)}" if failed else f"All {len(rows) - 1} agree."
    )
    return "\n".join([*_machine(device), "", *lines, "", summary]), not failed
