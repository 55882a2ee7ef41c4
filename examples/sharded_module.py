"""Runs one module with tensor parallelism and with data parallelism, by how it is loaded."""

import argparse
import gc

import jax
import numpy as np

from maxjax import TensorType, nn
from maxjax import functional as F


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.relu(self.up(x)))


def run(
    name: str, mesh: jax.sharding.Mesh, width: int, up: jax.P, down: jax.P, batch: jax.P
) -> None:
    rng = np.random.default_rng(0)  # the same in every process, as a checkpoint would be
    state = {
        "up.weight": rng.standard_normal((4 * width, width), np.float32) / width**0.5,
        "down.weight": rng.standard_normal((width, 4 * width), np.float32) / width**0.5,
    }
    with F.lazy():
        module = MLP(width)
    shardings = {"up.*": jax.NamedSharding(mesh, up), "down.*": jax.NamedSharding(mesh, down)}
    module.load_state_dict(state, shardings=shardings)
    model = module.compile(TensorType("float32", ["batch", width]))

    x = rng.standard_normal((2 * mesh.size, width), np.float32)
    y = model(jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, batch), x.__getitem__))

    wanted = np.maximum(x @ state["up.weight"].T, 0) @ state["down.weight"].T
    agrees = all(
        np.allclose(part.data, wanted[part.index], atol=1e-3) for part in y.addressable_shards
    )
    parts = (part for array in jax.live_arrays() for part in array.addressable_shards)
    first = mesh.local_devices[0]
    held = {p.data.unsafe_buffer_pointer(): p.data.nbytes for p in parts if p.device == first}
    share = sum(held.values()) / sum(weight.nbytes for weight in state.values())
    verdict = "agrees with" if agrees else "DIFFERS from"
    print(f"{name}: a device holds {share:.0%} of the weights, and {verdict} NumPy")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4, help="CPU devices in each process")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="for several processes")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0, help="the number of this one")
    options = parser.parse_args(arguments)
    jax.config.update("jax_num_cpu_devices", options.devices)
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    run("tensor parallel", mesh, options.width, jax.P("x"), jax.P(None, "x"), batch=jax.P())
    gc.collect()  # so that the first model's arrays are not counted again
    run("data parallel", mesh, options.width, jax.P(), jax.P(), batch=jax.P("x"))


if __name__ == "__main__":
    main()
