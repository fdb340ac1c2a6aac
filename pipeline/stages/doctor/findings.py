"""What a check says, and how one that raises or hangs still says something."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pipeline.retries import checking_an_address


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None


def attempt(check: Callable[[], Finding], remedy: str, timeout: float) -> Finding:
    """`remedy` is for whatever the check does not explain itself."""
    found: list[Finding] = []

    def run() -> None:
        try:
            with checking_an_address():  # or a wrong endpoint would be retried for minutes
                found.append(check())
        except Exception as error:
            found.append(Finding("failed", in_one_line(error), remedy))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout)
    return found[0] if found else Finding("failed", f"No answer in {timeout:g} s.", remedy)


def in_one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]
