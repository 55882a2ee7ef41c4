"""The command's flags, which follow those of nccl-tests."""

import argparse
import importlib.util
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from maxjax.collectives._trials import COLLECTIVES, ROUTES
from maxjax.dtype import DType

_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
_DTYPES += ["float16", "bfloat16", "float32", "float64"]
_NCCL_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
_SMALLEST, _LARGEST = 2**10, 2**24


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)(?:([KMG])I?)?B?", text.upper())
    size = int(float(match[1]) * 1024 ** " KMG".index(match[2] or " ")) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"must be a size such as 8, 64K, 16M or 1G, got {text!r}")
    return size


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, got {text}")
        return int(text)

    return integer


def _output(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, got {text!r}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m maxjax.collectives",
        description="Times and checks collectives over a range of sizes, as nccl-tests does.",
        epilog="The exit status is 1 if an element is wrong or the bandwidth is too low, and 2 "
        "if the test cannot be run.",
    )
    parser.add_argument("collective", choices=[*COLLECTIVES, "all"])
    positive, natural = _at_least(1), _at_least(0)

    sizes = parser.add_argument_group("sizes, in bytes with an optional K, M or G")
    sizes.add_argument("-b", "--minbytes", type=_bytes, help="the first size (default 1K)")
    sizes.add_argument("-e", "--maxbytes", type=_bytes, help="the last size (default 16M)")
    add = sizes.add_mutually_exclusive_group().add_argument
    add("-f", "--stepfactor", type=_at_least(2), help="multiply by this (default 2)")
    add("-i", "--stepbytes", type=_bytes, help="or add this")

    add = parser.add_argument_group("what is run").add_argument
    add("-g", "--ngpus", type=positive, help="devices per process (default: all GPUs, or 4 CPUs)")
    add("-n", "--iters", type=positive, default=20, help="timed iterations (default 20)")
    add("-w", "--warmup_iters", type=natural, default=5, help="untimed iterations (default 5)")
    add("-c", "--check", type=natural, default=1, help="checked iterations (default 1)")
    names = [*_DTYPES, *_NCCL_NAMES, "all"]
    listed = ", ".join(names)
    add("-d", "--datatype", choices=names, default="float32", metavar="DTYPE", help=listed)
    add("--via", choices=ROUTES, default="shard_map", help="how it is called (default shard_map)")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=_output, metavar="FILE", help="write the rows as JSON")
    add("--plot", type=_output, metavar="FILE", help="plot bus bandwidth; needs matplotlib")
    add("--min-busbw", type=float, default=0.0, metavar="GB/s", help="fail on a lower average")

    add = parser.add_argument_group("several processes").add_argument
    add("--num-processes", type=positive, default=1, help="how many join the job")
    add("--process-id", type=natural, help="which one this is, from 0")
    add("--coordinator", default="127.0.0.1:29500", help="where process 0 listens (%(default)s)")
    add("--local-device-ids", type=natural, nargs="+", metavar="ID", help="this process's GPUs")
    add("--timeout", type=positive, default=60, help="seconds to wait for others (default 60)")
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Returns the flags, and the `collectives`, `dtypes` and `sizes` that they ask for."""
    parser = _parser()
    options = parser.parse_args(arguments)
    first = options.minbytes or min(_SMALLEST, options.maxbytes or _SMALLEST)
    last = options.maxbytes or max(_LARGEST, first)
    if first > last:
        parser.error(f"-b must not exceed -e, got {first} and {last}")
    if not 0 <= options.min_busbw < math.inf:
        parser.error(f"--min-busbw must be 0 or more, got {options.min_busbw}")
    if options.process_id is None and options.num_processes > 1:
        parser.error("--num-processes needs --process-id")
    if (options.process_id or 0) >= options.num_processes:
        parser.error(f"--process-id must be less than --num-processes ({options.num_processes})")
    if not re.fullmatch(r".+:\d+", options.coordinator):
        parser.error(f"--coordinator must be HOST:PORT, got {options.coordinator!r}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        parser.error(f"--plot must end in .png, .svg, .pdf or .jpg, got {options.plot.name!r}")

    options.collectives = COLLECTIVES if options.collective == "all" else [options.collective]
    names = _DTYPES if options.datatype == "all" else [options.datatype]
    options.dtypes = [DType[_NCCL_NAMES.get(name, name)].dtype for name in names]
    if options.stepbytes:
        options.sizes = range(first, last + 1, options.stepbytes)
    else:
        powers = (first * (options.stepfactor or 2) ** power for power in range(last.bit_length()))
        options.sizes = [size for size in powers if size <= last]
    return options
