"""Compile every Triton kernel without a GPU: ``python -m tests.ops.compile_kernels 75 80 90``.

The launches are those of the package's own functions, so the signatures and constants are the real ones.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from cornernet_mmdet.ops import batch_norm_triton, corner_pool, nms, pooling, soft_nms


def main(capability):
    def compile_kernel(kernel, *args, grid, warmup, num_warps=4, **constants):
        values = dict(zip(kernel.arg_names, args, strict=False)) | constants
        constants |= {name: value for name, value in values.items() if value is None}
        signature = {name: 'constexpr' if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget('cuda', capability, 32), dict(num_warps=num_warps))
        assert compiled.asm['cubin']
        print(f'{kernel.__name__} sm_{capability}')

    JITFunction.run = compile_kernel
    nms.is_triton_available = pooling.is_triton_available = lambda device: True
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    features = torch.zeros(2, 64, 32, 32, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
    corner_pool(features, 'top').sum().backward()
    soft_nms(torch.zeros(1, 600, 4), torch.zeros(1, 600), max_out=100)
    for residual in (None, features):
        batch_norm_triton.batch_norm_act(features, torch.nn.BatchNorm2d(64), True, residual).sum().backward()


if __name__ == '__main__':
    for argument in sys.argv[1:]:
        main(int(argument))
