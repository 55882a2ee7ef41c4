import importlib
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import maxjax
import maxjax.experimental.nn
from maxjax.experimental import _alias

pytestmark = pytest.mark.bulk

NN_MODULES = [
    found.name.removeprefix("maxjax.experimental.")
    for found in pkgutil.walk_packages(maxjax.experimental.nn.__path__, "maxjax.experimental.nn.")
    if not re.search(r"common_layers|norm\.", found.name)
]

IMPORTED = {
    "driver": "CPU Accelerator Buffer Device DLPackArray accelerator_architecture_name",
    "dtype": "DType finfo",
    "engine": "InferenceSession Model TensorSpec",
    "engine.api": "InferenceSession Model TensorSpec",
    "experimental": "Tensor functional nn random tensor",
    "experimental.functional": "cond functional lazy max range",
    "experimental.nn": "Conv2d Embedding LayerNorm Linear Module ModuleList module_dataclass",
    "experimental.nn.rope": "RotaryEmbedding rope yarn",
    "experimental.nn.rope.yarn": "positional_embedding",
    "experimental.random": "normal seed set_seed uniform",
    "experimental.tensor": "NestedArray Number Tensor TensorType default_dtype defaults",
    "graph": "BufferType DeviceRef DimLike Graph ShapeLike TensorValue TensorValueLike Weight ops",
    "graph.ops": "allreduce buffer_load call complex random range reducescatter while_loop",
    "graph.weight": "ShardingStrategy Weight _compute_shard_range",
    "kv_cache": "InsufficientBlocksError PagedKVCacheManager load_kv_manager",
    "profiler": "Tracer traced",
    "support.math": "ceildiv",
    "graph.type": "ConvInputLayout DeviceKind FilterLayout Shape ShapeLike TensorType",
}


@pytest.mark.parametrize("name", ["functional", "random", "tensor", "nn", *NN_MODULES])
def test_experimental_re_exports_every_name(name):
    own = importlib.import_module(f"maxjax.{name}")
    twin = importlib.import_module(f"maxjax.experimental.{name}")
    assert set(twin.__all__) - set(own.__all__) <= {"group_norm", "layer_norm", "rms_norm"}
    assert set(twin.__all__) >= set(own.__all__)
    for member in own.__all__:
        value = getattr(own, member)
        assert getattr(twin, member) is value or isinstance(value, type(sys))


@pytest.mark.parametrize("path", IMPORTED)
def test_both_names_give_one_module(alias, path):
    module = importlib.import_module(f"max.{path}")
    assert module is importlib.import_module(f"maxjax.{path}")
    assert module.__spec__.name == f"maxjax.{path}"
    assert [name for name in IMPORTED[path].split() if not hasattr(module, name)] == []


def test_forms_of_import(alias):
    import max.experimental.nn.linear as linear
    import max.graph
    from max import engine
    from max.experimental import Tensor

    assert (max.graph.Graph, engine, Tensor) == (maxjax.Graph, maxjax.engine, maxjax.Tensor)
    assert linear.Linear is maxjax.nn.Linear


def test_the_modules_inside_two_of_maxs_packages(alias):
    from max.driver.driver import Device
    from max.dtype.dtype import DType

    assert (Device, DType) == (maxjax.driver.Device, maxjax.DType)


GRAPH_LAYERS = {
    "layer": "Layer LayerList Module Shardable add_layer_hook clear_hooks recursive_named_layers",
    "layer.layer": "Module",
    "layer.layer_list": "LayerList",
    "linear": "ColumnParallelLinear Linear MLP",
    "embedding": "Embedding VocabParallelEmbedding",
    "norm": "ConstantLayerNorm GroupNorm LayerNorm RMSNorm",
    "norm.rms_norm": "RMSNorm",
    "norm.layer_norm": "LayerNorm",
    "norm.group_norm": "GroupNorm",
    "rotary_embedding": "DeepseekYarnRotaryEmbedding LinearScalingParams RotaryEmbedding",
    "conv": "Conv1D Conv2d Conv3D",
    "conv_transpose": "ConvTranspose1d WeightNormConvTranspose1d",
    "comm": "Allreduce Signals",
    "comm.allreduce": "Allreduce Signals",
    "sequential": "Sequential",
    "identity": "Identity",
    "activation": "activation_function_from_name",
    "clamp": "clamp",
    "transformer": "DistributedTransformer ReturnHiddenStates ReturnLogits Transformer",
    "transformer.transformer": "LogitsPostprocessMixin ReturnLogits TransformerBlock",
    "transformer.distributed_transformer": "ShardableCallable forward_sharded_layers",
    "kv_cache": "KVCacheInputsPerDevice KVCacheParamInterface MultiKVCacheParams",
    "kv_cache.cache_params": "KVCacheParams",
    "kv_cache.input_types": "AttentionDispatchMetadata PagedCacheValues",
    "attention": "AttentionWithRope MHAMaskVariant num_heads_for_device",
    "attention.attention_with_rope": "TensorParallelAttentionWithRope _compute_shard_range",
    "attention.mask_config": "MHAMaskVariant",
    "kernels": "MHAMaskVariant flash_attention_ragged",
    "moe": "GateUpFormat MoE MoEGate StackedMoE silu_activation",
}


