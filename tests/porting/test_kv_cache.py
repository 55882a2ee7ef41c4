"""A paged cache's inputs, and the manager that makes them."""

from types import SimpleNamespace

import pytest

from maxjax import BufferType, DType, Graph, InferenceSession, TensorType
from maxjax.graph.nn import kv_cache
from maxjax.kv_cache import InsufficientBlocksError, PagedKVCacheManager, load_kv_manager
from tests.porting.layers import CPU, DEVICES, F32

pytestmark = pytest.mark.bulk


def params(**options):
    return kv_cache.KVCacheParams(
        F32, 6, 8, 5, **{"devices": DEVICES[:2], "page_size": 4} | options
    )


def test_sizes_and_types():
    assert (params().shape_per_block, params().bytes_per_block) == ([2, 5, 4, 3, 8], 7680)
    inputs, device, batch = params().get_symbolic_inputs(), DEVICES[1], "replica_0_batch_size"
    expected = [
        BufferType(F32, ["total_num_pages", 2, 5, 4, 3, 8], device),
        TensorType(DType.uint32, [batch], device),
        TensorType(DType.uint32, [batch, "replica_0_max_num_pages"], device),
        TensorType(DType.uint32, ["replica_0_steps_remaining", 2], CPU),
        TensorType(DType.int64, [4], CPU),
    ]
    assert list(inputs[1]) == inputs[1].flatten() == inputs.flatten()[5:] == expected
    assert (len(inputs), inputs[1][2], inputs[1].kv_scales) == (2, inputs[1].lookup_table, None)
    both = kv_cache.MultiKVCacheParams.from_params(params(), params()).get_symbolic_inputs()
    assert (list(both), both.flatten()) == ([inputs] * 2, inputs.flatten() * 2)


def test_values_are_grouped_by_device():
    with Graph("cache", input_types=params().get_symbolic_inputs().flatten()) as graph:
        _, cache = kv_cache.unflatten_ragged_attention_inputs(graph.inputs, n_devices=2)
        given = [x.type for x in (*cache, cache.dispatch_metadata.tensor)]
        assert given == [x.type for x in graph.inputs[5:]] and cache[0] is cache.kv_blocks
        with pytest.raises(ValueError, match="5 inputs with n_devices=1, got 10"):
            kv_cache.unflatten_ragged_attention_inputs(graph.inputs, n_devices=1)
        with pytest.raises(ValueError, match="int64 vector"):
            kv_cache.AttentionDispatchMetadata(cache.cache_lengths)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": DEVICES}, "4 devices do not divide n_kv_heads"),
        ({"page_size": 0}, "page_size must be 1 or more"),
        ({"is_mla": True}, "is_mla must be False"),
        ({"data_parallel_degree": 2}, "data_parallel_degree must be 1"),
    ],
)
def test_bad_params(options, message):
    with pytest.raises(ValueError, match=message):
        params(**options)


class Tokens(SimpleNamespace):
    def __len__(self):
        return self.processed_length + self.active_length


def request(name, cached, new):
    return SimpleNamespace(
        request_id=name, tokens=Tokens(processed_length=cached, active_length=new)
    )


@pytest.fixture
def manager():
    return PagedKVCacheManager(params(), InferenceSession(), 5, max_batch_size=2)


def test_the_inputs_of_a_run(manager):
    batches = [[request("a", 6, 1), request("b", 0, 2)]]
    with manager.reserve(batches, num_steps=3):
        a, b = (manager.get_req_blocks(name, 0) for name in "ab")
        assert (len(a), len(b), len({*a, *b}), manager.get_num_used_pages(0)) == (3, 1, 4, 4)
        inputs = list(manager.runtime_inputs(batches, 3))
        types = params().get_symbolic_inputs().flatten()
        assert [(x.dtype, x.device) for x in inputs] == [
            (x.dtype, x.device.to_device()) for x in types
        ]
        assert inputs[5].shape == (5, 2, 5, 4, 3, 8) and not inputs[5].to_numpy().any()
        expected = [[6, 0], [a, [*b, 5, 5]], [[2, 7], [1, 8], [1, 9]], [2, 2, 1, 7]]
        assert [x.tolist() for x in inputs[1:5]] == [x.tolist() for x in inputs[6:]] == expected
        assert manager.runtime_inputs(batches).inputs[0].lookup_table.tolist() == [a[:2], [*b, 5]]
        wide = manager.runtime_inputs(batches, max_cache_length=17).inputs[1]
        assert wide.lookup_table.shape == (2, 5) and wide.blocks is inputs[5]
        manager.step(batches)
    assert (manager.contains("a", 0), manager.get_num_used_pages(0)) == (False, 0)


def test_a_full_cache_gives_no_pages_until_some_are_released(manager):
    first, second = request("a", 0, 13), request("b", 0, 5)
    with pytest.raises(InsufficientBlocksError, match="2 more pages for 5 tokens, but 1 of 5"):
        manager.reserve([[first, second]]).__enter__()
    for each in (first, second):
        manager.claim(each.request_id, 0)
    manager.alloc(first, 0)
    with pytest.raises(InsufficientBlocksError):
        manager.alloc(second, 0)
    assert manager.get_req_blocks("b", 0) == []
    manager.release("a", 0)
    manager.alloc(second, 0)
    assert (manager.get_num_used_pages(0), manager.get_num_pages(0)) == (2, 5)


A = request("a", 0, 4)
MISTAKES = {
    "claimed already": lambda manager: manager.claim("a", 0),
    "release: the request 'b' is not claimed": lambda manager: manager.release("b", 0),
    "alloc: the request 'b' is not claimed": lambda manager: manager.alloc(request("b", 0, 1), 0),
    "one replica, so replica_idx": lambda manager: manager.claim("b", 1),
    "a list of one list": lambda manager: manager.runtime_inputs([A]),
    "needs 2 pages, and has 1": lambda manager: manager.runtime_inputs([[A]], 2),
    "max_cache_length is 3": lambda manager: manager.runtime_inputs([[A]], max_cache_length=3),
    "max_batch_size is 2, got 3": lambda manager: manager.runtime_inputs([[A] * 3]),
    "in the batch twice": lambda manager: manager.runtime_inputs([[A] * 2]),
    "num_steps must be 1 or more": lambda manager: manager.alloc(A, 0, 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(manager, message):
    with manager.reserve([[A]]), pytest.raises(ValueError, match=message):
        MISTAKES[message](manager)


def test_a_loaded_manager_has_the_pages_that_fit_or_are_needed():
    usual, session = params(page_size=128), InferenceSession()
    page = usual.bytes_per_block
    managers = [load_kv_manager(usual, 2, 129, session, n) for n in (4 * page - 1, 9 * page)]
    assert [manager.get_num_pages(0) for manager in managers] == [3, 4]
    with pytest.raises(RuntimeError, match=f"a page takes {page} bytes"):
        load_kv_manager(usual, 2, 129, session, page - 1)
    with pytest.raises(ValueError, match="multiple of 128"):
        load_kv_manager(params(), 2, 129, session, page)
