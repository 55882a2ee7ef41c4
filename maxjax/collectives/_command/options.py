"""The command's flags, which follow those of nccl-tests."""

import argparse
import importlib.util
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from maxjax.collectives._command import launchers, variables
from maxjax.collectives._command.measuring import AVERAGES
from maxjax.collectives._command.operations import COLLECTIVES, REDUCTIONS
from maxjax.collectives._command.routes import ROUTES
from maxjax.dtype import DType
from maxjax.errors import ArgumentError

_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
_DTYPES += ["half", "bfloat16", "float", "double"]
_NUMPY_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
_SMALLEST, _LARGEST = 2**10, 2**24
_ALIASES = {"alltoall": "all_to_all", "alltoall_perf": "all_to_all", "mean": "avg"}
_ALIASES |= {f"{name}_perf": name for name in COLLECTIVES}
_COORDINATOR = "127.0.0.1:29500"
_FOREIGN = {
    "-N --run_cycles": "to repeat the sweep, use --duration",
    "-p --parallel_init": "XLA sets up its own communicators",
    "-z --blocking": "XLA owns the streams",
    "-y --stream_null": "XLA owns the streams",
    "-G --cudagraph": "XLA decides when to use CUDA graphs",
    "-C --report_cputime": "the time is always the host's",
    "-R --local_register": "XLA owns the buffers",
    "-x --cta_policy": "XLA sets up its own communicators",
    "-S --report_timestamps": "rows have no timestamps",
    "-M --memory_report": "XLA owns the buffers",
    "-J --output_file": "to write the results, use --json",
    "-I --per_iter_timing": "single iterations are always timed; --json has their tails",
    "-K --per_iter_skip": "to leave the first iterations untimed, use -w",
    "-u --unalign": "XLA owns the buffers, and aligns them",
    "-D --device_implementation": "XLA chooses the kernels",
    "-V --device_cta_count": "XLA chooses the kernels",
}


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


def _root(text: str) -> int | str:
    if text != "all" and not text.removeprefix("+").isdecimal():
        raise argparse.ArgumentTypeError(f"must be 0 or more, or all, got {text}")
    return text if text == "all" else int(text)


def _one_thread(text: str) -> int:
    if not (text.isdecimal() and int(text) == 1):
        raise argparse.ArgumentTypeError(
            f"must be 1, got {text}: to give a process more devices, use -g"
        )
    return 1


def _unaliased(text: str) -> str:
    return _ALIASES.get(text, text)


def _not_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be 0 or more, got {text}")


class _Foreign(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: object,
        values: object,
        flag: object = None,
    ) -> None:
        if values == ("1" if "-N" in self.option_strings else "0"):  # what it does by default
            return
        parser.error(f"{flag} is a flag of nccl-tests that has no meaning here: {self.const}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m maxjax.collectives",
        description="Times and checks collectives over a range of sizes, as nccl-tests does.",
        epilog="The exit status is 1 if an element is wrong or the bandwidth is too low, and 2 "
        "if the test cannot be run or finished. NCCL_TESTS_SPLIT and NCCL_TESTS_SPLIT_MASK divide "
        "the ranks into groups, and a bus bandwidth under 0.9 of NCCL_TESTS_MIN_BW fails.",
    )
    parser.add_argument(
        "collective",
        type=_unaliased,
        choices=[*COLLECTIVES, "all", "pairs", "host"],
        help="nccl-tests' names work too, such as alltoall_perf. At the last size, pairs times "
        "the link between every two devices, and host the copies to each device and back",
    )
    for flags, reason in _FOREIGN.items():
        hidden = argparse.SUPPRESS
        parser.add_argument(*flags.split(), action=_Foreign, nargs="?", const=reason, help=hidden)
    positive, natural = _at_least(1), _at_least(0)

    sizes = parser.add_argument_group("sizes, in bytes with an optional K, M or G")
    sizes.add_argument("-b", "--minbytes", type=_bytes, help="the first size (default 1K)")
    sizes.add_argument("-e", "--maxbytes", type=_bytes, help="the last size (default 16M)")
    add = sizes.add_mutually_exclusive_group().add_argument
    add("-f", "--stepfactor", type=_at_least(2), help="multiply by this (default 2)")
    add("-i", "--stepbytes", type=_bytes, help="or add this")

    add = parser.add_argument_group("what is run").add_argument
    add("-g", "--ngpus", type=positive, help="devices per process (default: all GPUs, or 4 CPUs)")
    add("-t", "--nthreads", type=_one_thread, help="threads per process, which must be 1")
    add("-n", "--iters", type=positive, default=20, help="timed iterations (default 20)")
    add("-m", "--agg_iters", type=positive, default=1, help="operations per iteration (default 1)")
    add("-w", "--warmup_iters", type=natural, default=5, help="untimed iterations (default 5)")
    add("-c", "--check", type=natural, default=1, help="checked iterations (default 1)")
    names = [*_DTYPES, *_NUMPY_NAMES.values(), "all"]
    listed = ", ".join(names)
    add("-d", "--datatype", choices=names, default="float", metavar="DTYPE", help=listed)
    ops = [*REDUCTIONS, "all"]
    add(
        "-o",
        "--op",
        type=_unaliased,
        choices=ops,
        default="sum",
        help="the reduction (default sum)",
    )
    add("-r", "--root", type=_root, default=0, help="the root within a group, or all (default 0)")
    add("--duration", type=_not_negative, metavar="SECONDS", help="repeat, and report the spread")
    add("--via", choices=ROUTES, default="shard_map", help="how it is called (default shard_map)")

    add = parser.add_argument_group("results").add_argument
    add(
        "-a",
        "--average",
        type=int,
        choices=range(len(AVERAGES)),
        default=1,
        help="the time of 0: rank 0, 1: the mean process (default), 2: the fastest, 3: the slowest",
    )
    add("--json", type=Path, metavar="FILE", help="write the rows as JSON")
    add("--plot", type=Path, metavar="FILE", help="plot bus bandwidth; needs matplotlib")
    add("--min-busbw", type=_not_negative, default=0.0, metavar="GB/s", help="fail below this")
    add("--baseline", type=Path, metavar="FILE", help="fail if slower than this earlier --json")
    add("--tolerance", type=_not_negative, help="the share by which it may be slower (default 0.1)")

    add = parser.add_argument_group("several processes").add_argument
    add(
        "--cluster",
        nargs="?",
        const="auto",
        choices=[*launchers.CLUSTERS, "auto"],
        help="take the job from the environment of Slurm or Open MPI",
    )
    add("--num-processes", type=positive, help="how many join the job (default 1)")
    add("--process-id", type=natural, help="which one this is, from 0")
    add("--coordinator", help=f"where process 0 listens (default {_COORDINATOR})")
    add("--local-device-ids", type=natural, nargs="+", metavar="ID", help="this process's GPUs")
    add("-T", "--timeout", type=positive, default=60, help="the longest wait, in s (default 60)")
    return parser


