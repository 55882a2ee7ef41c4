"""Turns anything that `dry_run` takes into a program, without its weights."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union, cast

import jax

from maxjax._dry_run.cards import Machine
from maxjax._graph.graph import Graph, frozen
from maxjax._ir.program import Program, Value
from maxjax._types.device import DeviceRef
from maxjax.engine import Model
from maxjax.engine._buckets import BucketsLike
from maxjax.engine._model import plan_of, shardings_of
from maxjax.engine._plan import Interface
from maxjax.engine._schedule import Options
from maxjax.errors import UsageError
from maxjax.nn import CompiledModule

if TYPE_CHECKING:  # importing it needs the extra `models`
    from maxjax.models import LanguageModel

ModelLike: TypeAlias = Union[Model, CompiledModule, Graph, "LanguageModel", str, os.PathLike[str]]


class Subject(NamedTuple):
    """A model as its plan needs it.

    Attributes:
        is_folded: The work on weights has been taken out of the program already.
        shardings: Of each weight, if they lie on a mesh.
        complete: Adds the sizes that the caller may leave out, and refuses impossible ones.
    """

    interface: Interface
    program: Program
    options: Options
    is_folded: bool = True
    shardings: Mapping[Value, jax.NamedSharding] = {}
    complete: Callable[[dict[str, int]], dict[str, int]] = dict
    cache_tokens: int | None = None

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        return next((cast(jax.sharding.Mesh, x.mesh) for x in self.shardings.values()), None)


def subject_of(model: ModelLike, machine: Machine) -> Subject:
    from maxjax.engine._saving import container, reading  # they load safetensors

    if isinstance(model, Model | CompiledModule):
        loaded = model if isinstance(model, Model) else model.model
        plan = plan_of(loaded)
        return Subject(plan.interface, plan.recorded, plan.options, shardings=shardings_of(loaded))
    if isinstance(model, Graph):
        return _of_graph(model, True, True)
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if path.suffix == ".maxjax" or (path.is_file() and container.is_model(path)):
            interface, program, options, _ = reading.opened(path, [DeviceRef.CPU()], True)
            return Subject(interface, program, options)
        if _has_only_a_configuration(path):
            model = path / "config.json"
    elif not (models := sys.modules.get("maxjax.models")) or not isinstance(
        model, models.LanguageModel
    ):
        advice = "\nFor a Module, pass module.compile(*input_types)." * hasattr(model, "forward")
        raise UsageError(
            "it takes a graph, a compiled model, a language model, or a model's path, "
            f"got {type(model).__name__}.{advice}"
        )
    return _of_language_model(model, machine)


def _has_only_a_configuration(folder: Path) -> bool:
    """A download without the weights may still bring a tokenizer, an index or a README."""
    weights = (x for x in folder.rglob("*") if x.suffix in (".safetensors", ".gguf"))
    return (folder / "config.json").is_file() and not any(weights)


def _of_language_model(
    model: Union["LanguageModel", str, os.PathLike[str]], machine: Machine
) -> Subject:
    """Its step is built anew, split over all the cards, in the dtypes that it has on a GPU."""
    from maxjax.models._loading import lazy_step
    from maxjax.models._stepping import BUCKETS

    cards = [DeviceRef.GPU(number) for number in range(machine.size)]
    graph, pool = lazy_step(model, cards, machine.card.memory)
    return _of_graph(graph, BUCKETS, False)._replace(
        complete=pool.step_sizes, cache_tokens=pool.tokens
    )


def _of_graph(graph: Graph, buckets: BucketsLike, check_indices: bool) -> Subject:
    program = frozen(graph).program
    options = Options.of(program, buckets, check_indices)
    return Subject(Interface.of(graph.name, program), program, options, is_folded=False)
