"""Sample calls of every name in `F`, for the tests that walk the whole list.

A sample is a function of tensors, followed by its operands. Floats are drawn at random, so none
lies on a kink or a tie. Where a name has several samples, the others are keyed "name/variant".
"""

import jax
import numpy as np

from maxjax import DeviceRef, DType, Tensor
from maxjax import functional as F

_rng = np.random.default_rng(0)


def real(*shape):
    return _rng.normal(size=shape)


def between(low, high, *shape):
    return _rng.uniform(low, high, shape or (2, 3))


X, Y, ROW, SCALAR = real(2, 3), real(2, 3), real(3), real()
POSITIVE, FRACTION, ABOVE_ONE = between(0.5, 3), between(0.1, 0.9), between(1.5, 4)
IMAGE = real(1, 4, 5, 2)
WITH_ZEROS = X * [[1, 0, 1], [0, 1, 0]]
MASK = np.array([[True, False, True], [False, False, True]])
IDS = np.array([2, 0, 2, -1, 0])  # a segment is empty, and a row is dropped
DISTINCT, REPEATED = np.array([[2, 0], [1, -1]]), np.array([[2, 2], [1, -1]])
POINTS, REPEATED_POINTS = np.array([[1, 2], [0, -1]]), np.array([[1, 2], [0, 0], [1, 2]])
ROIS = np.array([[0, 0.3, 0.2, 3.9, 2.6], [0, -2.5, 1.1, 2.2, 6.3]])
POOL = np.cos(np.arange(16.0)).reshape(4, 2, 1, 2)
RAGGED = np.array([[3, 0, 9], [1, 2, 9], [9, 9, 9]]), np.array([1, 2, 0]), np.array([0, 3, 4, 4])
KEY = np.array([7, 11], np.uint32)
WIDE, BLOCKS = np.sin(np.arange(64.0)).reshape(2, 32), np.arange(54, 0, -1, np.uint8).reshape(3, 18)


def each(names, *operands, args=(), **kwargs):
    """Returns a sample for each of several ops that are called alike."""

    def sample(op):
        return lambda *tensors, **changes: op(*tensors, *args, **kwargs | changes), *operands

    return {name: sample(getattr(F, name.split("/")[0])) for name in names.split()}


def on_complex(names):
    def sample(op):
        return lambda real, imag: op(F.complex(real, imag)), X, Y

    return {f"{name}/complex": sample(getattr(F, name)) for name in names.split()}


def across_devices(collective):
    """Runs a collective on the rows of its operand, as if each were on its own device."""
    return jax.vmap(lambda row: collective(row, axis_name="devices")[0], axis_name="devices")


def stored(store):
    """Turns a store into a function that gives the destination's new value."""

    def call(old, *operands):
        destination = F.constant(old) if isinstance(old, Tensor) else Tensor(old)
        store(destination, *operands)
        return F.mul(destination, old)

    return call


def type_of(x):
    return x.type if hasattr(x, "type") else jax.ShapeDtypeStruct(x.shape, x.dtype)


def branch(pred, x, y):
    return F.cond(pred, [type_of(x)], lambda: F.mul(x, y), lambda: F.sin(x))


def grow(x, factor):
    return F.while_loop(
        x, lambda x: F.less(F.sum(x, None), 40.0), lambda x: F.mul(x, F.add(factor, 1.0))
    )


def write_to_cache(cache, entry, position):
    F.inplace_custom("maxjax.kv_cache_write", None, [cache, entry, position])


ELEMENTWISE = {
    **each("abs negate sign square reciprocal floor ceil round trunc conj nan_to_num", X),
    **each("exp exp2 exp10 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc", X),
    **each("relu sigmoid log_sigmoid softplus gelu mish lisht lgamma digamma", X),
    **each("log log1p log2 log10 sqrt rsqrt", POSITIVE),
    **each("asin acos atanh", FRACTION),
    **each("acosh", ABOVE_ONE),
    **each("add sub mul div floor_div trunc_div mod fmod squared_difference atan2", X, ROW),
    **each("elementwise_max elementwise_min max/pair min/pair complex", X, ROW),
    **each("leaky_relu elu heaviside", X, ROW),
    **each("clamp clip", X, -FRACTION, between(0.1, 0.9, 3)),
    **each("gelu/tanh", X, approximate="tanh"),
    **each("gelu/quick", X, approximate="quick"),
    **each("pow", POSITIVE, ROW),
    **each("pow/whole", WITH_ZEROS, args=[3]),
    **each("igamma igammac zeta", ABOVE_ONE, POSITIVE),
    **each("betainc", ABOVE_ONE, POSITIVE, FRACTION),
    **each("polygamma", np.array([0, 1, 2]), POSITIVE),
    **each("where", MASK, X, ROW),
    **each("cast", X, dtype=DType.complex128),
    **each("complex_mul", real(3, 2), real(2)),
    **on_complex("abs sign conj real imag angle acosh log10 prod vector_norm"),
    "silu": (lambda x, beta: F.silu(x, beta=beta), X, ROW),
    **each("real imag angle", X),
    # Finite differences see through it, so it gets a value that does not move.
    "stop_gradient": (lambda x: F.mul(x, F.stop_gradient(F.ceil(x))), X),
    "add_n": (lambda x, y: F.add_n([x, y, x]), X, Y),
}