def _take_launchers_job(options: argparse.Namespace) -> None:
    """Fills in the flags that `--cluster` stands for. JAX at most has to find process 0."""
    cluster = options.cluster = launchers.find(options.cluster)
    launcher = launchers.CLUSTERS[cluster]
    options.num_processes = launchers.job_size(cluster)
    options.process_id = launchers.number(launcher.rank)
    if not (options.local_device_ids or os.environ.get("JAX_LOCAL_DEVICE_IDS")):
        count = options.ngpus or 1
        first = count * launchers.number(launcher.local_rank)
        options.local_device_ids = list(range(first, first + count))
    if options.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return
    options.detection = launchers.detection(cluster)
    if options.detection:
        return
    if launchers.is_on_one_machine(cluster):
        options.coordinator = _COORDINATOR
    elif cluster == "slurm":
        raise ArgumentError("--cluster finds no SLURM_STEP_NODELIST: start it with srun")
    else:
        raise ArgumentError(
            "Open MPI 5 does not say where process 0 runs.\n"
            "Give --coordinator HOST:PORT, with that process's host, or install mpi4py."
        )


def _settle_job(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.cluster and (options.process_id is not None or (options.num_processes or 1) > 1):
        parser.error("--cluster takes the place of --num-processes and --process-id")
    options.detection = None
    try:
        if options.cluster:
            _take_launchers_job(options)
        elif options.num_processes is None:
            launchers.check_is_alone()
    except ArgumentError as error:
        parser.error(str(error))
    if not options.cluster:
        options.num_processes = options.num_processes or 1
        options.coordinator = options.coordinator or _COORDINATOR
    if options.process_id is None and options.num_processes > 1:
        parser.error("--num-processes needs --process-id")
    if (options.process_id or 0) >= options.num_processes:
        parser.error(f"--process-id must be less than --num-processes ({options.num_processes})")
    if options.coordinator:
        match = re.fullmatch(r".+:(\d+)", options.coordinator)
        if not (match and 0 < int(match[1]) < 2**16):
            parser.error(f"--coordinator must be HOST:PORT, got {options.coordinator!r}")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Returns the flags, and the `collectives`, `dtypes`, `ops` and `sizes` that they ask for.

    `dtypes` maps each to its name in the rows. `split` and `min_bw` come from the environment.
    """
    parser = _parser()
    options = parser.parse_args(arguments)
    first = options.minbytes or min(_SMALLEST, options.maxbytes or _SMALLEST)
    last = options.maxbytes or max(_LARGEST, first)
    if first > last:
        parser.error(f"-b must not exceed -e, got {first} and {last}")
    if options.tolerance is not None and not options.baseline:
        parser.error("--tolerance needs --baseline")
    has_one_size = options.collective in ("pairs", "host")
    if has_one_size and options.datatype == "all":
        parser.error(f"{options.collective} takes one dtype")
    try:
        options.split, options.min_bw = variables.split(), variables.min_bw()
    except ArgumentError as error:
        parser.error(str(error))
    _settle_job(parser, options)
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        parser.error(f"--plot must end in .png, .svg, .pdf or .jpg, got {options.plot.name!r}")

    options.collectives = COLLECTIVES if options.collective == "all" else [options.collective]
    options.ops = list(REDUCTIONS) if options.op == "all" else [options.op]
    options.tolerance = 0.1 if options.tolerance is None else options.tolerance
    names = _DTYPES if options.datatype == "all" else [options.datatype]
    options.dtypes = {DType[_NUMPY_NAMES.get(name, name)].dtype: name for name in names}
    if has_one_size:
        options.sizes = [last]
    elif options.stepbytes:
        options.sizes = range(first, last + 1, options.stepbytes)
    else:
        powers = (first * (options.stepfactor or 2) ** power for power in range(last.bit_length()))
        options.sizes = [size for size in powers if size <= last]
    return options
