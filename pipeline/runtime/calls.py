"""The decorators of the functions of `pipeline.api`: arguments, result, errors and isolation."""

import functools
import inspect
import json
import os
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

from pipeline.errors import (
    PipelineError,
    WorkerLostError,
    disk_full_errors,
    is_out_of_memory,
    temporary_folder,
    without_secrets,
)
from pipeline.io.serialization import to_json
from pipeline.runtime import process
from pipeline.runtime.arguments import parameters_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_FEWEST_FREE_BYTES = 2**20


def api_call(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a function check its declared arguments, and return plain JSON values.

    It also raises only documented errors, and restores the state of the process.
    """
    return _wrap(function, nullcontext)


def exclusive_api_call(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Does the same as `api_call`, for a function that trains or uses Ray.

    Such calls take turns within a process, and an interrupt lets them save a checkpoint first.
    """
    return _wrap(function, _job)


@contextmanager
def _job() -> Iterator[None]:
    """Runs the block as this process's only job, and then lets `clean` empty the node's cache."""
    from pipeline.data.shards.cache import release_caches

    with process.exclusive_job(handle_signals=True):
        process.job_cleanup().callback(release_caches)
        yield


def _wrap(
    function: Callable[Parameters, Result], scope: Callable[[], AbstractContextManager[Any]]
) -> Callable[Parameters, Result]:
    """Returns `function` as a call of the API that runs inside `scope()`."""
    signature, declared = inspect.signature(function), parameters_of(function)

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        given = signature.bind(*arguments, **keywords)
        for each in declared:
            if each.name in given.arguments:
                given.arguments[each.name] = each.check(given.arguments[each.name])
        with process.preserve_process_state(), documented_errors(), scope():
            result: Result = json.loads(to_json(function(*given.args, **given.kwargs)))
            return result

    # `help` then shows a short signature, and each argument's description on a line of its own.
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    vars(call)["__signature__"] = inspect.Signature(plain)
    described = (f"- `{each.name}`: {each.help}" for each in declared)
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *described])
    return call


@contextmanager
def documented_errors() -> Iterator[None]:
    """Turns every explained failure into a PipelineError whose text and causes hold no secret."""
    try:
        try:
            with disk_full_errors():
                yield
        except WorkerLostError as error:  # outside a run, nothing restarts a loader
            raise PipelineError(f"{str(error).rstrip('.')}. Repeat the command.") from error
        except PipelineError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise PipelineError(
                    "The command ran out of memory. Use a smaller batch (--batch-size, or "
                    "train.batch_size), smaller images, or fewer data.loader_workers."
                ) from error
            if _is_full(folder := temporary_folder()):  # Ray, for one, then fails in many ways
                raise PipelineError(
                    f"The temporary folder {folder} is full, and the command failed: "
                    f"{error!r:.200}. Free some space there, or point $TMPDIR at a larger disk."
                ) from error
            raise
    except PipelineError as error:
        text = without_secrets(str(error))
        if not process.owns_process():
            text = text.replace(" in the command line", " in settings")
        error.args = (text,)
        printed = "".join(traceback.format_exception(error))
        if printed != without_secrets(printed):
            error.__cause__ = error.__context__ = None
        raise


def _is_full(folder: str) -> bool:
    """True if the folder's disk has next to no space left."""
    return os.path.isdir(folder) and shutil.disk_usage(folder).free < _FEWEST_FREE_BYTES
