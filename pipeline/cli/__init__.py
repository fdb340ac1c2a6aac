"""The `virtex` command. It parses the arguments, calls `pipeline.api` and prints the result."""

import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pipeline import __version__, api
from pipeline.cli import output
from pipeline.cli.arguments import CommandParser, Parser
from pipeline.errors import PipelineError, UsageError, without_secrets
from pipeline.io.progress import log_to_stderr
from pipeline.io.serialization import to_json
from pipeline.runtime.process import own_process
from pipeline.stopping.signals import handle_signals

COMMANDS: dict[str, tuple[Callable[..., dict[str, Any]], output.Formatter]] = {
    "adapt": (api.adapt, output.format_adapt),
    "shard": (api.shard, output.format_shard),
    "inspect": (api.inspect, output.format_inspect),
    "pretrain": (api.pretrain, output.format_pretrain),
    "transfer": (api.transfer, output.format_transfer),
    "sweep": (api.sweep, output.format_sweep),
    "run": (api.run, output.format_run),
    "caption": (api.caption, output.format_caption),
    "predict": (api.predict, output.format_predict),
    "embed": (api.embed, output.format_embed),
    "search": (api.search, output.format_search),
    "score": (api.score, output.format_score),
    "export": (api.export, output.format_export),
    "import": (api.import_run, output.format_import),
    "report": (api.report, output.format_report),
    "status": (api.status, output.format_status),
    "clean": (api.clean, output.format_removal),
    "delete": (api.delete, output.format_removal),
    "logs": (api.logs, output.format_logs),
    "sync": (api.sync, output.format_sync),
    "doctor": (api.doctor, output.format_doctor),
}
"""Each command's function, and the function that turns its result into text."""
_RESUMABLE = ("adapt", "shard", "pretrain", "transfer", "sweep", "run")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns the exit status: 2 for the user's mistake, 1 for a failure."""
    argv = list(sys.argv[1:] if argv is None else argv)
    top, parsers = build_parsers()
    name = top.parse_args(argv[:1]).command
    function, format_result = COMMANDS[name]
    keywords = parsers[name].keywords(argv[1:])
    args = Namespace(**keywords)
    del keywords["json"]
    log_to_stderr()
    _import_from_current_folder()
    try:
        if name == "caption" and args.json and args.format in ("text", "coco") and not args.out:
            raise UsageError(f"--json takes standard output. Give --format {args.format} an --out.")
        with own_process(), handle_signals(may_exit=True), _stdout_to_stderr():
            result = function(**keywords)
    except PipelineError as error:
        return _fail(f"Error: {error}", 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        resumes = name in _RESUMABLE or (name == "embed" and bool(args.data))
        return _fail("Interrupted." + " Repeat the command to resume." * resumes, 1)
    except Exception:
        return _fail(traceback.format_exc(), 1)
    print(to_json(result) if args.json else format_result(result, args), flush=True)
    if result.get("needs_yes"):
        return _fail("Nothing was removed. To remove it, repeat the command with --yes.", 2)
    return 1 if result.get("failed") else 0


def build_parsers() -> tuple[Parser, dict[str, CommandParser]]:
    """Returns the top-level parser, and each command's parser by its name.

    The commands' parsers are not subparsers, which could not mix flags and `key=value` settings.
    """
    top = Parser(
        "virtex", description="Turns captioned images into a visual backbone, and measures it."
    )
    top.add_argument("--version", action="version", version=__version__)
    listed = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers: dict[str, CommandParser] = {}
    for name, (function, _) in COMMANDS.items():
        summary = (function.__doc__ or "").partition("\n")[0]
        summary += " Repeat the command to resume." * (name in _RESUMABLE)
        listed.add_parser(name, help=summary)
        parsers[name] = CommandParser(name, function, summary)
    return top, parsers


def _import_from_current_folder() -> None:
    """Lets `model.objective=module:Class` find a file here. Installed packages come first."""
    with suppress(FileNotFoundError):  # the folder has been deleted
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())


def _fail(message: str, status: int) -> int:
    """Prints the message to standard error without secrets, and returns `status`."""
    print(without_secrets(message), file=sys.stderr)
    return status


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error during the block.

    Libraries and Ray's processes print too, and standard output is for the result alone.
    """
    sys.stdout.flush()
    saved, stream = os.dup(1), sys.stdout
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        stream.flush()
        os.dup2(saved, 1)
        os.close(saved)
        sys.stdout = stream
