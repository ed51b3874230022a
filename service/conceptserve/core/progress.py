"""Progress reporting for long-running operations."""

import logging
from collections.abc import Callable
from typing import Protocol

StageCallback = Callable[[str, int], Callable[[int], None]]
"""The type of `Progress.stage`, for work that reports stages but no notes."""


class Progress(Protocol):
    """Receives the stages and the warnings of a long-running operation."""

    def stage(self, title: str, total: int) -> Callable[[int], None]:
        """Begin a stage of `total` steps, and return a callback that adds completed steps."""

    def note(self, message: str) -> None:
        """Report a non-fatal `message` to the user."""


class QuietProgress:
    """A `Progress` that shows no stages and logs the notes as warnings."""

    def stage(self, title: str, total: int) -> Callable[[int], None]:
        return lambda steps: None

    def note(self, message: str) -> None:
        logging.getLogger("conceptserve").warning("%s", message)
