"""Reads an optimized program."""

import re

_PRODUCT = re.compile(
    r" (?:dot\((%\S+), (%[^\s,)]+)|custom-call\((%\S+), (%[^\s,)]+).*target=\"__cu(?:blas|dnn))"
)


def factor_dtypes(report):
    """Returns the dtypes of the operands of all products, those of cuBLAS and cuDNN included."""
    dtypes = dict(re.findall(r"(%\S+) = (\w+)\[", report.text))
    return {dtypes[name] for names in _PRODUCT.findall(report.text) for name in names if name}
