"""The `virtex` command. It parses the arguments, calls `pipeline.api` and prints the result."""

import os
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from pipeline import __version__, api
from pipeline.cli import arguments, output
from pipeline.errors import PipelineError, UsageError, without_secrets
from pipeline.io.progress import log_to_stderr
from pipeline.io.serialization import to_json
from pipeline.runtime.process import own_process
from pipeline.stopping.signals import handle_signals


@dataclass(frozen=True)
class Command:
    """One command: its function in the API, its arguments, its text output and its help line."""

    function: Callable[..., dict[str, Any]]
    add_arguments: Callable[[ArgumentParser], None] | None
    format_result: Callable[[dict[str, Any], Namespace], str]
    help: str


class _Parser(ArgumentParser):
    """An argument parser whose errors do not repeat a URL's password or signature."""

    def error(self, message: str) -> NoReturn:
        """Prints a usage error without credentials, and exits."""
        super().error(without_secrets(message))


COMMANDS = {
    "adapt": Command(
        api.adapt,
        arguments.add_adapt,
        output.format_adapt,
        "Improve a pretrained backbone on your captioned images, and compare it with the download. "
        "Repeat the command to resume.",
    ),
    "shard": Command(
        api.shard,
        arguments.add_shard,
        output.format_shard,
        "Pack captioned images into shuffled, indexed WebDataset tars.",
    ),
    "inspect": Command(
        api.inspect,
        arguments.add_inspect,
        output.format_inspect,
        "Summarise a dataset, and write a page that shows samples as the model will see them.",
    ),
    "pretrain": Command(
        api.pretrain,
        arguments.add_pretrain,
        output.format_pretrain,
        "Train a backbone by captioning. Repeat the command to resume.",
    ),
    "transfer": Command(
        api.transfer,
        arguments.add_transfer,
        output.format_transfer,
        "Measure a backbone on a downstream task. Repeat the command to resume.",
    ),
    "sweep": Command(
        api.sweep,
        arguments.add_sweep,
        output.format_sweep,
        "Run an ablation: several pretraining trials in parallel, each scored by linear probes. "
        "Repeat the command to resume.",
    ),
    "run": Command(
        api.run,
        arguments.add_run,
        output.format_run,
        "Run a whole study: sharding, pretraining, transfer tasks, baselines and the report. "
        "Repeating the command runs only the stages that are unfinished or have changed.",
    ),
    "caption": Command(
        api.caption,
        arguments.add_caption,
        output.format_caption,
        "Caption images with a run's model, and optionally draw attention maps.",
    ),
    "predict": Command(
        api.predict,
        arguments.add_predict,
        output.format_predict,
        "Run a trained classifier or detector on images, or classify them zero-shot.",
    ),
    "embed": Command(
        api.embed,
        arguments.add_embed,
        output.format_embed,
        "Write a backbone's features of images, or of a dataset, to a Parquet file.",
    ),
    "search": Command(
        api.search,
        arguments.add_search,
        output.format_search,
        "Find the images that match a text.",
    ),
    "score": Command(
        api.score,
        arguments.add_score,
        output.format_score,
        "Score captions against references: CIDEr, BLEU, ROUGE-L and, on request, SPICE.",
    ),
    "export": Command(
        api.export,
        arguments.add_export,
        output.format_export,
        "Write a backbone or a classifier for timm, ONNX, MLflow, torchvision or detectron2.",
    ),
    "import": Command(
        api.import_run,
        arguments.add_import,
        output.format_import,
        "Import a checkpoint from the VirTex authors' code as a run.",
    ),
    "report": Command(
        api.report,
        arguments.add_report,
        output.format_report,
        "Compare the stored runs in a report, as HTML, Markdown and CSV.",
    ),
    "status": Command(
        api.status,
        None,
        output.format_status,
        "List the stored datasets, runs and stages, with their progress and size.",
    ),
    "clean": Command(
        api.clean,
        arguments.add_clean,
        output.format_removal,
        "Free disk space: remove finished runs' checkpoints, abandoned partial files and this "
        "node's cache. It lists them and asks first.",
    ),
    "delete": Command(
        api.delete,
        arguments.add_delete,
        output.format_removal,
        "Delete a run (with its MLflow entry), a dataset or a study. It asks first.",
    ),
    "logs": Command(
        api.logs,
        arguments.add_logs,
        output.format_logs,
        "Print a run's log, from the driver and every worker, and why it failed.",
    ),
    "sync": Command(
        api.sync,
        None,
        output.format_sync,
        "Send the stored runs to MLflow, for example after an MLflow outage.",
    ),
    "doctor": Command(
        api.doctor,
        arguments.add_doctor,
        output.format_doctor,
        "Check that every node of the cluster is ready for training, and say how to fix problems.",
    ),
}
_PATHS_BEFORE_SETTINGS = {"adapt": "source", "embed": "images"}
_RESUMABLE = ("adapt", "shard", "pretrain", "transfer", "sweep", "run")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns the exit status: 2 for the user's mistake, 1 for a failure."""
    argv = list(sys.argv[1:] if argv is None else argv)
    top, parsers = build_parsers()
    name = top.parse_args(argv[:1]).command
    command, args = COMMANDS[name], parsers[name].parse_intermixed_args(argv[1:])
    if paths := _PATHS_BEFORE_SETTINGS.get(name):  # argparse gives both lists to the first
        vars(args)[paths], args.settings = arguments.separate_settings(
            vars(args)[paths] + args.settings
        )
    keywords = {key: value for key, value in vars(args).items() if key != "json"}
    log_to_stderr()
    _import_from_current_folder()
    try:
        if name == "caption" and args.json and args.format in ("text", "coco") and not args.out:
            raise UsageError(f"--json takes standard output. Give --format {args.format} an --out.")
        with own_process(), handle_signals(may_exit=True), _stdout_to_stderr():
            result = command.function(**keywords)
    except PipelineError as error:
        return _fail(f"Error: {error}", 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        resumes = name in _RESUMABLE or (name == "embed" and bool(args.data))
        return _fail("Interrupted." + " Repeat the command to resume." * resumes, 1)
    except Exception:
        return _fail(traceback.format_exc(), 1)
    print(to_json(result) if args.json else command.format_result(result, args), flush=True)
    if result.get("needs_yes"):
        return _fail("Nothing was removed. To remove it, repeat the command with --yes.", 2)
    return 1 if result.get("failed") else 0


def build_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Returns the top-level parser, and each command's parser by its name.

    The commands' parsers are not subparsers, which could not mix flags and `key=value` settings.
    """
    top = _Parser(
        "virtex", description="Turns captioned images into a visual backbone, and measures it."
    )
    top.add_argument("--version", action="version", version=__version__)
    listed = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers: dict[str, ArgumentParser] = {}
    for name, command in COMMANDS.items():
        listed.add_parser(name, help=command.help)
        parser = parsers[name] = _Parser(f"virtex {name}", None, command.help)
        if command.add_arguments:
            command.add_arguments(parser)
        arguments.add_common(parser)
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
