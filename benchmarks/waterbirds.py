"""Worst-group accuracy on Waterbirds, before and after `repair`.

.venv/bin/python benchmarks/waterbirds.py WATERBIRDS WORK_DIRECTORY [--models linear] [--seeds 0 1]

WATERBIRDS has train/, val/ and test/, each with a directory per class, and SPLIT-groups.csv with
the columns file, label and background. Those tables score the results, and give the true
backgrounds to one comparison. No repair reads them. Bundles in WORK_DIRECTORY are reused.
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import timm
import torch

import conceptserve
from conceptserve.baking.repair import observations
from conceptserve.bundle.storage import open_bundle
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.models.execution.features import normalize_pixels

ARCHITECTURES = {
    "linear": "resnet18.tv_in1k",
    "last_stage": "resnet18.tv_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
LABELS = ("landbird", "waterbird")
PREPROCESSING = Preprocessing(size=224)
CHOICES = ("automatic", "by_hand", "true_backgrounds")
CONCEPTS_BY_HAND = ("sea", "lake", "forest")
INVERSE_PENALTY = 0.02


def read_groups(root, split):
    """Return the files of `split`, their labels, and whether each has a water background."""
    with (root / f"{split}-groups.csv").open() as table:
        rows = sorted(csv.DictReader(table), key=lambda row: row["file"])
    labels = np.array([LABELS.index(row["label"]) for row in rows])
    is_water = np.array([row["background"] == "water" for row in rows])
    return [root / row["file"] for row in rows], labels, is_water


@torch.no_grad()
def compute_outputs(module, files):
    outputs = []
    for start in range(0, len(files), 16):
        windows = [preprocess_exact(file, PREPROCESSING)[0] for file in files[start : start + 16]]
        outputs.append(module(normalize_pixels(torch.tensor(np.stack(windows)), PREPROCESSING)))
    return torch.cat(outputs)


def fit_logistic_head(head, features, labels):
    """Set the two rows of `head` to a logistic regression with the L2 penalty INVERSE_PENALTY."""
    weight = torch.zeros(features.shape[1], requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        logits = features @ weight + bias
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float())
        (loss := loss + weight @ weight / (2 * INVERSE_PENALTY * len(labels))).backward()
        return loss

    optimizer.step(compute_loss)
    head.weight.data, head.bias.data = (
        torch.stack([-weight, weight]) / 2,
        torch.cat([-bias, bias]) / 2,
    )


def train_model(root, kind, seed, path):
    """Fit a head on train, or for "last_stage" train it with `layer4` for two epochs."""
    torch.manual_seed(seed)
    model = timm.create_model(ARCHITECTURES[kind], pretrained=True, num_classes=2).eval()
    files, labels, _ = read_groups(root, "train")
    labels = torch.tensor(labels)
    if kind == "last_stage":
        inputs = compute_outputs(torch.nn.Sequential(*list(model.children())[:7]), files)
        torch.nn.init.normal_(model.fc.weight, std=0.01)
        stage = {"params": model.layer4.parameters(), "lr": 1e-4}
        optimizer = torch.optim.Adam([stage, {"params": model.fc.parameters()}], 3e-3)
        for batch in [rows for _ in range(2) for rows in torch.randperm(len(files)).split(20)]:
            optimizer.zero_grad()
            logits = model.forward_head(model.layer4(inputs[batch]))
            torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
    else:
        features = compute_outputs(
            lambda images: model.forward_head(model.forward_features(images), pre_logits=True),
            files,
        )
        fit_logistic_head(model.get_classifier(), features, labels)
    safetensors.torch.save_file(model.state_dict(), path)


def bake_model(root, kind, seed, work_directory):
    """Return the directory of the default bake of a model that is trained on train."""
    if not (out := work_directory / f"{kind}-{seed}").exists():
        train_model(root, kind, seed, weights := out.with_suffix(".safetensors"))
        settings = {"preprocessing": PREPROCESSING.model_dump(), "labels": LABELS, "seed": seed}
        architecture = ARCHITECTURES[kind].partition(".")[0]
        conceptserve.bake(
            architecture, weights=weights, classes=root / "train", out=out, **settings
        )
    return out


def score_groups(root, bundle):
    """Return the test accuracy of landbirds on land and on water, then of waterbirds."""
    files, labels, is_water = read_groups(root, "test")
    explainer = conceptserve.Explainer.load(bundle, precision="float32", many=True)
    results = explainer.stream(files, explain=False)
    is_correct = np.array([result.predictions[0].index for result in results]) == labels
    groups = 2 * labels + is_water
    return [round(float(is_correct[groups == group].mean()), 3) for group in range(4)]


def run_repair(root, bundle, split, choice, out):
    """Repair `bundle` on `split`. "true_backgrounds" replaces the detectors' groups."""
    names = {concept.name for concept in open_bundle(bundle).manifest.concepts}
    ignore = [] if choice == "automatic" else [name for name in CONCEPTS_BY_HAND if name in names]
    if choice != "true_backgrounds":
        return conceptserve.repair(bundle, root / split, out=out, ignore=ignore)
    files, _, is_water = read_groups(root, split)
    truth = dict(zip(files, is_water, strict=True))

    def read_true_certainty(cue):
        values = np.array([truth[file] for file in cue.sample.files])
        return (values if (values == cue.is_present).mean() > 0.5 else ~values).astype(float)

    with mock.patch.object(observations, "compute_certainty", read_true_certainty):
        return conceptserve.repair(bundle, root / split, out=out, ignore=ignore)


def measure_repair(root, bundle, split, choice):
    """Return the status, the CPU seconds and the groups' test accuracies of one repair."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        result = run_repair(root, bundle, split, choice, Path(directory, "repaired"))
        seconds = round(time.process_time() - start_time)
        groups = score_groups(root, result.bundle or bundle)
    return {"status": result.status, "cpu_seconds": seconds, "groups": groups}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=[*ARCHITECTURES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--splits", nargs="+", choices=["train", "val"], default=["train", "val"])
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=CHOICES)
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    for kind in args.models:
        bundles = [bake_model(args.root, kind, seed, args.work_directory) for seed in args.seeds]
        print_mean({"model": kind}, [{"groups": score_groups(args.root, b)} for b in bundles])
        for split in args.splits:
            for choice in args.choices:
                runs = [measure_repair(args.root, bundle, split, choice) for bundle in bundles]
                print_mean({"model": kind, "repaired_on": split, "choice": choice}, runs)


def print_mean(case, runs):
    groups = np.array([run["groups"] for run in runs])
    means = {"worst_group": groups.min(axis=1).mean(), "common": groups[:, [0, 3]].mean(axis=0)}
    rounded = {name: value.round(3).tolist() for name, value in means.items()}
    print(json.dumps(case | rounded | {"runs": runs}), flush=True)


if __name__ == "__main__":
    main()
