"""Time each optimizer's step on this machine, against torch's default, torch's fastest and a plain copy."""

import functools
import inspect
import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from steepest.cli import baselines, cases, devices
from steepest.cli.cases import Case, Model
from steepest.cli.tables import table
from steepest.optim.optimizer import Optimizer
from steepest.optim.registry import create

Tensors = list[torch.Tensor]
_BITSANDBYTES = "bitsandbytes"


@dataclass(frozen=True)
class Result:
    """Times are medians, and a speed-up is the median of the ratios within each round."""

    label: str
    model: str
    tensors: int
    parameters: int
    steepest_ms: float
    torch_default_ms: float
    torch_fastest_ms: float
    torch_fastest: str  # "fused", "foreach" or "default"
    speedup_over_default: float
    speedup_over_fastest: float
    bytes_moved: int
    steepest_gb_per_s: float
    copy_gb_per_s: float
    share_of_copy: float
    bitsandbytes_ms: float | None  # of its AdamW8bit, beside int8 state


class _Contender(NamedTuple):
    step: baselines.Step
    params: Tensors
    groups: Sequence[dict[str, Any]] = ()

    def seconds(self, grads: Sequence[torch.Tensor | None], device: torch.device, decay: float = 1.0) -> float:
        for group in self.groups if decay != 1 else ():
            group["lr"] *= decay
        # Newly allocated, as after zero_grad() and backward(); torch's clipping also overwrites them.
        for param, grad in zip(self.params, grads, strict=False):
            param.grad = None if grad is None else grad.clone()
        start = devices.clock(device)
        self.step()
        seconds = devices.clock(device) - start
        for param in self.params:
            param.grad = None
        return seconds


@functools.lru_cache(maxsize=1)  # drawing them takes longer than many a step
def _samples(model: Model, dtype: torch.dtype, device: torch.device) -> list[Tensors]:
    """Weights, then gradients that differ in direction and size."""
    torch.manual_seed(0)
    shapes = model.shapes()
    return [[torch.randn(shape, device=device).mul_(scale).to(dtype) for shape in shapes] for scale in (0.02, 0.1, 1)]


def _bytes_moved(optimizer: Optimizer, params: Tensors) -> int:
    """The least that a step can move: weights and state in and out, and gradients in, twice if for a norm too."""
    weights = sum(param.nbytes for param in params)
    state = sum(value.nbytes for entries in optimizer.state.values() for value in entries.values() if value.ndim)
    return 2 * (weights + state) + weights * (1 if optimizer.last_step.grad_norm is None else 2)


