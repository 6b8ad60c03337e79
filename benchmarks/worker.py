"""The process that `registry` starts for a row. It prints the row as JSON."""

import contextlib
import dataclasses
import json
import sys

from benchmarks.registry import Group
from benchmarks.timing import share_machine


def main(module: str, name: str) -> None:
    share_machine()
    with contextlib.redirect_stdout(sys.stderr):
        row = Group(module).rows[name]()
    print(json.dumps(dataclasses.asdict(row)))


if __name__ == "__main__":
    main(*sys.argv[1:])
