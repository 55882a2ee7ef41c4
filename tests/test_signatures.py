"""The promised parameters of `F`'s functions. They may only gain keywords and defaults."""

import doctest
import inspect
import re

import pytest

from maxjax import DType
from maxjax import functional as F
from maxjax._types.layouts import ConvInputLayout, FilterLayout

pytestmark = pytest.mark.bulk

# Each entry is one or more names, and then their parameters.
MAX = """
abs as_interleaved_complex atanh cos erf exp floor is_inf is_nan log log1p logical_not negate relu
    round rsqrt sigmoid silu sin sqrt tanh trunc (x)
add complex_mul div equal greater greater_equal logical_and logical_or logical_xor matmul mod mul
    not_equal outer pow sub (lhs, rhs)
allgather (inputs, signal_buffers, axis=0)
allreduce_sum (inputs, signal_buffers)
arange (start, stop, step=1, out_dim=None, *, dtype, device)
argmax argmin mean prod sum (x, axis=-1)
argsort (x, ascending=True)
avg_pool2d (input, kernel_size, stride=1, dilation=1, padding=0, ceil_mode=False,
    count_boundary=True)
band_part (x, num_lower=None, num_upper=None, exclude=False)
broadcast_to (x, shape, out_dims=None)
buffer_store (destination, source)
buffer_store_slice (destination, source, indices)
cast (x, dtype)
chunk (x, chunks, axis=0)
concat (original_vals, axis=0)
constant (value, dtype=None, device=None)
constant_external (name, type)
conv2d (x, filter, stride=(1, 1), dilation=(1, 1), padding=(0, 0, 0, 0), groups=1, bias=None,
    input_layout=ConvInputLayout.NHWC, filter_layout=FilterLayout.RSCF)
conv2d_transpose (x, filter, stride=(1, 1), dilation=(1, 1), padding=(0, 0, 0, 0),
    output_paddings=(0, 0), bias=None, input_layout=ConvInputLayout.NHWC,
    filter_layout=FilterLayout.RSCF)
conv3d (x, filter, stride=(1, 1, 1), dilation=(1, 1, 1), padding=(0, 0, 0, 0, 0, 0), groups=1,
    bias=None, input_layout=ConvInputLayout.NHWC, filter_layout=FilterLayout.QRSCF)
cumsum (x, axis=-1, exclusive=False, reverse=False)
custom (name, device, values, out_types, parameters=None, custom_extensions=None)
flatten (x, start_dim=0, end_dim=-1)
fold (input, output_size, kernel_size, stride=1, dilation=1, padding=0)
functional (op)
gather (input, indices, axis)
gather_nd (input, indices, batch_dims=0)
gelu (x, approximate='none')
hann_window (window_length, device, periodic=True, dtype=float32)
in_graph_context lazy ()
inplace_custom (name, device, values, out_types=None, parameters=None, custom_extensions=None)
irfft (input_tensor, n=None, axis=-1, normalization=Normalization.BACKWARD, input_is_complex=False,
    buffer_size_mb=512)
layer_norm (input, gamma, beta, epsilon)
logsoftmax softmax (value, axis=-1)
masked_scatter (input, mask, updates, out_dim)
max min (x, y=None, /, axis=-1)
max_pool2d (input, kernel_size, stride=1, dilation=1, padding=0, ceil_mode=False)
nonzero (x, out_dim)
pad (input, paddings, mode='constant', value=0)
permute (x, dims)
rebind (x, shape, message='', layout=None)
repeat_interleave (x, repeats, axis=None, out_dim=None)
reshape (x, shape)
scatter (input, updates, indices, axis=-1)
scatter_nd (input, updates, indices)
slice_tensor (x, indices)
split (x, split_size_or_sections, axis=0)
squeeze unsqueeze (x, axis)
stack (values, axis=0)
tile (x, repeats)
top_k (input, k, axis=-1)
transfer_to (x, device)
transpose (x, axis_1, axis_2)
where (condition, x, y)
"""

