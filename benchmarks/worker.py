"""The process that `registry` starts for a group: prints each named row as one line of JSON."""

import contextlib
import dataclasses
import json
import sys

from benchmarks.registry import Group


def main(module: str, *names: str) -> None:
    for name in names:
        with contextlib.redirect_stdout(sys.stderr):
            row = Group(module).rows[name]()
        print(json.dumps(dataclasses.asdict(row)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
