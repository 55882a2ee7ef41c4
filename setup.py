"""Builds the CPU kernels, which are optional. pyproject.toml has the rest of the package.

MAXJAX_BUILD=required makes a failure an error; `off` builds nothing. MAXJAX_CXXFLAGS adds flags.
"""

import copy
import importlib.util
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODE = os.getenv("MAXJAX_BUILD") or "optional"
if MODE not in ("optional", "required", "off"):
    raise SystemExit(f"MAXJAX_BUILD must be 'optional', 'required' or 'off', got {MODE!r}.")

PACKAGE = "maxjax.ops._tuned.native"
SOURCES = Path(*PACKAGE.split("."), "cpp")
FLAGS = ["-std=c++17", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"]
USER_FLAGS = os.getenv("MAXJAX_CXXFLAGS", "").split()

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]  # the few that lack the last ignore it
AVX512 = [*AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mtune=skylake-avx512"]
# GCC's generic tuning splits chains of multiply-adds, so a tile's shape would change its bits.
X86_SETS = {
    "avx2": [*AVX2, "-mtune=haswell"],
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
}


def library(name: str, source: str, flags: list[str]) -> Extension:
    """Describes a plain shared library, which ctypes loads. It uses nothing of Python's."""
    return Extension(
        f"{PACKAGE}._{name}",
        [str(SOURCES / source)],
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags, *USER_FLAGS],
        extra_link_args=USER_FLAGS,
        py_limited_api=True,
        optional=MODE != "required",
    )


class BuildApart(build_ext):
    """Builds the libraries at once. Those of one source file need their own object files."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


(jaxlib,) = importlib.util.find_spec("jaxlib").submodule_search_locations
sets = {"portable": [], **(X86_SETS if platform.machine() == "x86_64" else {})}
libraries = [
    library("handlers", "handlers.cc", ["-O1", "-isystem", str(Path(jaxlib, "include"))]),
    *(library(name, "kernels.cc", ["-O2", *flags]) for name, flags in sets.items()),
]
setup(
    ext_modules=[] if MODE == "off" else libraries,
    cmdclass={"build_ext": BuildApart},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
