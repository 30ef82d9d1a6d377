"""The command line. Each command imports its work only when it runs, so that it needs only its own extras."""

from argparse import ArgumentParser

from memsearcher import __version__
from memsearcher.cli import (
    agent_commands,
    data_commands,
    evaluation_commands,
    index_commands,
    report_command,
    training_commands,
)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("memsearcher", description="Train and evaluate search agents with memory.")
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (
        training_commands,
        evaluation_commands,
        report_command,
        agent_commands,
        data_commands,
        index_commands,
    ):
        module.add_commands(subcommands)
    return parser
