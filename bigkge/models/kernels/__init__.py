"""Fused, differentiable kernels: numba on the CPU, Triton on CUDA, and plain torch for everything else."""

from bigkge.models.kernels.all_pairs import block_l2_scores, dot_scores, l1_scores, linear
from bigkge.models.kernels.attention import attend
from bigkge.models.kernels.fourier import rfft
from bigkge.models.kernels.launch import use_threads
from bigkge.models.kernels.pairs import block_l2_pair_scores, dot_pair_scores, l1_pair_scores
from bigkge.models.kernels.rotation import rotate
from bigkge.models.kernels.vectors import complex_product, cubed_moduli, unit_length

__all__ = [
    "attend",
    "block_l2_pair_scores",
    "block_l2_scores",
    "complex_product",
    "cubed_moduli",
    "dot_pair_scores",
    "dot_scores",
    "l1_pair_scores",
    "l1_scores",
    "linear",
    "rfft",
    "rotate",
    "unit_length",
    "use_threads",
]
