"""MAX has a submodule of `graph.ops` for each op or family. Here each is `graph.ops` itself."""

import sys
from types import ModuleType

_SUBMODULES = """
    allgather argsort band_part broadcast broadcast_to buffer call cast chunk concat conditional
    constant conv conv_transpose cumsum custom debug distributed_scatter elementwise flatten fold
    gather group_norm hann_window irfft layer_norm matmul non_maximum_suppression nonzero outer pad
    parallel permute pooling quantized range rebind reduction repeat_interleave reshape resize
    rms_norm roi_align scatter shape_to_tensor shard_and_stack slice_tensor split squeeze stack
    tile top_k transfer_to transpose unsqueeze where while_loop
"""


def offer_submodules(ops: ModuleType) -> None:
    """As they are imported already, importing one never replaces the op of the same name."""
    for name in _SUBMODULES.split():
        sys.modules[f"{ops.__name__}.{name}"] = ops
        vars(ops).setdefault(name, ops)
