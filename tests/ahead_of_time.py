"""What the compiling process runs. It imports no other test module, which would turn Triton's interpreter on."""


def assemble(source, target):
    from triton.backends.compiler import GPUTarget

    from steepest.backends.triton import runtime

    return dict(runtime.compiled(source, GPUTarget(*target)).asm)