def measure(case: Case, device: torch.device) -> Result:
    weights, *grads = _samples(case.model, case.dtype, device)

    def fresh() -> Tensors:
        return [torch.nn.Parameter(weight.clone()) for weight in weights]

    params = fresh()
    optimizer = create(case.optimizer, params, **case.options)
    contenders = {"steepest": _Contender(optimizer.step, params, optimizer.param_groups)}
    paths: dict[str, dict[str, Any]] = {"default": {}}
    if "foreach" in inspect.signature(getattr(torch.optim, case.optimizer)).parameters:  # Muon has only one path
        fast = baselines.fast_path(case.optimizer, device)
        paths[fast] = {fast: True}
    if case.options.get("state_dtype") == "int8" and (library := baselines.bitsandbytes()):
        paths[_BITSANDBYTES] = {"library": library}
    options = {key: value for key, value in case.options.items() if key != "state_dtype"}
    for name, flags in paths.items():
        step = baselines.TorchStep(case.optimizer + "8bit" * (name == _BITSANDBYTES), fresh(), **options, **flags)
        contenders[name] = _Contender(step, step.params, step.optimizer.param_groups)
    for contender in contenders.values():  # the first step makes the state and compiles
        contender.seconds(grads[-1], device)

    moved = round(case.active * _bytes_moved(optimizer, params))
    source, target = torch.ones(2, moved // 8, dtype=torch.float32, device=device)
    contenders["copy"] = _Contender(lambda: target.copy_(source), [])
    times: dict[str, list[float]] = {name: [] for name in contenders}
    draw = random.Random(0).random
    for index in range(case.model.rounds):  # in turns, so that whatever else the machine does slows all alike
        present = [grad if draw() < case.active else None for grad in grads[index % len(grads)]]
        for name, contender in contenders.items():
            times[name].append(contender.seconds(present, device, 0.999 if case.scheduled else 1.0))
    return summarise(case, times, moved)


def summarise(case: Case, times: Mapping[str, Sequence[float]], moved: int) -> Result:
    """`times` has the seconds of each round for "steepest", "copy", "default" and the other paths."""
    seconds = {name: median(rounds) for name, rounds in times.items()}
    fastest = min((name for name in times if name not in ("steepest", "copy", _BITSANDBYTES)), key=seconds.__getitem__)
    return Result(
        label=case.label,
        model=case.model.name,
        tensors=len(case.model.shapes()),
        parameters=sum(map(math.prod, case.model.shapes())),
        steepest_ms=1e3 * seconds["steepest"],
        torch_default_ms=1e3 * seconds["default"],
        torch_fastest_ms=1e3 * seconds[fastest],
        torch_fastest=fastest,
        speedup_over_default=median(map(truediv, times["default"], times["steepest"])),
        speedup_over_fastest=median(map(truediv, times[fastest], times["steepest"])),
        bytes_moved=moved,
        steepest_gb_per_s=moved / seconds["steepest"] / 1e9,
        copy_gb_per_s=moved / seconds["copy"] / 1e9,
        share_of_copy=median(map(truediv, times["copy"], times["steepest"])),
        bitsandbytes_ms=1e3 * seconds[_BITSANDBYTES] if _BITSANDBYTES in seconds else None,
    )


def _report(results: Sequence[Result], device: torch.device) -> str:
    sizes = {
        each.model: f"The {each.model} model: {each.parameters:,} parameters in {each.tensors} tensors"
        for each in results
    }
    heading = [f"One step on {devices.describe(device)}, with torch {torch.__version__}", *sizes.values()]
    rows = [
        ["", "steepest", "torch's default", "torch's fastest", "", "steepest", "copy", "share", _BITSANDBYTES],
        ["", "ms", "ms (ratio)", "ms (ratio)", "path", "GB/s", "GB/s", "of copy", "ms"],
    ]
    rows += [
        [
            each.label,
            f"{each.steepest_ms:.3f}",
            f"{each.torch_default_ms:.3f} ({each.speedup_over_default:5.2f}x)",
            f"{each.torch_fastest_ms:.3f} ({each.speedup_over_fastest:5.2f}x)",
            each.torch_fastest,
            f"{each.steepest_gb_per_s:.1f}",
            f"{each.copy_gb_per_s:.1f}",
            f"{each.share_of_copy:.0%}",
            "" if each.bitsandbytes_ms is None else f"{each.bitsandbytes_ms:.3f}",
        ]
        for each in results
    ]
    if all(each.bitsandbytes_ms is None for each in results):
        rows = [row[:-1] for row in rows]
    legend = (
        "Weights are float32 unless a row says otherwise. torch's state has the weights' dtype in every row.\n"
        "ratio: torch's time over steepest's, the median of paired steps.\n"
        "GB/s: the bytes that a step must read and write, over its time; the copy moves as many.\n"
        "A step writes where it has just read, which spares memory traffic, so it can outrun a copy."
    )
    return "\n\n".join(["\n".join(heading), table(rows), legend])


def run(device: torch.device, as_json: bool = False) -> str:
    """Measure every case, and return a table or JSON."""
    results = [measure(case, device) for case in tqdm(cases.for_device(device), "timing", unit="case", leave=False)]
    _samples.cache_clear()
    if not as_json:
        return _report(results, device)
    machine = {"device": devices.describe(device), "torch": torch.__version__}
    return json.dumps(machine | {"results": list(map(asdict, results))}, indent=2)