ALONG_AXES = {
    **each("sum mean max min logsumexp var std vector_norm zero_fraction", X),
    **each("sort cummax normalize", X),
    **each("cummax/reverse", X, reverse=True),
    **each("softmax logsoftmax", X, axis=0),
    **each("prod cumprod", WITH_ZEROS),
    **each("cumsum cumprod/exclusive", X, exclusive=True, reverse=True),
    **each("vector_norm/3", X, axis=None, ord=3),
    **each("sum_to_shape", real(2, 4), shape=[2]),
    **each("top_k bottom_k", X, k=2),
    **each("layer_norm", X, ROW, real(3), epsilon=1e-3),
    **each("rms_norm", X, ROW, epsilon=1e-3, weight_offset=1.0),
    **each("group_norm", real(2, 4, 2), real(4), real(4), num_groups=2, epsilon=1e-3),
    **each("batch_norm", real(4, 3), args=[None, None], epsilon=1e-3),
    "batch_norm/scaled": (lambda x, w, b: F.batch_norm(x, weight=w, bias=b), IMAGE, *real(2, 2)),
    **each("cross_entropy", X, np.array([2, 0]), label_smoothing=0.1),
    **each("segment_sum segment_mean segment_sqrt_n", real(5, 2), IDS, num_segments=3),
    **each("segment_prod", real(5, 2) * (np.arange(10) != 4).reshape(5, 2), IDS, num_segments=3),
    **each("segment_min", real(5, 2), IDS, num_segments=3),
    **each("bincount", np.array([2, 0, 2, 5]), real(4), length=3),
    "segment_max": (
        lambda data, ids, fill: F.segment_max(data, ids, 3, fill_value=fill),
        *(real(5, 2), IDS, SCALAR),
    ),
}

MOVING = {
    **each("flatten constant", X),
    **each("flip tril triu", X),
    **each("roll", X, shift=2),
    **each("reshape", X, shape=[3, -1]),
    **each("rebind", X, shape=[2, 3]),
    **each("broadcast_to", ROW, shape=[2, 3]),
    **each("squeeze unsqueeze", real(2, 1), axis=1),
    **each("transpose", X, args=[0, 1]),
    **each("permute", IMAGE, dims=[0, 3, 1, 2]),
    **each("split", X, args=[[1, 2]], axis=1),
    **each("chunk", X, chunks=2),
    **each("tile", X, repeats=[2, 1]),
    **each("repeat_interleave", X, np.array([2, 0, 1]), axis=1, out_dim=3),
    **each("repeat_interleave/int", X, repeats=2),
    **each("pad/reflect", X, paddings=[1, 0, 2, 1], mode="reflect"),
    **each("pad/edge", X, paddings=[1, 0, 4, 1], mode="edge"),
    **each("as_interleaved_complex", real(2, 4)),
    **each("transfer_to", X, device=DeviceRef.CPU()),
    **each("gather take_along_axis", X, REPEATED, axis=1),
    **each("gather_nd", X, REPEATED_POINTS),
    **each("scatter", X, real(2, 2), DISTINCT),
    **each("scatter_add scatter_max scatter_min", X, real(2, 2), REPEATED),
    **each("scatter_mul", X, real(2, 2) * [[0, 1], [1, 1]], REPEATED),
    **each("scatter_nd", X, real(2), POINTS),
    **each("scatter_nd_add scatter_nd_mul scatter_nd_max scatter_nd_min", X, ROW, REPEATED_POINTS),
    **each("index_add", X, real(3, 3), np.array([1, 0, 1])),
    **each("masked_scatter", X, MASK, real(4), out_dim=3),
    "pad": (lambda x, value: F.pad(x, [1, 0, 0, 2], value=value), X, SCALAR),
    "concat": (lambda x, y: F.concat([x, y], 1), X, real(2, 2)),
    "stack": (lambda x, y: F.stack([x, y], 1), X, Y),
    "slice_tensor": (lambda x, i: F.slice_tensor(x, [i, slice(None, None, -2)]), X, np.array(1)),
}

