"""Encoding a gradient, adding to it and decoding it, each as one pass on any back end."""

import functools
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Literal, TypeAlias, cast

import torch

from steepest.backends import quantized_grads
from steepest.binding.inputs import Inputs
from steepest.binding.kernels import KernelLauncher
from steepest.binding.launcher import Action, Launcher, Record
from steepest.binding.tensors import TensorLauncher
from steepest.compiler.operands import Operands
from steepest.compiler.program import Program
from steepest.compiler.tracing import Settings
from steepest.formats.entries import GRAD, PARAM
from steepest.runtime import routing
from steepest.tensors.devices import is_capturing
from steepest.trace import bits, graph
from steepest.trace.graph import Buffer, Level, Node, Value
from steepest.trace.passes import Pass

Job: TypeAlias = Literal["encode", "add", "decode"]
_CODES, _SCALES = Buffer("codes", torch.int8, Level.ELEMENT), Buffer("scales", torch.float32, Level.BLOCK)
_KEPT = 256
_idle: dict[Hashable, tuple[KernelLauncher, list[Action]]] = {}  # one is taken out while it runs, so threads share none


def _uniform(key: Sequence[Node], value: Node) -> Node:
    """The value goes in, because a new optimizer counts its steps from 0 again."""
    salt = functools.reduce(lambda salt, part: bits.mixed(salt + bits.to_int(part)), key, bits.word(0x9E3779B1))
    noise = bits.mixed(graph.index() * bits.word(0x9E3779B1) + bits.of_float(value) + salt)
    return cast(Node, (bits.to_float(bits.shift_right(noise, 9)) + 0.5) * 2.0**-23)


@functools.cache
def _program(job: Job, dtype: torch.dtype) -> Program:
    """The plain tensor stands where a step has its parameter."""
    plain = Buffer(PARAM, dtype, Level.ELEMENT)
    buffers = plain._replace(name=GRAD), plain, _CODES, _SCALES

    def stores() -> dict[Buffer, Node]:
        held, given = quantized_grads.decode(graph.load(_CODES), graph.load(_SCALES)), graph.load(plain)
        if job == "decode":
            return {plain: held}
        factor, *key = map(graph.hyperparameter, range(4))
        value = held + factor * given if job == "add" else given
        return dict(zip((_CODES, _SCALES), quantized_grads.encode(value, _uniform(key, given)), strict=True))

    traced = graph.within(graph.Trace((), torch.float32, id), stores)
    return Program(buffers, (Pass(buffers, traced, None, torch.float32),), torch.float32)


@torch.no_grad()
def run(
    job: Job,
    plain: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    backend: str,
    factor: Value = 1,
    key: Sequence[Value] = (0, 0, 0),
) -> None:
    """`plain` is dense, in any order. It is added times `factor`. The three numbers of `key` decide the rounding."""
    operands = Operands("a gradient", plain, plain, {_CODES.name: codes.view(plain.shape), _SCALES.name: scales})
    hyperparameters = [factor, *key]
    inputs = Inputs.of([operands], [cast(Settings, SimpleNamespace(hyperparameters=hyperparameters))])
    backend = "torch" if is_capturing(plain.device) else backend  # a graph would replay the addresses of a table
    kind = job, plain.dtype, plain.device, plain.shape, plain.stride(), backend
    launcher: Launcher
    if kind in _idle and (found := _idle.pop(kind, None)):
        launcher, actions = found
        launcher.follow(inputs)
    else:
        route = routing.route(Operands(operands.name, plain, operands.state[_CODES.name], {}), backend)
        records = {0: Record.of(operands, route, _program(job, plain.dtype))}
        is_torch = route.backend == "torch"
        launcher = TensorLauncher(records, ()) if is_torch else KernelLauncher.of(records, inputs, (0, 4))
        actions = [*launcher.first_actions(False, False), *launcher.batches(inputs)[0].passes(0, 1)]
    launcher.set_hyperparameters(hyperparameters)
    for action in actions:
        action(inputs)
    if isinstance(launcher, KernelLauncher):  # the other kind holds memory
        if len(_idle) >= _KEPT:
            _idle.clear()
        _idle[kind] = launcher, actions
