"""Language models by name. They need the extra `models`: `pip install "maxjax[models]"`."""

from importlib.util import find_spec as _find_spec

if _missing := [x for x in ("huggingface_hub", "jinja2", "tokenizers") if not _find_spec(x)]:
    raise ModuleNotFoundError(
        f'maxjax.models needs {", ".join(_missing)}.\nRun: pip install "maxjax[models]"',
        name=_missing[0],
    )

from maxjax.models._config import Config
from maxjax.models._decoder import Decoder, SplitDecoder
from maxjax.models._files import locate, read_tokenizer
from maxjax.models._loading import load
from maxjax.models._model import LanguageModel, Stream
from maxjax.models._requests import Completion, GenerationError
from maxjax.models._scheduling import Usage
from maxjax.models._text import TextStream

__all__ = [
    "Completion",
    "Config",
    "Decoder",
    "GenerationError",
    "LanguageModel",
    "SplitDecoder",
    "Stream",
    "TextStream",
    "Usage",
    "load",
    "locate",
    "read_tokenizer",
]