LINEAR = {
    **each("matmul", real(2, 2, 3), real(3, 2)),
    **each("outer", ROW, real(2)),
    "qmatmul": (lambda x: F.qmatmul("q4_0", None, x, BLOCKS), WIDE),
    "grouped_matmul": (F.grouped_matmul, real(2, 2, 3), real(3, 4, 3), DISTINCT),
    "paged_store": (stored(F.paged_store), POOL, real(5, 1, 2), *RAGGED),
    "paged_read": (lambda pool, x, *own: F.paged_read(pool, x.shape[0], *own), POOL, IDS, *RAGGED),
    "paged_attention": (F.paged_attention, real(5, 2, 2), POOL, real(*POOL.shape), *RAGGED),
    **each("cross", X, ROW),
    **each("tensordot", real(2, 2, 3), X),
    **each("band_part", X, num_lower=0, num_upper=1),
    **each("diagonal trace diag_embed tensor_diag", X),
    **each("tensor_diag_part", real(2, 2)),
    **each("set_diagonal", X, real(2)),
    **each("conv3d", real(1, 2, 3, 2, 2), real(2, 2, 1, 2, 2), stride=(1, 2, 1), padding=1),
    **each("conv2d_transpose", IMAGE, real(2, 2, 1, 2), stride=2, padding=1, output_paddings=1),
    **each("max_pool2d", IMAGE, kernel_size=(2, 2), stride=2, dilation=2, padding=1),
    **each("avg_pool2d", IMAGE, kernel_size=(2, 3), stride=2, padding=1, count_boundary=False),
    **each("conv1d", real(2, 5, 4), real(3, 2, 6), stride=2, padding=(2, 1), groups=2),
    **each("conv1d_transpose", real(2, 5, 4), real(3, 1, 4), stride=2, output_paddings=1),
    **each("max_pool1d", real(2, 5, 3), kernel_size=2, stride=2, dilation=2, padding=1),
    **each("avg_pool1d", real(2, 5, 3), kernel_size=3, stride=2, padding=1, count_boundary=False),
    **each("adaptive_avg_pool2d", IMAGE, output_size=(2, 3)),
    **each("fold", real(1, 4, 6), output_size=(3, 4), kernel_size=(2, 2)),
    **each("sliding_window", real(2, 5), size=3, step=2),
    **each("overlap_add", X, step=2),
    **each("fft", X, n=4),
    **each("rfft", X),
    "ifft": (lambda real, imag: F.ifft(F.complex(real, imag)), X, Y),
    "stft": (lambda x, window: F.stft(x, 4, 2, window=window), real(2, 7), real(4)),
    "istft": (
        lambda real, imag, window: F.istft(F.complex(real, imag), 4, 2, window=window),
        *(*real(2, 2, 5, 3), between(0.5, 1, 4)),
    ),
    **each("irfft", real(2, 3, 2), input_is_complex=True),
    **each("scaled_dot_product_attention", real(1, 3, 2, 2), *real(2, 1, 3, 1, 2), is_causal=True),
    **each("resize_nearest resize_linear", X, size=[3, 2]),
    **each("resize_linear/antialias", X, size=[3, 2], antialias=True),
    **each("resize", IMAGE, shape=[1, 4, 3, 3]),
    **each("roi_align", IMAGE, args=[ROIS, 2, 3]),
    **each("roi_align/fixed", IMAGE, args=[ROIS, 2, 3], sampling_ratio=2),
    **each("roi_align/max", IMAGE, args=[ROIS, 2, 3], mode="MAX"),
    "resize_bicubic": (lambda x: F.resize_bicubic(x, [*x.shape[:2], 3, 3]), IMAGE),
    "einsum": (lambda x, y: F.einsum("...ij,kj->k...", x, y), real(2, 2, 3), X),
    "conv2d": (
        lambda x, filter, bias: F.conv2d(x, filter, (2, 1), (1, 2), (1, 0, 1, 1), 2, bias),
        *(IMAGE, real(2, 2, 1, 4), real(4)),
    ),
}

CREATION = {
    **each("zeros_like ones_like", X),
    **each("full_like", X, SCALAR),
    **each("linspace", SCALAR, real(), num=4, dtype=DType.float64),
    **each("arange range", *map(np.array, (0.2, 1.9, 0.5)), out_dim=4, dtype=DType.float64),
    "full": (lambda value: F.full([2], value, dtype=value.dtype), SCALAR),
    "uniform": (
        lambda low, key: F.uniform([2, 3], (low, 4), dtype=DType.float64, key=key),
        *(ROW, KEY),
    ),
    "uniform_like": (lambda x, high, key: F.uniform_like(x, (-4, high), key=key), X, ROW, KEY),
    "gaussian": (
        lambda mean, std, key: F.gaussian([2, 3], mean, std, dtype=DType.float64, key=key),
        *(ROW, POSITIVE, KEY),
    ),
    "normal": (lambda mean, key: F.normal([3], mean, dtype=DType.float64, key=key), ROW, KEY),
    "dropout": (lambda x, key: F.dropout(x, 0.3, key=key), X, KEY),
    "gaussian_like": (lambda x, key: F.gaussian_like(x, x, key=key), X, KEY),
    "normal_like": (lambda x, key: F.normal_like(x, std=x, key=key), POSITIVE, KEY),
}

