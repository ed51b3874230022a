"""Collecting the samples of an audit, for tests of one kind of finding."""

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis.audit.sample import collect_samples
from conceptserve.core.progress import QuietProgress
from conceptserve.sources.class_labels.reader import read_classes

STAGE = QuietProgress().stage


def read_samples(explainer, labels_path, image_directory=None):
    classes = read_classes(labels_path, explainer.spec, image_directory)
    return collect_samples(explainer, classes, STAGE)[0]


def read_toy_samples(bundle, root, model=None, **classes):
    """Write and run a dataset; `classes` maps each label to its images' patch colors."""
    for offset, (label, images) in enumerate(classes.items()):
        for index, colors in enumerate(images):
            image, _ = synthetic.make_patched_image(5000 + 1000 * offset + index, colors)
            synthetic.save_image(image, root / label / f"{index}.png")
    return read_samples(Explainer.load(bundle, model=model or toy.Planted(), engine="torch"), root)
