"""The `torchrec-io` command."""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import TFRecordError, printable
from ..records.scanner import MAX_RECORD_BYTES
from . import head, index, inspect, show, verify
from .command import BAD_DATA, BAD_USE, positive

_COMMANDS = {"inspect": inspect, "head": head, "show": show, "verify": verify, "index": index}
_EPILOG = """\
examples:
  torchrec-io inspect 'data/train-*'
  torchrec-io verify s3://bucket/data --storage-options '{"anon": true}'

exit codes:
  0  done
  1  the data is damaged, or is not what the command needs
  2  a bad argument, or a file that cannot be found, read or written
"""


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command = _COMMANDS[args.command]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_problem("warning", message)
            report, status = command.run(args)
        if args.json:
            print(json.dumps(report, indent=2, allow_nan=False))
        else:
            for line in command.lines(report):
                print(printable(line))
        sys.stdout.flush()
    # As in `| head`. Redirect stdout, or Python would report the error again at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (TFRecordError, OSError, ValueError, TypeError, ImportError, MemoryError) as error:
        _print_problem("error", str(error) or type(error).__name__)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return BAD_DATA if isinstance(error, TFRecordError) else BAD_USE
    return int(status)


def _print_problem(kind: str, message: object) -> None:
    print(f"torchrec-io: {kind}: {printable(str(message))}", file=sys.stderr)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(options := json.loads(text), dict):
            return options
    except ValueError:
        pass
    # argparse would quote the text, which may hold a secret.
    raise argparse.ArgumentTypeError("expected a JSON object")


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "torchrec-io", description="Look at TFRecord files.", epilog=_EPILOG, formatter_class=raw
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary, _, examples = (command.__doc__ or "").partition("\n\n")
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=examples, formatter_class=raw
        )
        sub.add_argument("files", nargs="+", metavar="FILES", help="paths, folders, globs or URLs")
        command.add_arguments(sub)
        sub.add_argument("--split", help="of a TFDS folder, as from_tfds takes it (default: all)")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("--storage-options", type=_json_object, metavar="JSON", help="for fsspec")
        sub.add_argument(
            "--max-record-bytes",
            type=positive,
            default=MAX_RECORD_BYTES,
            metavar="N",
            help="refuse larger records (default: 2 GiB)",
        )
    return parser
