"""Repairs of real models: Waterbirds, and planted marks."""

import numpy as np
import pytest

import conceptserve
import planted
import waterbirds
from audits import audit_directory

pytestmark = [pytest.mark.figures, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def linear_bundle(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("waterbirds")
    return waterbirds.bake_model(real_data / "waterbirds", "linear", 0, directory)


@pytest.mark.parametrize(("split", "min_worst_group"), [("train", 0.72), ("val", 0.86)])
def test_repair_raises_worst_group_on_waterbirds(real_data, linear_bundle, split, min_worst_group):
    root = real_data / "waterbirds"
    assert min(waterbirds.score_groups(root, linear_bundle)) < 0.55
    automatic, by_hand = (
        waterbirds.measure_repair(root, linear_bundle, split, choice)["groups"]
        for choice in ("automatic", "by_hand")
    )
    assert min(by_hand) >= min_worst_group
    assert min(by_hand[0], by_hand[3]) >= (0.88 if split == "train" else min_worst_group)
    assert min(automatic) >= min(by_hand) - 0.02


def test_repair_removes_planted_marks(real_data, tmp_path):
    classes = planted.load_class_crops(real_data / "imagewoof")
    names, class_marks = [f"breed{n}" for n in range(10)], {0: "cast", 4: "logo", 9: "frame"}

    def save_split(name, rows, get_mark):
        images = [
            [planted.add_mark(pixels, get_mark(label, n)) for n, pixels in enumerate(group[rows])]
            for label, group in enumerate(classes)
        ]
        return images, planted.save_class_crops(images, names, tmp_path / name)

    def get_mixed_mark(label, index):
        """Half of the images of every class have one of the marks."""
        return planted.MARKS[(label + index // 2) % 3] if index % 2 else None

    train, directory = save_split("train", np.s_[:20], lambda label, _: class_marks.get(label))
    bundle = conceptserve.bake(
        planted.finetune_resnet(train, tmp_path / "weights.safetensors", epochs=3),
        architecture="resnet18.tv_in1k",
        transform="pretrained",
        labels=names,
        classes=directory,
        discovery={"names": False},
        out=tmp_path / "bundle",
    )
    _, directory = save_split("fit", np.s_[20:35], get_mixed_mark)
    result = conceptserve.repair(bundle, directory, out=tmp_path / "repaired")
    print(result.summary, *result.limits, sep="\n")
    explainers = [
        conceptserve.Explainer.load(source, precision="float32")
        for source in (bundle, result.bundle)
    ]

    def measure_accuracies(mark):
        files = sorted(save_split(f"{mark}", np.s_[35:], lambda *_: mark)[1].glob("*/*.png"))
        labels = [
            [result.predictions[0].label for result in explainer.explain(files, explain=False)]
            for explainer in explainers
        ]
        return np.equal(labels, [file.parent.name for file in files]).mean(axis=1)

    unmarked, *marked = map(measure_accuracies, (None, *planted.MARKS))
    audit = audit_directory(result.bundle, save_split("mixed", np.s_[35:], get_mixed_mark)[1])
    print(unmarked, marked, *(finding.summary for finding in audit.findings), sep="\n")
    for mark, (before, after) in zip(planted.MARKS, marked, strict=True):
        assert before < unmarked[0] - 0.1
        # The cast and the frame also degrade the features, which no last layer can restore.
        assert unmarked[1] - after <= {"logo": 0.05, "cast": 0.2, "frame": 0.08}[mark]
    assert audit.get_findings("shortcut") == []
