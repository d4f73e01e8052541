"""A GPU that is not there. Its tensors lie in the CPU's memory, so all numbers are real.

`gpu.py` knows which tensors count as being on it, `functions.py` makes them say so, `operators.py`
holds them to a GPU's rules, `waits.py` says what makes the host wait, and `runtime.py` answers for
`torch.cuda` and `torch.mps`.
"""
