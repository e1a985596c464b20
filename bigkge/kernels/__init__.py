"""The arithmetic that training and ranking spend their time in.

`operations`, `losses` and `adagrad` say what each kernel computes and check its arguments. `reference/` computes it in
plain torch; `cpu/` (numba) and `gpu/` (Triton) hold the tuned versions; `dispatch` chooses.
"""

from bigkge.kernels.adagrad import adagrad_step, gather_rows
from bigkge.kernels.dispatch import KernelChoice, kernel_environment, use_threads, using_kernels, wants_tuned_kernels
from bigkge.kernels.fallback import build_failure, report_build_failure
from bigkge.kernels.losses import Loss
from bigkge.kernels.operations import (
    add_offsets,
    answer_counts,
    answers_by_relation,
    attend,
    attend_to_context,
    better_and_tied,
    block_l2_pair_scores,
    block_l2_scores,
    complex_product,
    context_gradients,
    cubed_moduli,
    dot_pair_scores,
    dot_scores,
    gated,
    known_cells,
    known_mask,
    l1_pair_scores,
    l1_scores,
    linear,
    own_answer_mask,
    push_top,
    rfft,
    rotate,
    spread_edges,
    unit_length,
)
from bigkge.kernels.reference.losses import Offsets

__all__ = [
    "KernelChoice",
    "Loss",
    "Offsets",
    "adagrad_step",
    "add_offsets",
    "answer_counts",
    "answers_by_relation",
    "attend",
    "attend_to_context",
    "better_and_tied",
    "block_l2_pair_scores",
    "block_l2_scores",
    "build_failure",
    "complex_product",
    "context_gradients",
    "cubed_moduli",
    "dot_pair_scores",
    "dot_scores",
    "gated",
    "gather_rows",
    "kernel_environment",
    "known_cells",
    "known_mask",
    "l1_pair_scores",
    "l1_scores",
    "linear",
    "own_answer_mask",
    "push_top",
    "report_build_failure",
    "rfft",
    "rotate",
    "spread_edges",
    "unit_length",
    "use_threads",
    "using_kernels",
    "wants_tuned_kernels",
]
