"""Prints what a saved model or a checkpoint holds: `python -m maxjax.inspect FILE`."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from maxjax._dry_run import dry_run
from maxjax._graph.cursor import as_stored
from maxjax._ir.printing import listing
from maxjax._kit.shapes import show
from maxjax.engine._saving import container, v2
from maxjax.errors import MaxjaxError
from maxjax.graph.weights import load_weights

__all__: list[str] = []


def _table(title: str, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    rows = [(name if name.isprintable() else repr(name), text) for name, text in rows]
    width = max((len(name) for name, _ in rows), default=0)
    yield f"{title}:{'' if rows else ' none'}"
    yield from (f"  {name:{width}}  {text}" for name, text in rows)


def _version_1(contents: container.Contents) -> Iterator[str]:
    with container.damage_in(contents.path):
        data = json.loads(contents.metadata["model"])
        yield f"The saved model {data['name']!r}, in format version 1."
        for part in ("input", "output", "weight"):
            types = (f"{x['dtype']}{show(x['shape'])}" for x in data[f"{part}s"])
            yield from _table(f"{part.title()}s", ((f"{part}{i}", x) for i, x in enumerate(types)))
        yield f"Program: {len(contents.tensors['program']):,} bytes, exported by JAX {data['jax']}"


def _version_2(contents: container.Contents) -> Iterator[str]:
    saved = v2.describe(contents)
    name, inputs, outputs, _ = saved.interface
    yield f"The saved model {name!r}, in format version 2."
    for part, types in (("input", inputs), ("output", outputs)):
        texts = (f"{x.dtype.name}{x.shape} on {x.device}" for x in types)
        yield from _table(f"{part.title()}s", ((f"{part}{i}", x) for i, x in enumerate(texts)))
    yield from _table("Weights", ((k, f"{x.dtype}{show(x.shape)}") for x, k in saved.keys.items()))
    if saved.buckets:
        yield f"Buckets: {saved.buckets}"
    yield "Program:"
    yield from listing(saved.program, name).splitlines()


def _checkpoint(path: Path) -> Iterator[str]:
    tensors = {name: x for name, entry in load_weights(path).items() if (x := as_stored(entry))}
    size = sum(x.nbytes for x in tensors.values())
    yield f"A checkpoint of {len(tensors):,} tensors, in {size:,} bytes."
    kinds = {k: f"{x.encoding.value} in " if x.encoding else "" for k, x in tensors.items()}
    yield from _table(
        "Tensors", ((k, f"{kinds[k]}{x.dtype}{show(x.shape)}") for k, x in tensors.items())
    )


def _describe(path: Path) -> Iterator[str]:
    if not container.is_model(path):
        return _checkpoint(path)
    contents = container.read(path)
    return _version_1(contents) if contents.version == 1 else _version_2(contents)


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=8")
    return name, int(size)


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m maxjax.inspect", description=__doc__.partition(":")[0]
    )
    parser.add_argument(
        "file", type=Path, help="a saved model, or a safetensors or GGUF checkpoint"
    )
    parser.add_argument("--target", help="h100, or such as 8xh100: reports what a run takes there")
    parser.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help="of a named dim, for --target",
    )
    options = parser.parse_args(arguments)
    if options.size and not options.target:
        parser.error("--size needs --target")
    try:
        if options.target:
            lines = str(dry_run(options.file, options.target, **dict(options.size))).split("\n")
        else:
            lines = list(_describe(options.file.expanduser()))
    except (MaxjaxError, ModuleNotFoundError) as error:  # the second names an extra
        sys.exit(re.sub(r"as in (\w+=8)", r"as in --size \1", str(error)))
    for line in lines:  # a file's names must not steer the terminal
        print(line if line.isprintable() else line.encode("unicode_escape").decode())


if __name__ == "__main__":
    _main()
