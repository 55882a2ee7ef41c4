"""Each entry of the table against JAX, at padded sizes, with NaN, infinity and bad indices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import maxjax
from maxjax.ops._jaxpr.equations import TABLE
from maxjax.ops._jaxpr.lax_ops import FUNCTIONS
from tests.jaxpr.support import assert_as_jax, compiled, saved_ops

pytestmark = pytest.mark.bulk

TYPES = ("float32", ["b", "n", 4]), ("int32", ["b", "n"])
WEIGHT = np.random.default_rng(0).normal(size=(4, 3, 5)).astype("f4")
FILTER = np.random.default_rng(1).normal(size=(3, 4, 6)).astype("f4")

ON_INTEGERS = ["and", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"]
OF_TWO = """
    add atan2 complex div eq eq_to ge gt igamma igamma_grad_a igammac le le_to lt lt_to max min mul
    ne nextafter pow rem sub zeta
"""
APART = "not clz population_count clamp conj imag real polygamma regularized_incomplete_beta"
# The functions that have primitives only in newer JAX, and how many operands each takes.
NEWER = [("atan2pi", 2), ("fmuladd", 3)]
NEWER += [
    (name, 1) for name in ("acospi", "asinpi", "atanpi", "log2", "log2p1", "one_minus_square")
]


def elementwise(x, i):
    y, z, j = x[..., ::-1], lax.complex(x, x * 2), i[:, :1]
    tame = jnp.clip(jnp.nan_to_num(x), -3, 3)
    special = ("igamma", "igamma_grad_a", "igammac", "zeta")  # these loop for long on infinity
    of_one = FUNCTIONS.keys() - {*ON_INTEGERS, *OF_TWO.split(), *APART.split()}
    return {
        **{name: FUNCTIONS[name](x) for name in sorted(of_one)},
        **{name: FUNCTIONS[name](x, y) for name in OF_TWO.split() if name not in special},
        **{name: FUNCTIONS[name](tame + 4, tame[..., :1] + 5) for name in special},
        **{name: FUNCTIONS[name](i, j) for name in ON_INTEGERS},
        "integers": [lax.div(i, j), lax.rem(i, j), i // 3, i % 3, ~i, i**3, abs(i), jnp.sign(i)],
        "bits": [lax.clz(i), lax.population_count(i), x.view("i4")],
        "bools": [
            (i > 0) & (j < 0),
            (i > 0) | (j < 0),
            (i > 0) ^ (j < 0),
            ~(i > 0),
            (i > 0) < (j > 0),
        ],
        "complex": [lax.conj(z), z.real, z.imag, abs(lax.complex(tame, tame))],
        "clamp": lax.clamp(y, x, 0.5),
        "gamma": [lax.polygamma(1.0, tame + 4), lax.betainc(tame + 4, 2.0, tame / 7 + 0.5)],
        "powers": [x**2, x**3, x**-2, lax.pow(x, i[..., None]), 2.0**x],
        "round": [lax.round(x * 2), jnp.round(x), lax.reduce_precision(x, 5, 2)],
        "casts": [x.astype(t) for t in ("int8", "uint32", "bool", "bfloat16", "complex64")],
        "promotion": [i / 2, i * 0.5, i.astype("u1") + np.int8(3), x.astype("f2") * 2],
        "select": [jnp.where(x > 0, x, 0), lax.select_n(i % 3, i, -i, i * 2)],
        "same": [lax.optimization_barrier(x), jnp.copy(x), jax.device_put(x)],
        "newer": {
            name: getattr(lax, name)(*[x, y, tame][:n]) for name, n in NEWER if hasattr(lax, name)
        },
        "series": [jnp.sinc(x), jnp.polyval(np.float32([1, -2, 3]), tame), jnp.empty_like(i) * 0],
        "sum_of_slopes": jax.grad(lambda t: jnp.sum(jnp.sin(t) * t))(tame),
    }


def shapes(x, i):
    b, n, _ = x.shape
    return {
        "views": [x.T, x[:, None], x[..., :1].squeeze(2), jnp.broadcast_to(i, (2, b, n))],
        "reshape": [x.reshape(-1, 4), x.reshape(n, b, 2, 2), lax.reshape(x, (4, b * n), (2, 0, 1))],
        "made": [jnp.arange(n), jnp.tri(b, n), jnp.full((b, 2), n), jnp.eye(n, dtype=bool)],
        "closed_over": [x + np.arange(4.0), i + np.array([3]), jnp.ones(2), x, x],
        "size": x / n + jnp.sqrt(b * n),
        "joined": [jnp.concatenate([x, x * 2], 1), jnp.stack([i, -i], 1), *jnp.unstack(x, axis=2)],
        "split": [*jnp.split(x, 2, 2), *lax.split(x, (1, n - 1), 1)],
        "slices": [x[:, 1:], x[:, ::2], x[:, ::-1], x[:, -1], x[:, :11], x[:, 2:], x[:, :-2]],
        "slice": lax.slice(x, (1, 1, 0), (b, n, 4), (1, 3, 2)),
        "pad": [jnp.pad(i, ((1, 0), (2, 3))), lax.pad(x, 7.0, [(0, 1, 1), (-1, 2, 2), (1, -1, 0)])],
        "moved": [jnp.flip(x), jnp.roll(x, 2, 1), jnp.tile(i, (2, 3)), jnp.repeat(i, 2, 1)],
    }


def reductions(x, i):
    flags, both = i > 0, (0, 1)
    return {
        "sums": [x.sum(1), x.sum(), i.sum(both), x.mean(1), x.var(1), (i % 3 + 1).prod(0)],
        "broadcast": jnp.broadcast_to(x[:, :1], x.shape).sum(1),
        "extremes": [i.max(1), i.min(), jnp.nan_to_num(x).max(both), jnp.nanmin(x, 1)],
        "flags": [flags.all(1), flags.any(0), flags.sum(), flags.max(1)],
        "places": [x.argmax(1), x.argmin(0), i.argmax(), flags.argmax(1)],
        "running": [x.cumsum(1), lax.cumprod(x, 0, True), lax.cummax(i, 1), lax.cummin(i, 1, True)],
        "running_floats": [lax.cummax(x, 1), lax.cummin(x, 0)],
        "sorted": [jnp.sort(x, 1), jnp.argsort(x, 1), jnp.argsort(i, 0, descending=True)],
        "keys": lax.sort((i % 2, i % 3, i), 1, num_keys=2),
        "top": [lax.top_k(i, 3), lax.top_k(x[..., 0], 3)],
        "softmax": [jax.nn.softmax(x, 1), jax.nn.log_softmax(x, 0), jax.nn.logsumexp(x, 1)],
    }


def products(x, i):
    conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NWC", "WIO", "NWC"))
    image, narrow = x[:, :, None] * jnp.tanh(i[:, None, :, None]), x.astype("bfloat16")
    window = functools.partial(lax.reduce_window, window_strides=(1, 2, 1))
    first = jnp.moveaxis(image, 3, 1)
    return {
        "weights": [x @ WEIGHT[:, 0], jnp.tensordot(x, WEIGHT, 1), WEIGHT[:, 0].T @ x[0, 0]],
        "einsum": [jnp.einsum("bnd,bmd->bnm", x, x), jnp.einsum("bnd,bne->de", x, x), i @ i.T],
        "outer": jnp.einsum("bn,bd->nbd", x[..., 0], x[:, 0]),
        "ones": jnp.ones(x.shape[1]) @ x,
        "widened": jnp.matmul(narrow, narrow[0, :4], preferred_element_type="f4"),
        "conv": [conv(x, FILTER, [step], pad) for step in (1, 2, 3) for pad in ("SAME", "VALID")],
        "dilated": [
            conv(x, FILTER, [1], [(2, -1)], [2], [2]),
            conv(x, FILTER, [1], "SAME", None, [2]),
        ],
        "grouped": conv(x, FILTER[:, :2], [1], "SAME", feature_group_count=2),
        "nchw": lax.conv(first, np.stack([FILTER.T] * 2, 3), (2, 1), "SAME"),
        "pools": [
            window(x, start, combine, (1, 3, 1), padding=pad)
            for start, combine in [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)]
            for pad in ("SAME", "VALID", [(0, 0), (1, 1), (0, 0)])
        ],
        "pool_3d": lax.reduce_window(first, 0.0, lax.add, (1, 2, 2, 2), (1, 1, 2, 2), "VALID"),
        "pool_ints": lax.reduce_window(i, np.int32(-(2**31)), lax.max, (2, 2), (1, 1), "SAME"),
    }


def indexing(x, i):
    b, n, _ = x.shape
    rows, once = jnp.arange(b)[:, None], jnp.arange(n) * 2 - 7
    at = x.at[rows, i]
    return {
        "read": [x[rows, i], x[i], x[:, i[0]], jnp.asarray(WEIGHT)[i], x[i, i, i]],
        "modes": [at.get(mode="fill"), at.get(mode="clip"), i.at[i].get(mode="fill", fill_value=7)],
        "take": [jnp.take(x, i, 1), jnp.take_along_axis(x[..., 0], i, 1), jnp.take(i > 0, i, 0)],
        "small": jnp.take(x, i.astype("u1"), 1),
        "combine": [at.add(x), at.subtract(x), at.max(x), at.min(x), at.add(x, mode="clip")],
        "multiply": at.multiply(2.0),
        "set": [
            x.at[:, once].set(x, wrap_negative_indices=False),
            x.at[:, -1].set(0),
            x.at[1:].set(x[:-1]),
        ],
        "windows": [
            lax.dynamic_slice(x, (i[0, 0], i[0, 1], i[0, 2]), (2, 3, 2)),
            lax.dynamic_slice_in_dim(x, i[1, 0], n - 2, 1),
            lax.dynamic_update_slice(x, -x[1:, :3], (i[0, 0], i[0, 1], 0)),
            jax.vmap(lambda row, k: lax.dynamic_slice_in_dim(row, k, 2))(x, i[:, 0]),
            jax.vmap(lambda row, k: lax.dynamic_update_slice_in_dim(row, -row[1:], k, 0))(
                x, i[:, 0]
            ),
        ],
        "segments": jax.ops.segment_sum(x[0], i[0], 5),
    }


def control(x, i):
    def double(limit):
        return lax.while_loop(lambda k: k < limit, lambda k: k * 2, 1)

    def step(total, row):
        return total * 0.5 + row @ WEIGHT[:, 0, :4], total.sum(0)

    branches = [lambda x: x + 1, lambda x: x.cumsum(1), lambda x: x * i[..., None]]
    return {
        "scan": [lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=back) for back in (False, True)],
        "steps": [lax.fori_loop(0, n, lambda k, y: y + k, x) for n in (3, i[0, 0], x.shape[1])],
        "while": [double(i.sum()), jax.vmap(double)(i[:, 0])],
        "cond": [lax.cond(i[0, 0] > 0, *branches[:2], x), lax.switch(i[0, 1] % 5 - 1, branches, x)],
        "calls": [
            jax.checkpoint(jnp.sin)(x),
            jax.jit(jnp.cos)(x),
            jax.nn.relu(x),
            jax.nn.softplus(x),
        ],
        "platform": lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
        "map": lax.map(lambda row: row.sum(0), x),
    }


FAMILIES = [elementwise, shapes, reductions, products, indexing, control]


def draw(rng, b, n, is_wild):
    x = rng.normal(size=(b, n, 4)).astype("f4")
    if is_wild:
        x.flat[rng.choice(x.size, 6, replace=False)] = np.nan, np.inf, -np.inf, 0, -0.0, 1
    return x, rng.integers(-2 * n, 2 * n, (b, n), "i4")


@pytest.mark.parametrize("family", FAMILIES)
def test_one_padded_program_has_jaxs_results_and_saves_without_an_export(family, tmp_path):
    model = compiled(family, *TYPES, buckets={"b": [8], "n": [16]})
    rng, reference = np.random.default_rng(2), jax.jit(family)
    for is_wild in (False, True, True):
        x, i = draw(rng, 5, 9, is_wild)
        assert_as_jax(model(x, i), reference(x, i))
    assert model.explain().endswith("default.\nCompiled for b <= 8, n <= 16.")
    assert "kernel" not in saved_ops(model, tmp_path / "model")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_has_them_at_exact_and_at_other_padded_sizes(family, tmp_path):
    compiled(family, *TYPES).save(tmp_path / "model")
    model, rng = maxjax.load(tmp_path / "model"), np.random.default_rng(3)
    for b, n in [(6, 12), (7, 14), (8, 16)]:
        for is_wild in (False, True, True):
            x, i = draw(rng, b, n, is_wild)
            assert_as_jax(model(x, i), jax.jit(family)(x, i))


def test_the_families_use_every_entry():
    def names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in core.jaxprs_in_params(equation.params):
                yield from names(inner)

    arrays = draw(np.random.default_rng(0), 5, 9, False)
    used = {name for f in FAMILIES for name in names(jax.make_jaxpr(f)(*arrays).jaxpr)}
    # These have tests of their own, or need named sizes, a mesh or an internal transform.
    others = "dim_as_value custom_vjp_call call closed_call name sharding_constraint stage"
    lacking = {name for name in (*dict(NEWER), "polynomial") if not hasattr(lax, f"{name}_p")}
    assert TABLE.keys() - used - lacking <= {*others.split(), "empty"}
