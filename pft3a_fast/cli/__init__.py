"""The `pft3a` command. Each subcommand is a lazily imported module with `add_arguments` and `run`."""

import argparse
import importlib
import io
import shlex
import sys
from collections.abc import Sequence

from pft3a_fast.utils.errors import InputError, Message, Option

COMMANDS = {
    "demo": "adapt a model to a real shift, with nothing to download",
    "fit": "train a model on a labelled CSV or Parquet table",
    "predict": "predict a CSV or Parquet table, adapting to it",
    "bench": "time the operators and the adapter against plain PyTorch",
    "info": "print how the kernels were built",
    "study": "compare adaptation methods on shifted and unshifted streams",
}

_SIGINT_EXIT_CODE = 130
_SINGLE_VALUE_OPTIONS = ("missing",)  # these flags are repeated for each value


def format_message(message: Message) -> str:
    """Join the parts of `message`, with each option written as a command-line flag."""
    return "".join(_format_option(part) if isinstance(part, Option) else part for part in message)


def _format_option(option: Option) -> str:
    flag = "--" + option.name.replace("_", "-")
    values = [str(value) for value in (option.value if isinstance(option.value, list) else [option.value])]
    if option.name in _SINGLE_VALUE_OPTIONS or any(value.startswith("-") for value in values):
        return " ".join(f"{flag}{'=' if value.startswith('-') else ' '}{_quote_value(value)}" for value in values)
    return " ".join([flag, *map(_quote_value, values)])


def _quote_value(value: str) -> str:
    if value == "\t":
        return "tab"
    return f"'{value}'" if value in (",", ".") else shlex.quote(value)  # unquoted, these two read as punctuation


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console's encoding may not cover column names
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="pft3a", description="Test-time adaptation for tabular classifiers.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    command_parsers = {
        name: subparsers.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()
    }
    name = parser.parse_args(arguments[:1]).command
    try:
        command = importlib.import_module(f"{__name__}.{name}")
        command.add_arguments(command_parsers[name])
        command.run(parser.parse_args(arguments))
    except ModuleNotFoundError as error:
        sys.exit(f'pft3a {name}: {error}. In the project\'s directory, run: pip install ".[tables,study,bench]"')
    except InputError as error:
        sys.exit(f"pft3a {name}: {format_message(error.args)}")
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"pft3a {name}: {error}")
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_CODE)
