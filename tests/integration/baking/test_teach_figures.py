"""Teaching from 12 patches of a bundle's own images, after a bake without --reference."""

from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import timm
from PIL import Image

import conceptserve
from conceptserve import Explainer
from conceptserve.baking.revisions.teach import create_taught_concept, teach_examples
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.taught_examples import TaughtExample
from conceptserve.core.progress import QuietProgress
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.images.files import find_files, list_subdirectories
from conceptserve.sources.dataset import WindowImage

pytestmark = [pytest.mark.figures, pytest.mark.timeout(3600)]

PREPROCESSING = {"size": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CENTER_BOX = 0.25, 0.25, 0.75, 0.75


def read_boxes(file):
    """Return the boxes in `file` by name: those of its VOC file, or else its center."""
    if not file.with_suffix(".xml").exists():
        return {file.parent.name: (CENTER_BOX,)}
    root, boxes = ElementTree.parse(file.with_suffix(".xml")), {}
    size = [float(root.findtext(f"size/{side}")) for side in ("width", "height")]
    for element in root.iter("object"):
        sides = [float(element.findtext(f"bndbox/{s}")) for s in ("xmin", "ymin", "xmax", "ymax")]
        boxes.setdefault(element.findtext("name"), []).append(tuple(np.divide(sides, size * 2)))
    return boxes


def bake_untrained_head(classes, directory):
    """Teaching reads only the backbone, so the head stays random."""
    labels = [path.name for path in list_subdirectories(classes)]
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(labels))
    safetensors.torch.save_file(model.state_dict(), weights := directory / "weights.safetensors")
    settings = {"labels": labels, "preprocessing": PREPROCESSING | {"mode": "squash"}}
    settings |= {"concepts": "colours", "discover": False, "allow_low_accuracy": True}
    return conceptserve.bake(
        architecture="resnet18", weights=weights, classes=classes, out=directory / "old", **settings
    )


@pytest.mark.parametrize(
    ("dataset", "names", "cropped_names"),
    [
        ("steel", ["crazing", "inclusion", "patches", "pitted_surface", "scratches"], []),
        ("imagenette", ["church", "chain saw", "golf ball", "tench"], ["gas pump", "parachute"]),
    ],
)
def test_taught_concepts_are_reported_in_fresh_images(
    real_data, tmp_path, dataset, names, cropped_names
):
    bundle = bake_untrained_head(classes := real_data / dataset / "train", tmp_path)
    explainer, gallery = Explainer.load(bundle, precision="float32"), Gallery.from_bundle(bundle)
    files = find_files(real_data / dataset / "test")
    traces, rates = [explainer.trace_images([file])[0] for file in files], []
    for name in names + cropped_names:
        patches = [
            (gallery.get_thumbnail_path(index), read_boxes(classes / entry.file)[name][0])
            for index, entry in enumerate(gallery.index.photos)
            if entry.file.startswith(f"{name}/")
        ][:12]
        if name in cropped_names:
            crops = [Image.open(path).crop([224 * side for side in box]) for path, box in patches]
            taught = conceptserve.teach(bundle.path, name, crops, out=tmp_path / name)
        else:
            examples = [TaughtExample(WindowImage(path), (box,)) for path, box in patches]
            concept = create_taught_concept(bundle, name, "concept", model_labelled=False)
            taught = teach_examples(explainer, concept, examples, tmp_path / name, QuietProgress())
        scorer = ConceptScorer.from_bundle(taught.bundle, like=np.zeros(0))
        detections = (scorer.detect(t.features[None], t.early_features[None]) for t in traces)
        is_seen = np.array([scorer.find_seen(detection)[0, -1] for detection in detections])
        is_present = np.array([name in read_boxes(file) for file in files])
        rates.append((is_seen[is_present].mean(), is_seen[~is_present].mean()))
        print(taught.summary, "Recall {:.2f}, false positive rate {:.3f}.".format(*rates[-1]))
    recall, false_positive_rate = np.mean(rates, axis=0)
    assert recall >= 0.8
    assert false_positive_rate <= 0.05