@pytest.mark.parametrize("path", GRAPH_LAYERS)
def test_max_nn_is_the_graph_layers(alias, path):
    module = importlib.import_module(f"max.nn.{path}")
    assert module is importlib.import_module(f"maxjax.graph.nn.{path}")
    assert [name for name in GRAPH_LAYERS[path].split() if not hasattr(module, name)] == []


def test_a_submodule_does_not_replace_its_function(alias):
    import max.experimental.nn.norm.rms_norm
    import max.nn.clamp
    from max.graph.ops.elementwise import relu
    from max.graph.ops.resize import InterpolationMode

    assert relu is max.graph.ops.relu and InterpolationMode is max.graph.ops.InterpolationMode
    assert all(map(callable, [max.nn.clamp, max.graph.ops.resize]))
    assert callable(max.experimental.nn.norm.rms_norm)
    assert max.nn.Signals is maxjax.collectives.Signals
    assert max.nn.Linear is not max.experimental.nn.Linear is maxjax.nn.Linear


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("max.nn.kv_cache.metrics", "KVCacheParams"),
        ("max.kv_cache.paged_kv_cache", "PagedKVCacheManager"),
        ("max.nn.sampling", "maxjax.functional.sample"),
        ("max.nn.attention.MultiheadAttention", "AttentionWithRope"),
        ("max.nn.DynamicRotaryEmbedding", "porting.md"),
        ("max.pipelines", "maxjax.models.load"),
        ("max.serve", "saved model"),
        ("max.experimental.torch", "porting.md"),
    ],
)
def test_what_is_left_out_says_so(alias, name, nearest):
    package, _, member = name.rpartition(".")
    message = f"(?s){name} is left out of maxjax.*{nearest}"
    with pytest.raises(ImportError, match=message):
        importlib.import_module(name)
    with pytest.raises(ImportError, match=message):
        __import__(package, fromlist=[member])


def test_the_advice_names_only_what_exists(alias):
    advice, root = " ".join(_alias._NEAREST.values()), Path(__file__).parents[2]
    assert all((root / name).exists() for name in re.findall(r"examples/\w+\.py", advice))
    assert all(map(pkgutil.resolve_name, re.findall(r"max(?:jax)?(?:\.\w+)+", advice)))


@pytest.mark.parametrize(
    "path",
    [
        "quant_config:QuantConfig",
        "linear:GPTQLinear",
        "lora:AttentionWithRopeAndLoRA",
        "attention:GPTQAttentionWithRope",
        "attention:GGUFQAttentionWithRope",
        "moe:MoEQuantized",
        "data_parallelism:split_batch",
        "kernels:fused_qkv_ragged_matmul_scaled_float8",
        "kernels:quantize_dynamic_scaled_float8",
        "kernels:quantize_static_scaled_float8",
    ],
)
def test_a_placeholder_imports_and_raises_when_it_is_called(alias, path):
    placeholder = pkgutil.resolve_name(f"max.nn.{path}")
    with pytest.raises(NotImplementedError, match=f"{path.partition(':')[2]} is left out"):
        placeholder(1, rope=None)


def test_importing_maxjax_does_not_provide_max():
    assert "max" not in sys.modules
    assert not any(isinstance(finder, _alias._MaxImporter) for finder in sys.meta_path)
