"""Stands in for what MAX's models import, but use only with LoRA, float8 or GPTQ."""

from typing import NoReturn

from maxjax.errors import UnsupportedError

USE_AN_ENCODING = "Use float weights, or the quantization_encoding of Linear and Embedding."


def refuse(name: str, advice: str = USE_AN_ENCODING) -> NoReturn:
    raise UnsupportedError(f"{name} is left out of maxjax, and can only be imported.\n{advice}")


class LeftOut:
    """A class that can be imported and subclassed, but has no instances."""

    _advice = USE_AN_ENCODING

    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        refuse(cls.__name__, cls._advice)
