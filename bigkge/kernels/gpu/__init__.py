"""The tuned kernels for CUDA, in Triton. Where there is none, the reference is used.

No kernel has atomic additions, so results repeat bit for bit. A kernel's arguments have no annotations but
`tl.constexpr`, since Triton gives them a meaning of its own.
"""
