"""Modes, buffers, freezing, initializers, and the layers that use them."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from maxjax import MaxjaxError, Tensor, nn, random
from maxjax import functional as F
from tests.support import assert_matches, assert_same, tensor_type

pytestmark = pytest.mark.bulk

X = np.random.default_rng(0).normal(1, 2, (6, 4)).astype(np.float32)
SEQUENCES, KEY = X.reshape(2, 3, 4), jax.random.key(0)


def network():
    return nn.Sequential(nn.BatchNorm(4, momentum=0.5), nn.Dropout(), nn.Linear(4, 2))


def assert_saw_one_batch(norm):
    assert_same(norm.running_mean, X.mean(0) / 2)
    assert_same(norm.running_var, (1 + X.var(0, ddof=1)) / 2)


def test_modes_reach_every_descendant_and_restore_the_structure():
    model = network()
    structure = jax.tree.structure(model)
    assert model.training and model.eval() is model
    assert [layer.training for layer in pickle.loads(pickle.dumps(model))] == [False] * 3
    assert structure != jax.tree.structure(model)
    assert structure == jax.tree.structure(model.train())


def test_buffers_are_saved_and_copied_but_are_no_parameters():
    model = nn.Sequential(nn.BatchNorm(4, momentum=0.5))
    assert [name for name, _ in model.parameters] == ["0.weight", "0.bias"]
    before, twin = model.state_dict(), copy.deepcopy(model)
    model(Tensor(X))
    assert before["0.running_mean"].tolist() == twin[0].running_mean.tolist() == [0] * 4
    twin.load_state_dict(model.state_dict())
    assert_saw_one_batch(twin[0])
    with pytest.raises(MaxjaxError, match=r"model\.eval\(\)"):
        twin.compile(tensor_type("float32", ["n", 4]))
    compiled = twin.eval().compile(tensor_type("float32", ["n", 4]))
    assert_same(compiled(X), (X - X.mean(0) / 2) / np.sqrt((1 + X.var(0, ddof=1)) / 2 + 1e-5))


def test_a_step_moves_the_statistics_and_only_the_trainable_parameters():
    model = network().freeze().unfreeze(["2.w*"])
    choices = {True: optax.adamw(0.1, weight_decay=1), False: optax.set_to_zero()}
    optimizer = optax.multi_transform(choices, nn.trainable)

    def loss(model, key):
        with random.using_key(key):
            return F.cross_entropy(model(jnp.asarray(X)), np.zeros(6, np.int32)), model

    @jax.jit
    def step(model, state, key):
        gradients, model = jax.grad(loss, has_aux=True)(model, key)
        return optax.apply_updates(model, optimizer.update(gradients, state, model)[0])

    stepped = step(model, optimizer.init(model), KEY)
    assert_saw_one_batch(stepped[0])
    before, after = model.state_dict(), stepped.state_dict()
    changed = [name for name in before if before[name].tolist() != after[name].tolist()]
    assert changed == ["2.weight", "0.running_mean", "0.running_var"]
    assert list(stepped.state_dict(frozen=False)) == changed


def test_a_tied_parameter_is_frozen_under_all_its_names():
    model = nn.ModuleDict(a=nn.RMSNorm(2), b=nn.RMSNorm(2))
    model.b.weight = model.a.weight
    assert jax.tree.leaves(nn.trainable([model.freeze("b.*"), 1.0])) == [False, True]
    assert jax.tree.leaves(nn.trainable(model.unfreeze(lambda name: name[0] == "a"))) == [True]


def test_subclasses_keep_their_own_use_of_the_new_names():
    @nn.module_dataclass
    class Fields(nn.Module):
        train: str
        training: bool
        state_dict: int

    class Trainer:
        def train(self, data):
            return f"trained on {data}"

    class Mixed(nn.Module, Trainer):
        def __init__(self):
            self.training, self.eval = "a schedule", 3

    model = nn.ModuleDict(fields=Fields("set", True, 1), mixed=Mixed()).eval()
    assert model.fields == Fields("set", False, 1)
    assert (model.mixed.training, model.mixed.eval) == ("a schedule", 3)
    assert model.mixed.train("text") == "trained on text"


def test_a_module_dict_is_a_mapping_of_children():
    model = nn.ModuleDict({"b": nn.RMSNorm(2), "a": F.relu}, gain=Tensor(2)).eval().freeze()
    model.apply_to_local_parameters(lambda _, x: x + 1)
    for twin in jax.tree.map(lambda x: x, model), pickle.loads(pickle.dumps(model.b)), model:
        assert not twin.training
    assert list(copy.deepcopy(model)) == ["b", "a", "gain"]
    assert {n: x.tolist() for n, x in model.parameters} == {"gain": 3, "b.weight": [1, 1]}
    assert model.pop("a") is F.relu and "a" not in model and len(model) == 2


def test_a_plain_container_of_modules_warns_once():
    class Hiding(nn.Module):
        def __init__(self):
            self.first = nn.Dropout()
            self.aliases, self.sizes = [self.first], [1, 2]
            self.layers, self.heads = [nn.Dropout()], {"a": [nn.Dropout()]}

    with pytest.warns(UserWarning) as caught:
        Hiding(), Hiding()
    assert [str(w.message).split()[-1] for w in caught] == ["nn.ModuleList.", "nn.ModuleDict."]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("scheme", "variance"),
    [
        (nn.init.lecun_normal(), 1 / 60),
        (nn.init.lecun_uniform(2), 4 / 60),
        (nn.init.xavier_normal(), 2 / 660),
        (nn.init.xavier_uniform(), 2 / 660),
        (nn.init.kaiming_normal(), 2 / 60),
        (nn.init.kaiming_uniform(mode="fan_out"), 2 / 600),
        (nn.init.normal(0.1), 0.01),
    ],
)
def test_a_scheme_finds_the_fans_of_each_layout(scheme, variance):
    random.set_seed(0)
    with F.lazy():
        convolutions = [nn.Conv1d(3, 20, 200, permute=permute) for permute in (False, True)]
        model = nn.ModuleList([nn.Linear(60, 600), nn.Embedding(600, dim=60), *convolutions])
    for layer in nn.init.apply(model, scheme):
        assert layer.weight.to_numpy().var() == pytest.approx(variance, rel=0.05)
    assert not model[0].bias.to_numpy().any()


def test_apply_keeps_ties_and_what_is_frozen():
    model = nn.ModuleList([nn.Linear(4, 2), nn.Embedding(2, dim=4), nn.RMSNorm(2)])
    model[1].weight, bias = model[0].weight, model[0].bias
    nn.init.apply(model.freeze("0.bias"), nn.init.normal(0))
    assert model[1].weight is model[0].weight and model[0].bias is bias
    assert not model[0].weight.to_numpy().any() and model[2].weight.tolist() == [1, 1]


@pytest.mark.torch
@pytest.mark.parametrize("permute", [False, True])
def test_conv1d_matches_torch(permute):
    import torch

    theirs = torch.nn.Conv1d(4, 6, 2, stride=2, padding=1, groups=2).requires_grad_(False)
    ours = nn.Conv1d(2, 4, 6, stride=2, padding=1, num_groups=2, has_bias=True, permute=permute)
    weight = theirs.weight.numpy()
    ours.load_state_dict({"weight": weight if permute else weight.T, "bias": theirs.bias})
    x = SEQUENCES.swapaxes(1, 2)
    pair = [v if permute else v.swapaxes(1, 2) for v in (x, theirs(torch.tensor(x)).numpy())]
    assert_matches(ours, pair[:1], pair[1])


@pytest.mark.torch
def test_attention_matches_torch():
    import torch

    torch.manual_seed(0)
    theirs = torch.nn.MultiheadAttention(4, 2, batch_first=True).requires_grad_(False)
    theirs.in_proj_bias.normal_()
    state = theirs.state_dict()
    for kind in "weight", "bias":
        parts = state.pop(f"in_proj_{kind}").chunk(3)
        state |= {f"{name}_proj.{kind}": part for name, part in zip("qkv", parts, strict=True)}
    ours = nn.MultiheadAttention(4, 2)
    ours.load_state_dict(state)
    memory, mask = SEQUENCES[::-1, :2].copy(), np.array([[1, 0], [1, 1], [0, 1]], bool)
    x, m, hidden, future = map(torch.tensor, (SEQUENCES, memory, ~mask, ~np.tri(3, dtype=bool)))
    want = [theirs(x, x, x, attn_mask=future)[0], theirs(x, m, -m, attn_mask=hidden)[0]]
    assert_matches(
        lambda x, m, mask: [ours(x, is_causal=True), ours(x, m, -m, mask=mask)],
        [SEQUENCES, memory, mask],
        [y.numpy() for y in want],
    )


@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_attention_with_a_head_size_and_a_scale(dropout):
    random.set_seed(0)
    x = SEQUENCES / 4
    layer = nn.init.apply(nn.MultiheadAttention(4, 3, dropout, False, head_dim=2, scale=1.5))
    weights = (getattr(layer, f"{n}_proj").weight.to_numpy() for n in "qkv")
    q, k, v = ((x @ weight.T).reshape(2, 3, 3, 2) for weight in weights)
    shares = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) * 1.5)
    mixed = np.einsum("bhqk,bkhd->bqhd", shares / shares.sum(-1, keepdims=True), v)
    want = mixed.reshape(2, 3, 6) @ layer.out_proj.weight.to_numpy().T
    assert_matches(layer, [x], want, ["graph"])
    assert "head_dim=2" in repr(layer) and "scale=1.5" in repr(layer)


def test_attention_from_a_pickle_without_a_scale():
    layer = nn.MultiheadAttention(4, 2)
    stored = pickle.dumps(layer)
    assert b"scale" not in stored
    assert_matches(pickle.loads(stored), [SEQUENCES], layer(SEQUENCES).to_numpy(), ["tensor"])


def test_attention_drops_weights_only_while_training():
    layer = nn.init.apply(nn.MultiheadAttention(4, 2, dropout=0.5, num_kv_heads=1))
    mask = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 1]], bool)
    q, k, v = (SEQUENCES @ getattr(layer, f"{n}_proj").weight.to_numpy().T for n in "qkv")
    weights = np.exp(np.einsum("bqhd,bkd->bhqk", q.reshape(2, 3, 2, 2), k) / 2**0.5)
    weights *= np.tril(mask)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    is_kept = jax.random.uniform(jax.random.fold_in(KEY, 0), weights.shape) >= 0.5

    def call(x, mask):
        with random.using_key(KEY):
            return layer(x, mask=mask, is_causal=True)

    for training, factors in (True, 2 * np.asarray(is_kept)), (False, 1):
        layer.train(training)
        mixed = np.einsum("bhqk,bkd->bqhd", weights * factors, v).reshape(2, 3, 4)
        want = np.float32(mixed @ layer.out_proj.weight.to_numpy().T)
        assert_matches(call, [SEQUENCES, mask], want, ("jit32", "graph"))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: network().freeze("lora"), "no parameter matches 'lora'"),
        (lambda: network().freeze(False), "where must be"),
        (lambda: jax.jit(nn.BatchNorm(4))(X), "pass the model in"),
        (lambda: jax.jit(nn.Dropout())(X), "using_key"),
        (lambda: nn.Dropout(2), "from 0 to 1"),
        (lambda: nn.ModuleDict(keys=F.relu), "would hide"),
        (lambda: nn.ModuleDict({"a.b": F.relu}), "dot"),
        (lambda: nn.MultiheadAttention(4, 3), "num_heads must divide embed_dim"),
        (lambda: nn.MultiheadAttention(4, 2, head_dim=0), "head_dim"),
        (lambda: nn.MultiheadAttention(4, 2, scale="1"), "scale must be a finite number"),
        (lambda: nn.MultiheadAttention(4, 2)(X), r"\[batch, length, width\]"),
        (lambda: nn.Conv1d(1, 3, 2)(SEQUENCES), "permute=True"),
        (lambda: nn.init.apply(network(), nn.init.xavier_normal), r"xavier_normal\(\)"),
        (lambda: nn.init.xavier_normal(Tensor(X)), "Make a scheme first"),
    ],
)
def test_mistakes(mistake, cause):
    with pytest.raises(MaxjaxError, match=cause):
        mistake()