NEW_KEYWORDS = """
sum mean prod argmax argmin (x, axis=-1, *, keepdims=True)
max min (x, y=None, /, axis=-1, *, keepdims=True)
silu (x, *, beta=1.0)
pad (input, paddings, mode='constant', value=0)
"""

NEW_FUNCTIONS = """
acos acosh asin asinh atan cosh sinh tan expm1 exp2 exp10 log2 log10 reciprocal square conj sign
    ceil is_finite softplus log_sigmoid mish lisht erfc lgamma digamma diagonal trace diag_embed
    tensor_diag tensor_diag_part (x)
complex (real, imag)
less less_equal floor_div trunc_div fmod squared_difference cross (lhs, rhs)
approx_equal (lhs, rhs, tolerance=1e-5)
atan2 (y, x)
add_n (inputs)
leaky_relu (x, negative_slope=0.01)
elu (x, alpha=1.0)
heaviside (x, at_zero=0)
igamma igammac (a, x)
betainc (a, b, x)
polygamma (n, x)
zeta (x, q)
all any count_nonzero zero_fraction logsumexp (x, axis=-1, *, keepdims=True)
var std (x, axis=-1, *, keepdims=True, ddof=0)
vector_norm (x, axis=-1, *, keepdims=True, ord=2)
sum_to_shape (x, shape)
cumprod (x, axis=-1, exclusive=False, reverse=False)
segment_sum segment_prod segment_mean segment_sqrt_n (data, segment_ids, num_segments=None)
segment_max segment_min (data, segment_ids, num_segments=None, *, fill_value=0)
bincount (x, weights=None, minlength=0, *, maxlength=None, length=None)
searchsorted (boundaries, x, *, side='left')
set_diagonal (x, diagonal)
tensordot (lhs, rhs, axes=2)
linspace (start, stop, num, *, dtype=DType.float32, device=None)
sliding_window (x, size, step=1, axis=-1)
overlap_add (x, step, axis=-2)
take_along_axis (x, indices, axis=-1)
index_add (input, updates, indices, axis=0)
scatter_add (input, updates, indices, axis=-1)
"""

NAMES_IN_DEFAULTS = {
    "ConvInputLayout": ConvInputLayout,
    "DType": DType,
    "FilterLayout": FilterLayout,
    "Normalization": F.Normalization,
    "float32": DType.float32,
}


def entries(table):
    found = re.findall(r"^([\w\s]+) \((.*?)\)$", table, re.MULTILINE | re.DOTALL)
    return [(name, " ".join(text.split())) for names, text in found for name in names.split()]


def test_the_tables_are_complete():
    assert [len(dict(entries(table))) for table in (MAX, NEW_FUNCTIONS)] == [98, 76]


@pytest.mark.parametrize(("name", "text"), entries(MAX + NEW_KEYWORDS + NEW_FUNCTIONS))
def test_parameters_are_as_promised(name, text):
    promised = inspect.signature(eval(f"lambda {text}: None", NAMES_IN_DEFAULTS)).parameters
    actual = inspect.signature(getattr(F, name)).parameters
    assert list(actual)[: len(promised)] == list(promised)
    for parameter in actual.values():
        if promise := promised.get(parameter.name):
            assert parameter.kind == promise.kind, parameter
            assert promise.default in (promise.empty, parameter.default), parameter
        else:
            assert parameter.kind is parameter.KEYWORD_ONLY, parameter
            assert parameter.default is not parameter.empty, parameter


def test_every_function_has_an_example_that_calls_it():
    def shows_itself(function):
        examples = doctest.DocTestParser().get_examples(function.__doc__ or "")
        return any(re.search(rf"\b{function.__name__}\b", example.source) for example in examples)

    functions = {name: getattr(F, name) for name in F.__all__}
    assert [n for n, f in functions.items() if inspect.isfunction(f) and not shows_itself(f)] == []
