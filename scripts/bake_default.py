"""Rebuild artifacts/default from the data sets that artifacts/README.md lists.

.venv/bin/python scripts/bake_default.py DATA_DIRECTORY
"""

import shutil
import sys
import tempfile

import conceptserve
from conceptserve.bundle.storage import get_default_bundle_path, open_bundle, rewrite_bundle
from conceptserve.engines.agreement import select_effective_agreements


def replace_default_bundle(new, staging):
    """Install the bundle `new`. Agreement measurements carry over if the model is unchanged."""
    old, manifest = open_bundle().manifest, new.manifest
    has_same_weights = old.model.weights_digest == manifest.model.weights_digest
    if has_same_weights and old.model.split == manifest.model.split:
        # The old measurements take precedence: they used ImageNet images, and more of them.
        agreements = select_effective_agreements([*manifest.agreements, *old.agreements])
        manifest = manifest.model_copy(update={"agreements": agreements})
    for file in rewrite_bundle(new, f"{staging}/default", manifest).served_files:
        shutil.copyfile(file, get_default_bundle_path() / file.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        recipe = get_default_bundle_path().with_suffix(".toml")
        bundle = conceptserve.bake(recipe=recipe, data=sys.argv[1], out=f"{directory}/new")
        replace_default_bundle(bundle, directory)
