"""Create ML's boxes, as labelImg and Roboflow write them: JSON lists of images."""

from pathlib import Path

from conceptserve.images.files import find_files
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, SkippedFiles
from conceptserve.sources.image_paths import ImagePathResolver
from conceptserve.sources.label_files import read_json_files
from conceptserve.sources.shapes import NamedShapes, convert_centered_box, shapes_dataset


def read(path: Path, source: Source) -> Dataset | None:
    """Read the JSON file `path`, or all those below it. Image paths are relative to each file."""
    files = [path] if path.suffix.lower() == ".json" else find_files(path, {".json"})
    images, resolver = {}, ImagePathResolver()
    skipped: SkippedFiles = []
    for file, data in read_json_files(files, skipped):
        for entry in data if isinstance(data, list) else []:
            if isinstance(entry, dict) and {"image", "annotations"} <= entry.keys():
                boxes = [(a["label"], _parse_box(a["coordinates"])) for a in entry["annotations"]]
                images[resolver.resolve_path(file.parent, entry["image"])] = NamedShapes(boxes)
    return shapes_dataset("Create ML", images, skipped, source) if images else None


def _parse_box(box: dict[str, float]) -> list[list[float]]:
    return convert_centered_box(*(float(box[key]) for key in ("x", "y", "width", "height")))
