"""Audit the panel's models, and compare each result with its reference robust accuracy."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from bench.white_box_panel import development, held_out, plain
from bench.white_box_panel.assets import CACHE_DIRECTORY
from bench.white_box_panel.results import format_row, format_summary
from bench.white_box_panel.runner import audit_case

SPLITS = {"plain": plain.CASES, "development": development.CASES, "held_out": held_out.CASES}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.white_box_panel", description=__doc__)
    parser.add_argument("shared_directory", type=Path, help="contains data/ and models/")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    parser.add_argument("--split", choices=SPLITS, action="append", help="default: every split")
    arguments = parser.parse_intermixed_args()
    if not (arguments.shared_directory / "models").is_dir():
        parser.error(f"shared_directory {arguments.shared_directory} has no models/ directory")
    splits = arguments.split or list(SPLITS)
    cases = {case.name: (case, split) for split in splits for case in SPLITS[split]}
    if unknown_names := [name for name in arguments.names if name not in cases]:
        parser.error(f"no model named {', '.join(unknown_names)} in {', '.join(splits)}")

    results_directory = CACHE_DIRECTORY / "results"
    results_directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in arguments.names or cases:
        row = audit_case(*cases[name], arguments.shared_directory)
        (results_directory / f"{name}.json").write_text(json.dumps(asdict(row), indent=2))
        print(format_row(row), flush=True)
        rows.append(row)
    print(f"\n{format_summary(rows)}")


if __name__ == "__main__":
    main()
