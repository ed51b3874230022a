"""A group of a gallery's images as a CSV file, which `audit` and `repair` accept as a table."""

from collections.abc import Sequence

from pydantic import Field, NonNegativeInt

from conceptserve.bundle.gallery import GalleryImage
from conceptserve.core.records import Record
from conceptserve.core.storage.staging import create_staging_directory
from conceptserve.explorer.queries import Json
from conceptserve.methods.tasks import get_task
from conceptserve.models.spec import ModelSpec

_COLUMN_TYPES = {"probability": "DOUBLE", "value": "DOUBLE", "correct": "BOOLEAN"}


class ImageSelection(Record):
    images: list[NonNegativeInt] = Field(min_length=1)
    """Gallery indices, in the order of the rows."""


def export_csv(spec: ModelSpec, images: Sequence[GalleryImage], files: Sequence[str]) -> bytes:
    """Return a row for each of one or more `images`, whose paths are `files`."""
    from conceptserve.analysis.flat_tables import write_records

    rows = [{"file": f} | _describe_image(spec, e) for f, e in zip(files, images, strict=True)]
    columns = {name: _COLUMN_TYPES.get(name, "VARCHAR") for name in rows[0]}
    with create_staging_directory(None) as directory:
        write_records(rows, columns, path := directory / "images.csv")
        return path.read_bytes()


def _describe_image(spec: ModelSpec, image: GalleryImage) -> Json:
    get_name = spec.classes.get_unique_label
    if get_task(spec) == "regression":
        return {"output": get_name(image.label), "value": image.value}
    if get_task(spec) == "multi_label":
        # Galleries before format 3 store neither list.
        labels = (image.label,) if image.labels is None else image.labels
        predicted = image.predicted_labels
        return {
            "label": ";".join(get_name(label) for label in labels if label >= 0),
            "predicted": ";".join(map(get_name, predicted or ())),
            "correct": None if predicted is None else labels == predicted,
        }
    return {
        "label": get_name(image.label),
        "predicted": get_name(image.predicted),
        "probability": image.predicted_probability,
        "correct": image.label == image.predicted,
    }
