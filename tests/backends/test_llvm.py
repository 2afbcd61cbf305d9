"""The machine code of the CPU kernels, for processors that need not be this one."""

import re

import pytest
import torch

from steepest.backends.llvm import emit, norm, sparse, target
from steepest.backends.llvm.target import Target
from tests.support import pass_of
from tests.table import ELEMENTWISE, Case

AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
AVX512 = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+avx512f,+avx512bw,+f16c")
WINDOWS = Target("x86_64-pc-windows-msvc", "haswell", "+avx2,+fma,+f16c")
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
APPLE = Target("arm64-apple-darwin", "apple-m1", "")
CALL = re.compile(r"^\s+(call\w*|bl|blr)\s", re.MULTILINE)


def _body(pass_, machine):
    text = target.assembly(emit.step(pass_, machine), machine)
    return re.search(r"^_?body:.*?^_?chunks:", text, re.MULTILINE | re.DOTALL).group()


@pytest.mark.parametrize(
    ("machine", "root"),
    [
        (AVX2, r"vsqrtps.*ymm"),
        (AVX512, r"vsqrtps.*zmm"),
        (WINDOWS, r"vsqrtps.*ymm"),
        (NEON, r"fsqrt.*4s"),
        (APPLE, r"fsqrt.*4s"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_adamw_uses_full_width_vectors_and_calls_nothing(machine, root, dtype):
    body = _body(pass_of(Case("AdamW", {}), dtype, max_grad_norm=1.0, ema_decay=0.9), machine)
    assert re.search(root, body)
    assert not CALL.search(body)


@pytest.mark.parametrize("machine", [AVX2, NEON])
@pytest.mark.parametrize("case", ELEMENTWISE, ids=str)
def test_no_rule_calls_a_function_for_its_elements(case, machine):
    assert not CALL.search(_body(pass_of(case), machine))


@pytest.mark.parametrize(("machine", "square"), [(AVX512, r"vfmadd\w+pd.*zmm"), (NEON, r"fmla.*2d")])
def test_the_norm_sums_vectors_of_float64(machine, square):
    assert re.search(square, target.assembly(norm.kernels(torch.float32, machine), machine))


@pytest.mark.parametrize("machine", [AVX2, AVX512, WINDOWS, NEON, APPLE])
def test_the_kernels_for_lookups_compile_and_prefetch(machine):
    pass_ = pass_of(Case("AdamW", {}), torch.bfloat16, for_sparse_rows=True, state_dtype=torch.int8)
    for ir in sparse.step(pass_, machine), sparse.squares(torch.float16, machine):
        assert re.search("prefetcht0|prfm", target.assembly(ir, machine))
