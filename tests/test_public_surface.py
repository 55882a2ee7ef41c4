"""Guards the public names and signatures. Run this file with Python to accept a change."""

import ast
import builtins
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import tomllib
from pathlib import Path
from typing import get_origin

import pytest

import maxjax

pytestmark = pytest.mark.bulk

ROOT = Path(__file__).parent.parent
SNAPSHOT = Path(__file__).with_name("public_surface.txt")
SOURCES = sorted((ROOT / "maxjax").rglob("*.py"))


def public_modules():
    paths = (path.relative_to(ROOT).with_suffix("").parts for path in SOURCES)
    names = (".".join(parts).removesuffix(".__init__") for parts in paths)
    public = [name for name in names if "._" not in name and name.split(".")[1:2] != ["ops"]]
    # Short paths first, so that an object is described under its shortest name.
    public.sort(key=lambda name: ("experimental" in name, name.count("."), name))
    return [importlib.import_module(name) for name in public]


def public_names():
    for module in public_modules():
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def parameters(function):
    """Annotations are left out: their text differs between versions of Python and JAX."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(" at 0x[0-9a-f]+", "", text)


@functools.cache
def classes_in(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def attributes(cls):
    """Yields a class's fields, and what its methods set."""
    yield from inspect.get_annotations(cls)
    for node in ast.walk(classes_in(cls.__module__)[cls.__name__]):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def members(cls, public_bases):
    """Returns what a class adds to its public bases: public members, and special methods."""
    found = {name: f" = {m.value!r}" for name, m in getattr(cls, "__members__", {}).items()}
    inherited = {ancestor for base in public_bases for ancestor in base.__mro__}
    for base in cls.__mro__:
        if base in inherited or not base.__module__.startswith("maxjax"):
            continue
        for name, value in vars(base).items():
            function = inspect.unwrap(getattr(value, "__func__", value))
            code = getattr(function, "__code__", None)
            # Which special methods Python generates depends on its version.
            is_written = code and Path(code.co_filename).is_relative_to(maxjax.__path__[0])
            is_fields = name == "__init__" and dataclasses.is_dataclass(base)
            if name[0] != "_" or (is_written and name.endswith("__")) or is_fields:
                found.setdefault(name, parameters(function) if code else "")
        found = {name: "" for name in attributes(base) if name[0] != "_"} | found
    return sorted(found.items())


def surface():
    first_names = {}
    nameable = {id(value) for value in [*dict(public_names()).values(), *vars(builtins).values()]}
    for path, value in public_names():
        if not (inspect.isclass(value) or inspect.isfunction(value)) or get_origin(value):
            yield path
        elif (first := first_names.setdefault(value, path)) != path:
            yield f"{path} is {first}"
        elif inspect.isfunction(value):
            yield path + parameters(value)
        else:
            bases = [base for base in value.__mro__[1:-1] if id(base) in nameable]
            yield f"class {path}({', '.join(base.__name__ for base in bases)})"
            yield from (f"{path}.{name}{text}" for name, text in members(value, bases))


def test_public_modules_declare_their_names():
    assert [m.__name__ for m in public_modules() if not hasattr(m, "__all__")] == []


def test_surface_is_the_recorded_one():
    now, recorded = set(surface()), set(SNAPSHOT.read_text().splitlines())
    changes = [f"- {line}" for line in recorded - now] + [f"+ {line}" for line in now - recorded]
    advice = "If this is meant, run: python tests/test_public_surface.py"
    assert not changes, "\n".join([*sorted(changes, key=lambda line: line[2:]), advice])


def test_reference_has_every_public_name():
    spec = importlib.util.spec_from_file_location("hooks", ROOT / "docs/_hooks.py")
    hooks = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hooks)
    pages = "\n".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    documented = {
        id(getattr(hooks.module_named(directive[1]), name))
        for directive in hooks.DIRECTIVE.finditer(pages)
        for name in hooks.names_of(directive)
    }

    def is_covered(path, value):
        name = path.removeprefix("maxjax.graph.ops.")
        shared = getattr(maxjax.functional, name, None)
        wraps_f = shared is not None and getattr(value, "__wrapped__", None) is shared
        return id(value) in documented or wraps_f or f"| `graph.ops.{name}`" in table

    table = pages.replace("`, `", "` | `")
    named = [(path, value) for path, value in public_names() if not inspect.ismodule(value)]
    assert [path for path, value in named if not is_covered(path, value)] == []


def test_base_dependencies_are_what_the_library_imports():
    statement = re.compile(r"^ *(?:import (\w+)[\w. ]*$|from (\w+)[\w.]* import )", re.MULTILINE)
    imported = {a or b for path in SOURCES for a, b in statement.findall(path.read_text())}
    imported -= {"maxjax", *sys.stdlib_module_names}
    optional = {"matplotlib", "torch"}  # for --plot, and for those who pass torch's arrays
    optional |= {"huggingface_hub", "jinja2", "tokenizers"}  # the extra `models`
    through_jax = {"absl-py", "flatbuffers", "jaxlib"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    assert declared - through_jax == imported - optional


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
