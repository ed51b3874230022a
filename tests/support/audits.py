"""Running audits in tests."""

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis.audit import report
from conceptserve.core.progress import QuietProgress


def audit_directory(bundle, directory, **load_options):
    return report.run_audit(
        Explainer.load(bundle, **load_options), directory, QuietProgress().stage
    )


def audit_toy(bundle, root, model=None, **classes):
    """Write and audit a dataset; `classes` maps each label to its images' patch colors."""
    for label, images in classes.items():
        for index, colors in enumerate(images):
            synthetic.save_image(
                synthetic.make_patched_image(index, colors)[0], root / label / f"{index}.png"
            )
    return audit_directory(bundle, root, model=model or toy.Planted(), engine="torch")