STATE_AND_CONTROL = {
    "cond": (branch, np.array(True), X, Y),
    "cond/else": (branch, np.array(False), X, Y),
    "scan": (lambda c, xs: list(F.scan(lambda c, x: (F.mul(c, x), F.sin(c)), c, xs)), ROW, X),
    "from_jax": (F.from_jax(lambda x, y: jax.numpy.sinc(x) * y, parallel=["n2", "n3"]), X, ROW),
    "while_loop": (grow, POSITIVE, FRACTION),
    "buffer_store": (stored(F.buffer_store), X, Y),
    "buffer_store_slice": (
        stored(lambda x, row, i: F.buffer_store_slice(x, row, [i])),
        *(X, ROW, np.array(1)),
    ),
    "allreduce_sum": (across_devices(lambda x, **axis: F.allreduce_sum([x], **axis)), X),
    "allgather": (across_devices(lambda x, **axis: F.allgather([x], **axis)), X),
    "reduce_scatter": (across_devices(lambda x, **axis: F.reduce_scatter([x], **axis)), real(2, 4)),
    "allreduce": (across_devices(lambda x, **axis: F.allreduce([x], "max", **axis)), X),
    "allreduce/prod": (across_devices(lambda x, **axis: F.allreduce([x], "prod", **axis)), X),
    "all_to_all": (across_devices(lambda x, **axis: F.all_to_all([x], **axis)), real(2, 4)),
    "collective_permute": (
        across_devices(lambda x, **axis: F.collective_permute([x], [(0, 1)], **axis)),
        X,
    ),
    "distributed_scatter": (
        across_devices(lambda x, **axis: F.distributed_scatter([x, -x], **axis)),
        X,
    ),
    "shard_and_stack": (
        across_devices(lambda x, **axis: F.shard_and_stack([x, -x], **axis)),
        real(2, 4),
    ),
    "parallel": (lambda x, y: F.parallel([x, y], F.tanh), X, Y),
    "distributed_broadcast": (across_devices(F.distributed_broadcast), X),
    "custom": (lambda x: F.custom("maxjax.softmax", None, [x], [type_of(x)]), X),
    "inplace_custom": (stored(write_to_cache), X, real(2, 1), np.array(1)),
}

DIFFERENTIABLE = ELEMENTWISE | ALONG_AXES | MOVING | LINEAR | CREATION | STATE_AND_CONTROL

# JAX cannot run a loop of unknown length backward.
FORWARD_ONLY = {"while_loop"}

NOT_DIFFERENTIABLE = {
    **each("equal not_equal greater greater_equal less less_equal approx_equal", X, WITH_ZEROS),
    **each("is_nan is_inf is_finite", np.array([np.nan, 1, np.inf, 2])),
    **each("logical_and logical_or logical_xor", MASK, MASK[0]),
    **each("logical_not", MASK),
    "ragged_positions": (lambda x, *own: F.ragged_positions(x.shape[0], *own), IDS, *RAGGED[1:]),
    "quantize": (lambda x: F.quantize("q8_0", x), WIDE),
    "dequantize": (lambda blocks: F.dequantize("q4_0", blocks), BLOCKS),
    **each("all any count_nonzero argmax argmin argsort", WITH_ZEROS),
    **each("nonzero", WITH_ZEROS, out_dim=3),
    "sample": (lambda x: F.sample(x, top_p=0.9, key=np.array([1, 2], "uint32")), X),
    **each("zeros ones", shape=[2]),
    **each("eye", n=2),
    **each("one_hot", np.array([2, 0, 1]), num_classes=3),
    "non_maximum_suppression": (
        lambda boxes, scores: F.non_maximum_suppression(boxes[..., :4], scores, 1, 0.5, -9.0, 2),
        *(real(2, 3, 5), real(2, 1, 3)),
    ),
    **each("mel_filters", sample_rate=8000, n_fft=16, n_mels=3),
    **each("hann_window", window_length=4),
    "searchsorted": (lambda steps, x: F.searchsorted(F.cumsum(steps), x), FRACTION[0], POSITIVE),
}

NOT_FUNCTIONS_OF_TENSORS = {
    "CustomExtensionType",
    "InterpolationMode",
    "Normalization",
    "constant_external",
    "functional",
    "in_graph_context",
    "lazy",
}
