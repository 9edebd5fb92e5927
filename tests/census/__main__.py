"""Prints what each command does with a tiny model of each family, and writes the table of docs/models.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from moeconv.models.families.registry import known_families
from tests.census import page
from tests.census.commands import NOT_RUN, run_commands
from tests.support.zoo import zoo_in


def main():
    parser = argparse.ArgumentParser("python -m tests.census", description=__doc__)
    parser.add_argument("zoo", type=Path, help="the folder in which the tiny models are made and kept")
    parser.add_argument("families", nargs="*", help="by default all of them")
    parser.add_argument("--write", action="store_true", help="rewrite these families' rows in docs/models.md")
    options = parser.parse_args()

    found_wrong = False
    for family in options.families or [name for name in known_families() if name not in NOT_RUN]:
        with tempfile.TemporaryDirectory() as scratch:
            result = run_commands(family, zoo_in(options.zoo), Path(scratch))
        print(f"{family:24}{page.commands_cell(result)}", flush=True)
        for step, message in (result.wrong | result.refused).items():
            print(f"    {step}: {message}", flush=True)
        found_wrong |= bool(result.wrong)
        if options.write:
            page.write({family: page.commands_cell(result)})
    return 1 if found_wrong else 0


if __name__ == "__main__":
    sys.exit(main())
