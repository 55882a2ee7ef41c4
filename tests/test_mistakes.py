"""Ordinary mistakes, and the habits of other libraries: each error names its cause."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, MaxjaxError, Tensor, custom, nn, random
from maxjax import functional as F
from maxjax.driver import CPU, Buffer
from maxjax.graph import Dim, Weight
from tests.support import assert_same, compile_graph, tensor_type

pytestmark = pytest.mark.bulk

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def ones(*shape, dtype=np.float32):
    return Tensor(np.ones(shape, dtype))


def record(forward, *shapes):
    return Graph("mine", forward, [tensor_type(DType.float32, shape) for shape in shapes])


def adder():
    return compile_graph(F.add, *[tensor_type(DType.float32, ["n", 3])] * 2)


def load_weighted(registry):
    weight = Weight("layer.bias", DType.float32, [2], ones().device)
    InferenceSession().load(record(lambda x: x + weight, [2]), weights_registry=registry)


def layer(kind, *sizes, **options):
    with F.lazy():
        return kind(*sizes, **options)


def load_linear(**state):
    layer(nn.Linear, 3, 2, bias=False).load_state_dict(state)


class Unlisted(nn.Module):
    def __init__(self):
        self.layers = []
        self.layers.append(nn.RMSNorm(3))


def call_kernel(kernel, x):
    custom.register("mistaken")(kernel)
    F.custom("mistaken", x.device, [x], [x.type])


# Each is a call, on a float32[2, 3] tensor, and what its error says.
OPS = {
    "channels first": (lambda x: F.conv2d(ones(1, 3, 8, 8), ones(2, 2, 3, 4)), "channels-first"),
    "PyTorch's filter": (lambda x: F.conv2d(ones(1, 8, 8, 3), ones(4, 3, 5, 5)), "PyTorch's order"),
    "swapped scatter": (lambda x: F.scatter(x, ones(2, 3, dtype=int), x), "updates come before"),
    "swapped scatter_nd": (lambda x: F.scatter_nd(x, ones(1, 1, dtype=int), x), "may be swapped"),
    "float indices": (lambda x: F.gather(x, Tensor([0, 1]), 0), "indices must hold integers"),
    "list operand": (lambda x: F.relu([1, 2]), r"got list.*Tensor\(values\)"),
    "no list to concat": (lambda x: F.concat(x, x), "must be a sequence of tensors"),
    "no broadcast": (lambda x: x + ones(2), r"\[2, 3\] and rhs \[2\] do not broadcast"),
    "no transpose": (lambda x: x @ x, "one size, got 3 and 2"),
    "bad axis": (lambda x: F.sum(x, 2), "axis 2 is out of range"),
    "dim": (lambda x: F.softmax(x, dim=1), "unexpected keyword argument 'dim'"),
    "unlisted sizes": (lambda x: F.reshape(x, 3, 2), "reshape: .*shape as one list"),
    "NumPy's split": (lambda x: F.split(x, [1, 2]), "not the places to cut"),
    "PyTorch's pad": (lambda x: F.pad(x, [1, 1]), "for every axis, the first axis first"),
    "float mask": (lambda x: F.where(x, x, x), "condition must be bool"),
    "two devices": (lambda x: x.to(CPU(0)) + x.to(CPU(1)), "on cpu:0 but rhs is on cpu:1"),
}

TENSORS = {
    "float index": (lambda x: x[1.0], "index must be an integer, got 1.0"),
    "mask index": (lambda x: x[x], "or be a bool mask"),
    "float count": (lambda x: range(ones()), "must hold integers, got float32"),
    "reshape(3, 2)": (lambda x: x.reshape(3, 2), "reshape: .*shape as one list"),
    "permute(1, 0)": (lambda x: x.permute(1, 0), "dims as one list"),
    "zeros(2, 3)": (lambda x: Tensor.zeros(2, 3), "zeros: .*shape as one list"),
    "sum(dim=)": (lambda x: x.sum(dim=0), "axis= in place of dim="),
    "keepdim": (lambda x: x.mean(keepdim=True), "keepdims= in place of keepdim="),
    "clip(0, 1)": (lambda x: x.clip(0, 1), r"takes \(\*, min=None, max=None\)"),
    "positional dtype": (lambda x: Tensor([1], DType.int32), r"Tensor: .*\*, dtype=None"),
    "to a string": (lambda x: x.to("cpu"), r"got 'cpu'.*Use CPU\(\)"),
    "to a dtype": (lambda x: x.to(DType.int32), r"\.cast\(dtype\)"),
    "truth": (lambda x: bool(x), r"one element.*shape \[2, 3\]"),
    "digits": (lambda x: round(x, 2), r"round\(x.item\(\), 2\)"),
    "ragged": (lambda x: Tensor([[1, 2], [3]]), "ragged"),
    "store into an array": (lambda x: F.buffer_store(jnp.asarray(A), x), "Wrap it in a Tensor"),
    "list to a buffer": (lambda x: Buffer.from_numpy([1, 2]), "needs an array, got list"),
}

GRAPHS = {
    "another graph": (
        lambda x: record(lambda y: y + Graph("other", F.relu, [x.type]).inputs[0], [2, 3]),
        "graph 'other' is used in the graph 'mine'",
    ),
    "reading": (lambda x: record(lambda y: F.relu(y).tolist(), [2]), "symbolic"),
    "branching": (lambda x: record(lambda y: y if y > 0 else -y, []), "F.where or F.cond"),
    "NumPy": (lambda x: record(np.tanh, [2]), "symbolic, so NumPy cannot read it"),
    "JAX": (lambda x: record(jnp.tanh, [2]), "symbolic, so JAX cannot read it"),
    "loop over a name": (lambda x: record(lambda y: range(y.shape[0]), ["n"]), "n has no value"),
    "two names": (lambda x: record(F.add, ["n"], ["m"]), "n is not m.*F.rebind"),
    "size -1": (lambda x: record(F.relu, [-1, 3]), "use a name"),
    "dict of outputs": (lambda x: record(lambda y: {"y": y}, [2]), "in a list, got dict"),
    "tensor for a type": (lambda x: Graph("mine", input_types=[x]), "tensor.type"),
    "store to an input": (lambda x: record(lambda y: F.buffer_store(y, y), [2]), "BufferType"),
    "no output": (lambda x: InferenceSession().load(record(None, [2])), r"graph\.output"),
    "loop that grows": (
        lambda x: record(lambda y: F.while_loop(y, F.any, lambda z: F.concat([z, z])), [2]),
        r"body must return float32\[2\], got float32\[4\]",
    ),
}

MODELS = {
    "missing weight": (
        lambda x: load_weighted({"layer.b": A}),
        "'layer.bias' is missing.*'layer.b'",
    ),
    "unnamed weights": (lambda x: load_weighted([A]), "must map names to arrays, got list"),
    "input dtype": (lambda x: adder()(A, A.astype(float)), "input 1 must be float32, got float64"),
    "input rank": (lambda x: adder()(A[0], A), r"input 0 must have shape \[n, 3\], got \[3\]"),
    "two sizes": (lambda x: adder()(A, A[:1]), r"n = 2, got \[1, 3\]"),
    "list of inputs": (lambda x: adder()([A, A]), r"model\(\*inputs\)"),
    "list of results": (lambda x: adder()(adder()(A, A), A), "returns a list"),
    "loading a module": (lambda x: InferenceSession().load(nn.RMSNorm(3)), r"module\.compile"),
}

MODULES = {
    "width": (lambda x: layer(nn.Linear, 2, 3)(x), r"match in_dim, 2, got shape \[2, 3\]"),
    "channels first": (lambda x: layer(nn.Conv2d, 2, 3, 4)(ones(1, 3, 8, 8)), "permute=True"),
    "channels last": (
        lambda x: layer(nn.Conv2d, 2, 3, 4, permute=True)(ones(1, 8, 8, 3)),
        "permute=False",
    ),
    "PyTorch's Conv2d": (lambda x: nn.Conv2d(3, 8, kernel_size=2), r"takes \(kernel_size, in_ch"),
    "PyTorch's Embedding": (lambda x: nn.Embedding(10, 4), r"takes \(vocab_size, \*, dim=None"),
    "parameters()": (lambda x: nn.RMSNorm(3).parameters(), "properties, not methods"),
    "prefixed weight": (lambda x: load_linear(fc_weight=A), "'weight' is missing.*'fc_weight'"),
    "transposed weight": (lambda x: load_linear(weight=A.T), "Transpose it"),
    "weight dtype": (lambda x: load_linear(weight=A.astype(float)), "float64.*Cast it"),
    "plain list": (lambda x: Unlisted().load_state_dict({"layers.0.weight": A[0]}), "ModuleList"),
    "list to Sequential": (lambda x: nn.Sequential([F.relu]), r"Sequential\(\*modules\)"),
}

TRANSFORMS = {
    "branching": (jax.jit(lambda x: x if x[0, 0] else -x), "cannot be read under jax.jit"),
    "traced axis": (lambda x: jax.jit(F.sum)(x, 1), "axis must be .*fixes what is compiled"),
    "no key": (jax.jit(random.normal_like), "key is required under jax.jit"),
    "seed for a key": (lambda x: random.uniform([2], key=0), r"jax\.random\.key\(seed\)"),
    "outer store": (lambda x: jax.jit(lambda y: F.buffer_store(x, y))(A), "store would be lost"),
    "jit of a model": (lambda x: jax.jit(adder())(A, A), "model cannot run under jax.jit"),
}

EXTENSIONS = {
    "unknown op": (lambda x: F.custom("softmax", x.device, [x], [x.type]), "'maxjax.softmax'"),
    "kernel returns": (lambda x: call_kernel(lambda a, b: a[...], x), "kernel returns a value"),
    "no output ref": (lambda x: call_kernel(lambda a: None, x), "does not fit the kernel"),
    "one tensor": (lambda x: F.allreduce_sum(x), "a list with an item per device"),
    "one device": (lambda x: F.allreduce_sum([x, x]), "must not repeat a device"),
    "no mapped axis": (lambda x: F.allreduce_sum([x], axis_name="d"), "'d' names no mapped axis"),
}

AREAS = {
    "ops": OPS,
    "tensors": TENSORS,
    "graphs": GRAPHS,
    "models": MODELS,
    "modules": MODULES,
    "transforms": TRANSFORMS,
    "extensions": EXTENSIONS,
}
MISTAKES = {f"{area}: {name}": case for area in AREAS for name, case in AREAS[area].items()}


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_the_error_names_the_cause(mistake, cause):
    with pytest.raises(MaxjaxError, match=f"(?s){cause}"):
        mistake(Tensor(A))


@pytest.mark.parametrize(
    ("make", "name", "advice"),
    [
        (ones, "numpy", "to_numpy"),
        (ones, "astype", "cast"),
        (ones, "dim", "rank"),
        (ones, "backward", "jax.grad"),
        (ones, "unheard_of", "no attribute 'unheard_of'"),
        (lambda: Buffer.from_numpy(A), "numpy", "to_numpy"),
        (lambda: record(F.relu, []).inputs[0], "item", "symbolic"),
        (nn.Module, "named_parameters", r"Use \.parameters"),
        (nn.Module, "requires_grad_", "freeze"),
    ],
)
def test_an_attribute_of_another_library(make, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(make(), name)


def test_a_typo_in_a_property_is_not_hidden():
    class Mistyped(nn.Module):
        train = property(lambda self: self.trainning)

    with pytest.raises(AttributeError, match="'trainning'"):
        _ = Mistyped().train


def test_jax_refuses_a_loss_that_is_a_tensor_or_keeps_its_axis():
    with pytest.raises((TypeError, ValueError), match=r"jax\.numpy\.array|scalar-output"):
        jax.grad(lambda x: x.sum(None, keepdims=False))(Tensor(A))
    with pytest.raises(TypeError, match=r"scalar-output.*shape: \(1,\)"):
        jax.grad(lambda x: F.sum(x, None))(A)


@pytest.mark.parametrize(
    "function", [np.sum, np.mean, np.max, np.var, np.squeeze, np.argmax, np.sort]
)
def test_numpy_functions_keep_their_own_meaning(function):
    assert_same(function(Tensor(A[None])), function(A[None]))


def test_jax_makes_an_array_like_a_tensor():
    assert_same(jnp.zeros_like(Tensor(A)), np.zeros_like(A))


def test_a_static_dim_is_a_number_beside_arrays():
    width = Tensor(A).shape[1]
    assert_same(A / np.sqrt(width), A / np.sqrt(3))
    assert_same(A * width, A * 3)
    assert_same(jnp.asarray(A) / width, A / 3)
    assert divmod(width, 2) == (1, 1) and np.int64(2) * Dim("n") == Dim("n") * 2


def test_a_store_into_a_deep_copy_leaves_the_module():
    model = nn.Sequential(nn.RMSNorm(2))
    twin = copy.deepcopy(model)
    twin[0].weight[0] = 5
    assert (model[0].weight.tolist(), twin[0].weight.tolist()) == ([1, 1], [5, 1])


def test_a_slice_of_a_sequential_can_be_called():
    assert_same(nn.Sequential(F.negate, F.abs, F.exp)[:1](Tensor(A)), -A)


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_the_jacobian_of_a_tensor_is_a_tensor(jacobian):
    assert_same(jacobian(F.square)(Tensor(A[1])) + 0, np.diag(2 * A[1]))
