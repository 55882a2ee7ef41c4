"""Writes a fixture of format version 2: `python tests/data/version_2.py PATH`."""

import sys

import numpy as np

from maxjax import BufferType, DeviceRef, Tensor, TensorType, nn
from maxjax import functional as F

CPU = DeviceRef.CPU()


class Fixture(nn.Module):
    def __init__(self):
        self.table = Tensor(np.arange(6, dtype=np.float32).reshape(3, 2), device=CPU)

    def forward(self, batch, cache):
        rows = F.gather(self.table, batch["ids"], 0)
        cache[: rows.shape[0]] = rows.cast("bfloat16")
        total, _ = F.scan(lambda total, row: (total + row, None), rows[0] * 0, rows)
        hits = F.nonzero(batch["ids"], "hits")[:, 0]
        return {"total": total, "more": (hits, F.uniform([], device=CPU), F.softmax(rows, 0))}


if __name__ == "__main__":
    types = {"ids": TensorType("int64", ["n"], CPU)}, BufferType("bfloat16", [4, 2], CPU)
    compiled = Fixture().compile(*types, buckets={"n": [4]})
    compiled.save(sys.argv[1])
