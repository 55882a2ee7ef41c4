"""What `dry_run` does without the compiler. tests/gpu_compile has the rest."""

import importlib.metadata

import pytest

import maxjax
from maxjax import TensorType, nn
from maxjax import functional as F
from maxjax._dry_run import cards, hlo

pytestmark = pytest.mark.bulk

PROGRAM = """HloModule m

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %s = f32[] add(%a, %a)
}

%body (p: bf16[4,8]) -> bf16[4,8] {
  %p = bf16[4,8]{1,0} parameter(0)
  ROOT %q = bf16[4,8]{1,0} all-to-all(%p), replica_groups=GROUPS, dimensions={0}
}

ENTRY %main (x: bf16[4,8]) -> bf16[4,8] {
  %x = bf16[4,8]{1,0} parameter(0)
  %wide = f32[4,8]{1,0} fusion(%x), kind=kLoop, calls=%sum
  %start = f32[4,8]{1,0} all-reduce-start(%wide), replica_groups={}, to_apply=%sum
  %done = f32[4,8]{1,0} all-reduce-done(%start)
  ROOT %loop = bf16[4,8]{1,0} while(%x), body=%body
}
"""


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("{{0,2},{1,3}}", (0, 2)),
        ("[2,4]<=[8]", (0, 1, 2, 3)),
        ("[4,2]<=[2,4]T(1,0)", (0, 4)),
        ("mesh['a'=2,'b'=4] {'a'}", (0, 4)),
    ],
)
def test_launches_and_collectives_are_read_from_a_program(groups, first):
    text = PROGRAM.replace("GROUPS", groups)
    assert hlo.launches(text) == 3
    assert list(hlo.collectives(text, 8)) == [
        ("all-reduce", 2 * 128 * 7 // 8, tuple(range(8))),
        ("all-to-all", 64 * (len(first) - 1) // len(first), first),
    ]


@pytest.mark.parametrize(
    ("target", "sizes", "message"),
    [
        ("a100", {"n": 1}, "a target is 'h100'"),
        ("9xh100", {"n": 1}, "up to 8"),
        ("h100", {}, "needs the size of n"),
        ("h100", {"n": 1, "m": 2}, "names 'm', but the model's dims are n"),
        ("h100", {"n": 0}, "gives n the size 0"),
        ("h100", {"n": 1}, r"CUDA plugin.* is not installed.\n.*maxjax\[dry-run\]"),
    ],
)
def test_mistakes(monkeypatch, target, sizes, message):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    monkeypatch.setattr(cards, "_described", cards._described.__wrapped__)
    with pytest.raises(ValueError, match=message):
        maxjax.dry_run(maxjax.compile(F.relu, TensorType("float32", ["n"])), target, **sizes)


def test_a_module_is_told_to_be_compiled_first():
    with pytest.raises(ValueError, match=r"module\.compile"):
        maxjax.dry_run(nn.Dropout(), "h100")
