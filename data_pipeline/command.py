"""The shell that every command shares: its own flags, logs on standard error, one-line errors."""

import io
import logging
import sys
from collections.abc import Callable

from absl import flags

from data_pipeline.errors import UserError, nearest, up_to_address

INTERRUPTED = 130  # what shells report for Ctrl-C


def run_command(
    action: Callable[[flags.FlagValues], None],
    own: flags.FlagValues,
    usage: str,
    positional: str | None = None,
) -> None:
    """Parses the command line into `own` and calls `action`. `--help` prints `usage` and flags.

    Bare arguments are added to the flag named `positional`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks loses no results
        sys.stdout.reconfigure(errors="backslashreplace")
    if {"--help", "-h"} & set(sys.argv[1:]):
        lines = [flags.text_wrap(f"--{name}: {own[name].help}", 96, " " * 6, "  ") for name in own]
        sys.stdout.write("\n".join([usage.strip(), "", "Flags:", *lines, ""]))
        return
    _log_to_standard_error()
    try:
        _parse(own, positional)
        action(own)
    except (UserError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _parse(own: flags.FlagValues, positional: str | None) -> None:
    own.set_gnu_getopt()
    try:
        _, *stray = own(sys.argv)
    except flags.UnrecognizedFlagError as error:
        hint = nearest(f"--{error.flagname}", [f"--{name}" for name in own])
        raise UserError(f"unknown flag --{up_to_address(error.flagname)}; {hint}") from None
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}; see --help") from None
    if stray and positional:
        own[positional].parse(stray)
    elif stray:
        raise UserError(f'unexpected argument "{up_to_address(stray[0])}"; see --help')


def _log_to_standard_error() -> None:
    for package in ("data_pipeline", "nmp_jax"):
        logger = logging.getLogger(package)
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
