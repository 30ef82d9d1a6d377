"""What the commands' parsers are built from."""

import argparse
import math
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any


def add_command(
    group: Any, name: str, summary: str, run: Callable[..., None], extra: str = "local,retriever"
) -> ArgumentParser:
    """`extra` is what to install if one of the command's imports is missing."""
    command: ArgumentParser = group.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(run=run, extra=extra)
    return command


def add_group(subcommands: Any, name: str, summary: str) -> Any:
    return subcommands.add_parser(name, help=summary).add_subparsers(required=True, metavar="ACTION")


def pair(text: str) -> tuple[str, str]:
    key, is_set, value = text.partition("=")
    if not is_set:
        raise argparse.ArgumentTypeError(f"'{text}' is not KEY=VALUE")
    return key, value


def whole(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of {least} or more")
        return int(text)

    return whole_number


def amount(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"'{text}' is not a number of {least} or more")
        return float(text)

    return number
