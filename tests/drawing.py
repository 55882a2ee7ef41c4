"""Property tests that meet every dtype, and compile their examples as one program."""

import functools
import inspect
import zlib

import numpy as np
from hypothesis import Phase, given, seed, settings

from tests.support import COMPILED_MODES, assert_all_match

_DRAWN_FOR_EACH_KEPT = 5


def typed(x, dtype):
    """Casts whole numbers, and gives float64 ones digits that float32 would lose."""
    x = np.asarray(x).astype(dtype)
    return np.asarray(x * (1 + 2**-24)) if x.dtype == np.float64 else x


def _variety(case):
    """Hypothesis favours empty and constant arrays, on which a wrong op is often right."""
    has_result = all(np.size(want) for want in case.want)
    return has_result, sum(len(np.unique(array)) for array in case.arrays)


def _draw(make_case, strategies, count, name):
    cases = []

    @seed(zlib.crc32(name.encode()))
    @settings(max_examples=count, phases=[Phase.generate])
    @given(**strategies)
    def collect(**drawn):
        cases.append(make_case(**drawn))

    collect()
    return [case for case in cases if case is not None]


def assert_on_draws(dtypes, kept=1, **strategies):
    """Makes a test of a function that returns a `Case`, or None if it asserted a refusal.

    The function takes pytest's parameters, a `dtype`, and a value from each strategy. The test
    checks the `kept` most varied cases of each dtype, and the least varied of all. Parametrize
    over ops by name: a drawn op may never be picked, and the names seed the draws.
    """

    def decorate(make_case):
        @functools.wraps(make_case)
        def test(**parameters):
            chosen, others = [], []
            for dtype in dtypes:
                make = functools.partial(make_case, dtype=dtype, **parameters)
                name = f"{make_case.__name__} {parameters} {dtype}"
                cases = _draw(make, strategies, kept * _DRAWN_FOR_EACH_KEPT, name)
                assert cases, f"every draw of {dtype} was refused"
                cases.sort(key=_variety, reverse=True)
                chosen += cases[:kept]
                others += cases[kept:]
            # An eager call is a program of its own, so it is made for one case in three.
            for i, case in enumerate(chosen, zlib.crc32(str(parameters).encode())):
                if i % min(3, len(chosen)):
                    case.modes = [mode for mode in case.modes if mode in COMPILED_MODES]
            assert_all_match(chosen + sorted(others, key=_variety)[:1])

        own = inspect.signature(make_case).parameters
        from_pytest = [own[name] for name in own if name not in {"dtype", *strategies}]
        test.__signature__ = inspect.Signature(from_pytest)
        return test

    return decorate
