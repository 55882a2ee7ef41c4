"""Compares maxjax with its peers, and writes the tables, the samples and a chart for each part."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks import report

# Each is a module of this package, whose `run()` yields `Comparison`s.
PARTS = (
    "ops",
    "overhead",
    "custom_call",
    "collectives",
    "models",
    "flax_encoder",
    "sizes",
    "whisper",
    "quantized",
    "language",
    "max_style",
    "startup",
)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default="build/bench", help="default: %(default)s")
    options = parser.parse_args(arguments)
    for part in set(options.parts) - set(PARTS):
        parser.error(f"{part!r} is none of the parts: {', '.join(PARTS)}")
    options.output.mkdir(parents=True, exist_ok=True)

    sections = ["; ".join(f"{name}: {value}" for name, value in report.machine().items())]
    print(sections[0])
    results = {}
    for part in options.parts or PARTS:
        rows = results[part] = []
        for row in importlib.import_module(f"benchmarks.{part}").run():
            print(f"measured {row.name}", file=sys.stderr)
            rows.append(row)
        if not rows:
            continue
        sections.append(f"## {part}\n\n{report.table(rows)}")
        print(f"\n{sections[-1]}", flush=True)
        # After each part, so that a failure in a later one loses nothing.
        (options.output / "results.md").write_text("\n\n".join(sections) + "\n", "utf-8")
        (options.output / "results.json").write_text(report.as_json(results))
        report.draw_chart(rows, options.output / f"{part}.png")


if __name__ == "__main__":
    main()
