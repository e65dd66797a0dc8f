"""Compiles every launch configuration for real GPUs, which needs none."""

import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from ablation_kernels import Head, TritonKernel, triton_programs  # noqa: E402

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}
SCALARS = {"row_count": "i32", "vocabulary": "i32", "stride": "i32", "inner": "fp32", "outer": "fp32"}


def compiled(program, dtype, capped, capability, **changes):
    function = triton_programs.wrapped(program, False)
    constants = triton_programs.constants(program, dtype, capped, interpreted=False) | changes
    types = {"products": POINTERS[dtype]} | SCALARS | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in function.arg_names}
    # What a launch finds: fresh tensors, and a stride that the kernel has padded.
    aligned = [index for index, (name, kind) in enumerate(signature.items()) if kind[0] == "*" or name == "stride"]
    source = ASTSource(function, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": triton_programs.WARPS})


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("dtype", POINTERS)
@pytest.mark.parametrize(
    ("program", "changes"),
    [
        (triton_programs.row_statistics, {}),
        (triton_programs.softmax_gradient, {}),
        (triton_programs.softmax_gradient, {"TILTED": True}),
    ],
)
def test_no_spills_wide_loads_and_64_bit_offsets(program, changes, dtype, capped, capability, tmp_path):
    kernel = compiled(program, dtype, capped, capability, **changes)
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    assert (usage["STACK"], usage["LOCAL"]) == ("0", "0")

    wide = re.findall(r"(ld|st)\.global[.\w:]*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"])
    for_the_whole_tile = triton_programs.COLUMNS * dtype.itemsize // (16 * 32 * triton_programs.WARPS)
    assert wide.count("ld") >= for_the_whole_tile
    assert wide.count("st") >= for_the_whole_tile * (program is triton_programs.softmax_gradient)
    assert re.search(r"arith\.muli.*i64", kernel.asm["ttir"])


def test_the_interpreter_and_the_compiler_share_a_process(tmp_path):
    assert not triton.knobs.runtime.interpret
    logprobs = TritonKernel().logprobs(torch.zeros(1, 2), Head(torch.ones(4, 2)), torch.tensor([3]))
    assert logprobs.exp().item() == pytest.approx(0.25)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        assert compiled(triton_programs.row_statistics, torch.float32, False, 80).asm["cubin"]
