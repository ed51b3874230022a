"""Imports OpenVINO without its telemetry.

Importing openvino sends a usage event through the openvino_telemetry package. If that package
cannot be imported, OpenVINO uses a no-op stub, so it is hidden during this one import.
"""

import sys

_hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
try:
    import openvino as ov
    import openvino.opset13 as ops
    import openvino.passes  # noqa: F401
    from openvino.utils.node_factory import NodeFactory
finally:
    if _hidden:
        del sys.modules["openvino_telemetry"]

__all__ = ["NodeFactory", "ops", "ov"]
