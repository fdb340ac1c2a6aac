"""Runs a model eagerly, under `torch.compile`, or as CUDA graphs."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pipeline.config import TrainConfig
from pipeline.stopping import hangs
from pipeline.train.loader import Batch

Mode = Literal["eager", "compiled", "cuda_graphs"]

MAX_SHAPES = 64
"""Compiled versions of one function: caption buckets × image sizes × micro-batch sizes."""
MAX_COMPILE_SECONDS = 1800
"""One compilation counts as progress for this long."""


def forced_mode(train: TrainConfig, device: torch.device) -> Mode:
    """Returns the mode that the settings demand. With `auto` it is eager until a trial has run."""
    if train.cuda_graphs is True and device.type == "cuda":
        return "cuda_graphs"
    return "compiled" if train.compiles else "eager"


def compile_model(model: nn.Module, mode: Mode) -> Callable[[Batch], dict[str, Tensor]]:
    """Returns the model under `torch.compile`. Each new shape compiles at its first call."""
    options: dict[str, Any] = {
        "triton.cudagraphs": mode == "cuda_graphs",
        # The dropout of an eager pass, which a task's first pass relies on. The trial checks it.
        "fallback_random": True,
        "reorder_for_peak_memory": False,
    }
    # By default a second image size would give slower kernels that take any size.
    return torch.compile(model, dynamic=False, options=options)


class ForwardPass(nn.Module):
    """Calls a model in the current mode.

    DDP wraps this module, so the compiled code is the same with and without DDP.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.mode: Mode = "eager"
        self._run: Callable[[Batch], dict[str, Tensor]] = model.__call__

    def use(self, mode: Mode, *, tolerate_errors: bool = False) -> None:
        """Switches to a mode, and frees the compiled code and CUDA graphs of the last one.

        With `tolerate_errors`, a shape that fails to compile runs eagerly, with torch's warning.
        """
        self._tolerates_errors = tolerate_errors
        if mode == self.mode:
            return
        was_compiled, self._run, self.mode = self.mode != "eager", self.model.__call__, "eager"
        if was_compiled:
            self.model.zero_grad()  # a gradient may lie in the memory of a CUDA graph
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        if mode != "eager":
            self._run, self.mode = compile_model(self.model, mode).__call__, mode  # type: ignore[operator]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the model's losses."""
        if self.mode == "eager":
            return self._run(batch)
        if self.mode == "cuda_graphs":
            torch.compiler.cudagraph_mark_step_begin()
        with _compiler_settings(self._tolerates_errors), _heartbeats_while_compiling():
            return self._run(batch)


@contextmanager
def _compiler_settings(tolerate_errors: bool) -> Iterator[None]:
    """Sets the compiler's process-wide options, within the block only."""
    import torch._dynamo  # slow to import, and a driver compiles nothing
    import torch._functorch.config

    with (
        torch._dynamo.config.patch(
            recompile_limit=MAX_SHAPES,
            suppress_errors=tolerate_errors,
            optimize_ddp=False,  # it would cut the graphs differently from those of the trial
        ),
        torch._functorch.config.patch(
            backward_pass_autocast="off",  # as in an eager step
            force_non_lazy_backward_lowering=True,  # so that all compiling happens in this block
        ),
    ):
        yield


@contextmanager
def _heartbeats_while_compiling() -> Iterator[None]:
    """Tells the hang detector that each compilation in the block is progress.

    A new shape may compile at any step, and other processes do most of that work.
    """
    with ExitStack() as running, ExitStack() as undo:

        def start(_: object) -> None:
            running.enter_context(_heartbeats())

        def end(_: object) -> None:
            running.close()

        handler = torch._dynamo.callback_handler
        undo.callback(handler.remove_start_callback, handler.register_start_callback(start))
        undo.callback(handler.remove_end_callback, handler.register_end_callback(end))
        yield


@contextmanager
def _heartbeats() -> Iterator[None]:
    """Sends heartbeats during the block, for `MAX_COMPILE_SECONDS` at most."""
    done, deadline = threading.Event(), time.monotonic() + MAX_COMPILE_SECONDS

    def send() -> None:
        while not done.wait(hangs.TICK_SECONDS / 2) and time.monotonic() < deadline:
            hangs.heartbeat(expect_next_batch=False)

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
