"""The Newton-Schulz iteration, which brings a matrix's singular values near 1 with matrix products alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from steepest import internals, ops
from steepest.rules import checks
from steepest.trace.graph import Value

Triple: TypeAlias = Sequence[Value]
"""The a, b and c of a step that takes each singular value s to as + bs^3 + cs^5."""
Coefficients: TypeAlias = Triple | Sequence[Triple] | str

_POLAR_EXPRESS = (  # Amsel et al., 2025, arXiv:2505.16932, Algorithm 1
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_POLAR_EXPRESS_END, _POLAR_EXPRESS_MARGIN = (1.875, -1.25, 0.375), 1.01
_LAUNCH_BOUND = 256  # below this side a GPU counts products, and the Gram matrix needs more of them
_TINY = 16  # up to this side, how a CPU rounds a product would depend on the size of its batch
_SMALL = 32  # up to this side, calling a product in bfloat16 takes longer than computing it in float32
_STRIP, _MOST_STRIPS = 192, 4  # of a symmetric product. Narrower ones are multiplied less efficiently


def check(coefficients: Any, steps: int) -> None:
    checks.require(lambda steps: steps in range(100), "a whole number below 100", ns_steps=steps)
    if isinstance(coefficients, str):
        checks.require("polar_express".__eq__, "numbers or 'polar_express'", ns_coefficients=coefficients)
        return
    triples = {"ns_coefficients": coefficients}
    if _is_nested(coefficients):
        if len(coefficients) != steps:
            raise ValueError(f"ns_coefficients must have ns_steps={steps} triples, got {len(coefficients)}")
        triples = {f"ns_coefficients[{index}]": triple for index, triple in enumerate(coefficients)}
    for name, triple in triples.items():
        checks.require(math.isfinite, "finite", **checks.entries(name, triple, 3))


def _is_nested(coefficients: object) -> bool:
    return isinstance(coefficients, Sequence) and any(isinstance(entry, Sequence) for entry in coefficients)


def triples(coefficients: Coefficients, steps: int) -> Sequence[Triple]:
    """One for each step."""
    if not isinstance(coefficients, str):
        return coefficients if _is_nested(coefficients) else [coefficients] * steps
    # The authors shrink the matrix by the margin, and again before each step but those of the last polynomial.
    first, *others = map(_with_margin, _POLAR_EXPRESS)
    return [_with_margin(first), *others, *[_POLAR_EXPRESS_END] * steps][:steps]


def _with_margin(triple: Triple) -> Triple:
    return [coefficient / _POLAR_EXPRESS_MARGIN**power for coefficient, power in zip(triple, (1, 3, 5), strict=True)]


def orthogonalized(matrices: Tensor, steps: Sequence[Triple], eps: Value) -> Tensor:
    """Each of a batch of matrices after those steps, from a Frobenius norm of 1."""
    dtype, is_on_gram = _method(matrices)
    # A lone matrix is multiplied with fewer copies than a batch of one.
    x = matrices.squeeze(0) if min(matrices.shape[1:]) > _TINY else matrices
    is_turned = x.is_cpu and dtype.itemsize == 2 and x.shape[-2] > x.shape[-1]  # wide, it is multiplied faster
    x = ((x.mT if is_turned else x) / ops.maximum(_norms(x), eps)).to(dtype, memory_format=torch.contiguous_format)
    # Rounding gives the Gram matrix negative eigenvalues, which grow. So it is taken anew after 2 steps, then each 3.
    starts = [0, *range(2, len(steps), 3)] if is_on_gram else range(len(steps))
    for start, stop in zip(starts, [*starts[1:], len(steps)], strict=False):
        x = _iterated(x, steps[start:stop]) if stop > start else x
    x = (x.mT if is_turned else x).to(matrices.dtype, memory_format=torch.contiguous_format)
    return x.reshape(matrices.shape)


def _norms(matrices: Tensor) -> Value:
    if matrices.requires_grad:  # `vector_norm` has no second derivative at a row of zeros
        squares: Tensor = matrices.square().sum((-2, -1), keepdim=True)
    else:  # no temporary; and row by row, because it sums millions of elements badly
        squares = torch.linalg.vector_norm(matrices, dim=-1, keepdim=True).square().sum(-2, keepdim=True)
    return ops.sqrt(squares)


def _method(matrices: Tensor) -> tuple[torch.dtype, bool]:
    """The dtype to multiply in, and whether to iterate on the Gram matrix, for which bfloat16 is too coarse."""
    short, long = sorted(matrices.shape[1:])
    is_oblong = long >= 2 * short
    if matrices.dtype != torch.float32:
        return matrices.dtype, is_oblong
    if matrices.is_cuda:
        has_gain = is_oblong and short >= _LAUNCH_BOUND and not matrices.requires_grad  # which float16 could overflow
        return (torch.float16, True) if has_gain else (torch.bfloat16, False)
    if matrices.is_cpu and short > _SMALL and _cpu_multiplies_bfloat16():
        return torch.bfloat16, False
    return torch.float32, is_oblong and matrices.is_cpu and _cpu_multiplies_float32()


def _cpu_multiplies_float32() -> bool:
    """It is not known to under `torch.compile`, and does not under `set_float32_matmul_precision("medium")`."""
    mkldnn: Any = torch.backends.mkldnn
    return not torch.compiler.is_compiling() and bool(mkldnn.matmul.fp32_precision != "bf16")


_cpu_multiplies_bfloat16 = functools.cache(internals.cpu_multiplies_bfloat16)


def _iterated(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """Each step multiplies x by a polynomial in its Gram matrix.

    Several can work on that smaller matrix alone, and multiply x once, by their product (Dao et al., 2026).
    """
    is_tall = x.shape[-2] > x.shape[-1]
    gram = _symmetric(x.mT, x) if is_tall else _symmetric(x, x.mT)
    (a, b, c), *later = steps
    terms = _symmetric(gram, gram.mT, gram, b, c)  # the polynomial without its constant, which would swamp small values
    if not later:
        return _product(x, terms, x, a) if is_tall else _product(terms, x, x, a)
    product: Tensor = terms + a * torch.eye(gram.shape[-1], dtype=x.dtype, device=x.device)
    for triple in later:
        half = _symmetric(gram, terms, gram, a)
        gram = _symmetric(terms, half, half, a)
        a, b, c = triple
        terms = _symmetric(gram, gram, gram, b, c)
        product = _symmetric(product, terms, product, a)
    return x @ product if is_tall else product @ x


def _product(left: Tensor, right: Tensor, addend: Tensor | None, beta: Value, alpha: Value = 1) -> Tensor:
    if addend is None:
        return left @ right
    return (torch.addmm if left.ndim == 2 else torch.baddbmm)(addend, left, right, beta=beta, alpha=alpha)


def _symmetric(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: Value = 0, alpha: Value = 1) -> Tensor:
    """`beta * addend + alpha * left @ right`, known to be symmetric: strips above the diagonal, and their mirror."""
    side = left.shape[-2]
    can_gain = left.is_cpu and (left.itemsize > 2 or left.ndim == 2)  # a batch in 16 bits would be copied
    if (strips := min(side // _STRIP, _MOST_STRIPS) if can_gain else 1) < 2:
        return _product(left, right, addend, beta, alpha)
    result, width = left.new_empty(*left.shape[:-1], side), -(-side // strips)
    for start in range(0, side, width):
        rows, columns = slice(start + width), slice(start, start + width)
        part = None if addend is None else addend[..., rows, columns]
        strip = _product(left[..., rows, :], right[..., columns], part, beta, alpha)
        result[..., rows, columns], result[..., columns, :start] = strip, strip[..., :start, :].mT
    return result
