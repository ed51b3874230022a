"""Explain an image classifier's predictions in named concepts."""

from typing import TYPE_CHECKING, Any

from conceptserve.core.errors import ConceptServeError, ImageError
from conceptserve.core.version import VERSION

if TYPE_CHECKING:
    from conceptserve.baking.api import bake
    from conceptserve.baking.repair.api import repair
    from conceptserve.baking.revisions.teach import teach
    from conceptserve.client.client import AsyncClient, Client
    from conceptserve.core.result import Result
    from conceptserve.explain.explainer import Explainer

__version__ = VERSION
__all__ = [
    "AsyncClient",
    "Client",
    "ConceptServeError",
    "Explainer",
    "ImageError",
    "Result",
    "bake",
    "repair",
    "teach",
]


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, so that `--help` loads neither NumPy nor torch."""
    if name in ("AsyncClient", "Client"):
        from conceptserve.client.client import AsyncClient, Client

        return Client if name == "Client" else AsyncClient
    if name == "Explainer":
        from conceptserve.explain.explainer import Explainer

        return Explainer
    if name == "Result":
        from conceptserve.core.result import Result

        return Result
    if name == "bake":
        from conceptserve.baking.api import bake

        return bake
    if name == "repair":
        from conceptserve.baking.repair.api import repair

        return repair
    if name == "teach":
        from conceptserve.baking.revisions.teach import teach

        return teach
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
