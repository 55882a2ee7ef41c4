"""MkDocs hooks: the README as the home page, the executed notebooks, and the reference's names.

A line of a reference page documents what users can call:

    ::: F.relu                        one name
    ::: driver.*                      all of a module's `__all__`
    ::: F.* from ops.activations      those that a module defines, under its docstring
"""

import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
DIRECTIVE = re.compile(r"^::: ([\w.]+)\.(\w+|\*)(?: from ([\w.]+))?$", re.MULTILINE)
_NOT_MADE_BY_USERS = {"CompiledModule", "Device", "Model"}
_LINK = re.compile(r"\[([^]\n]+)\]\(([^):\s]+)\)")


def module_named(prefix: str) -> Any:
    paths = {"F": "maxjax.functional", "maxjax": "maxjax"}
    return importlib.import_module(paths.get(prefix, f"maxjax.{prefix}"))


def names_of(directive: re.Match[str]) -> list[str]:
    prefix, name, origin = directive.groups()
    if name != "*":
        return [name]
    module = module_named(prefix)
    members = {name: getattr(module, name) for name in module.__all__}
    return [
        name
        for name, member in members.items()
        if not inspect.ismodule(member)
        and (origin is None or getattr(member, "__module__", None) == f"maxjax.{origin}")
    ]


def _entry(prefix: str, name: str, level: int) -> str:
    module = module_named(prefix)
    member = getattr(module, name)
    if inspect.isfunction(member) and member.__name__ != name and member.__name__ in module.__all__:
        return f"{'#' * level} `{prefix}.{name}`\n\nAnother name for `{prefix}.{member.__name__}`."
    options = {"heading": f"{prefix}.{name}", "toc_label": name, "heading_level": level}
    if inspect.isclass(member):  # what comes from a public base is documented there
        bases = (base.__name__ for base in member.__bases__)
        options["inherited_members"] = not set(bases) <= set(module.__all__)
        options["show_bases"] = issubclass(member, Exception)
        options["merge_init_into_class"] = name not in _NOT_MADE_BY_USERS
    return f"::: {module.__name__}.{name}\n    options: {json.dumps(options)}"


def _expand(directive: re.Match[str]) -> str:
    prefix, _, origin = directive.groups()
    level = 3 if "\n## " in directive.string[: directive.start()] else 2
    entries = [_entry(prefix, name, level) for name in names_of(directive)]
    is_family = origin is not None and origin.startswith("ops.")
    return "\n\n".join([module_named(origin).__doc__, *entries] if is_family else entries)


def _relink(link: re.Match[str], folder: Path, page: str) -> str:
    """Links are written for the checkout. One to a file that the site lacks becomes its text."""
    path, mark, anchor = link[2].partition("#")
    target = (folder / path).resolve()
    if not path or not target.exists():
        return link[0]
    if target.suffix == ".ipynb":
        target = ROOT / "docs/notebooks" / f"{target.stem}.md"
    if not target.is_relative_to(ROOT / "docs") or target.is_dir():
        return f"`{link[1].strip('`')}`"
    up = "../" * page.count("/")
    return f"[{link[1]}]({up}{target.relative_to(ROOT / 'docs').as_posix()}{mark}{anchor})"


def on_files(files: Any, config: Any) -> None:
    from mkdocs.structure.files import File

    build = ROOT / "build"
    for path in sorted(build.glob("notebooks/**/*.*")):
        name = path.relative_to(build).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    name = page.file.src_uri
    source = ROOT / "README.md" if page.is_homepage else ROOT / "docs" / name
    markdown = source.read_text() if page.is_homepage else markdown
    markdown = _LINK.sub(lambda link: _relink(link, source.parent, name), markdown)
    return DIRECTIVE.sub(_expand, markdown)
