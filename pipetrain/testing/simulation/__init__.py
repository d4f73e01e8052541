"""A simulated GPU. Its tensors lie in the CPU's memory, so it computes real results.

- `gpu.py` tracks which tensors count as being on the GPU.
- `functions.py` fakes their `device`, and moves them with `to`, `cpu` and `cuda`.
- `operators.py` enforces a GPU's rules in each kernel.
- `syncs.py` lists the operations that synchronise the host with a CUDA device.
- `runtime.py` replaces `torch.cuda` and `torch.mps`, and installs the rest.
"""
