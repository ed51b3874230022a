"""The commands that report on a bundle: `inspect`, `evaluate`, `compare` and `audit`."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from conceptserve.analysis.document import Document
from conceptserve.cli import arguments as shared
from conceptserve.cli.terminal import ensure_writable, open_progress, print_document, print_error
from conceptserve.core.options import LoadOptions

if TYPE_CHECKING:
    from conceptserve.explain.explainer import Explainer

FirstIdOption = Annotated[
    int | None, Option(min=0, max=1, help="The mask value of the first name, if it is in doubt.")
]
TableImagesOption = Annotated[
    Path | None, Option("--images", help="Where the photos of a table are.")
]
_MARKS_HELP = "Run the labeller, if the bake used it, for marks and (in audit) for wrong labels."
MarksOption = Annotated[bool, Option(help=_MARKS_HELP)]
_AUDIT_HELP = "Compare the predictions on a folder with one subfolder per class, or on a table."
_REGRESSION_GATE_HELP = (
    "Exit with 1 if a class, a slice or the overall accuracy is significantly worse, by at least "
    "this fraction, or if the photos are too few to tell."
)
_GATE_HELP = (
    "Exit with 1 on a shortcut, suspect, slice, confusion or label this large, or if the photos "
    "are too few to test for it. Repeatable."
)


def inspect(
    bundle: shared.OptionalBundleArgument = None,
    as_json: shared.JsonOption = False,
    html: shared.HtmlOption = None,
    full: shared.FullOption = False,
) -> None:
    """Show a bundle's model, its concepts, and what each class leans on."""
    from conceptserve.analysis import inspection
    from conceptserve.bundle.storage import open_bundle

    print_document(inspection.inspect_bundle(open_bundle(bundle)), as_json, html, full)


def evaluate(
    bundle: shared.BundleArgument,
    dataset: Annotated[str, Argument(help="Labelled photos that the bake did not see.")],
    covering: Annotated[
        bool, Option("--covering", help="Also cover regions and run the model again.")
    ] = False,
    unlabelled: Annotated[
        bool, Option("--unlabelled", help="Any photos will do: the labeller judges the words.")
    ] = False,
    labeller: shared.LabellerOption = None,
    first_id: FirstIdOption = None,
    as_json: shared.JsonOption = False,
    html: shared.HtmlOption = None,
    model: shared.ModelOption = None,
    precision: shared.PrecisionOption = "auto",
    device: shared.DeviceOption = "auto",
) -> None:
    """Measure a bundle's reports against labels or the labeller."""
    from conceptserve.explain.explainer import Explainer

    explainer = Explainer.load(bundle, model=model, precision=precision, device=device)
    if unlabelled:
        from conceptserve.analysis.evaluate.coverage import evaluate_unlabelled
        from conceptserve.core.storage.remote import resolve_local_path

        with open_progress() as progress:
            files = shared.list_image_files([resolve_local_path(dataset)])
            document = evaluate_unlabelled(explainer, files, labeller, progress)
            _print_skipped_files(document.data["skipped"])
    else:
        document = _evaluate_dataset(explainer, dataset, first_id, covering)
    print_document(document, as_json, html)
    if document.data["skipped"]:
        raise Exit(1)


def _evaluate_dataset(
    explainer: "Explainer", path: str, first_id: int | None, covering: bool
) -> Document:
    from conceptserve.analysis.evaluate.evaluation import evaluate_dataset
    from conceptserve.core.storage.remote import resolve_local_path
    from conceptserve.sources.config import Source
    from conceptserve.sources.formats.registry import read_dataset

    source = Source.model_validate({"path": path, "first_id": first_id})
    dataset = read_dataset(resolve_local_path(path), source)
    with open_progress() as progress:
        advance = progress.stage("Evaluating", len(dataset.examples))
        document = evaluate_dataset(explainer, dataset, covering=covering, advance=advance)
    _print_skipped_files(document.data["skipped"])
    return document


def _print_skipped_files(entries: Iterable[Mapping[str, str]]) -> None:
    for skipped in entries:
        print_error(f"Skipped {skipped['file']}: {skipped['error']}")


def compare(
    bundles: Annotated[list[str], Argument(metavar="OLD NEW...")],
    audit: Annotated[Path | None, Option(help=_AUDIT_HELP)] = None,
    table_images: TableImagesOption = None,
    fail_on: Annotated[
        list[str] | None, Option(metavar="regression[:DROP]", help=_REGRESSION_GATE_HELP)
    ] = None,
    marks: MarksOption = True,
    dataset: Annotated[str | None, Option(help="Also evaluate each on these photos.")] = None,
    first_id: FirstIdOption = None,
    as_json: shared.JsonOption = False,
    html: shared.HtmlOption = None,
    full: shared.FullOption = False,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Tell whether a new model is worse than an old one, and where."""
    conditions = _parse_conditions(fail_on, ["regression"])
    min_drop = conditions.get("regression")
    if len(bundles) < 2:
        raise BadParameter("give two bundles or more")
    if (conditions or table_images) and not audit:
        hint = "--fail-on" if conditions else "--images"
        raise BadParameter("it needs --audit with held-out photos", param_hint=hint)
    if conditions and len(bundles) > 2:
        raise BadParameter(
            "it takes exactly two bundles, the old one first", param_hint="--fail-on"
        )
    if min_drop is not None and min_drop > 1:
        raise BadParameter(
            "give the drop as a fraction, as in regression:0.05", param_hint="--fail-on"
        )
    ensure_writable(html)

    from conceptserve.analysis.audit.report import run_audit
    from conceptserve.analysis.compare.comparison import compare_bundles
    from conceptserve.analysis.compare.matching import match_concepts
    from conceptserve.analysis.compare.pairing import match_classes
    from conceptserve.analysis.compare.regressions import find_regressions
    from conceptserve.bundle.storage import Bundle, open_bundle
    from conceptserve.explain.explainer import Explainer
    from conceptserve.models.loading import is_factory_required

    names = [Path(path).name for path in bundles]
    if len(set(names)) < len(names):
        names = [f"{i}: {name}" for i, name in enumerate(names, 1)]
    by_name = dict(zip(names, map(open_bundle, bundles), strict=True))
    old, *_, new = by_name.values()
    specs = old.manifest.model, new.manifest.model
    class_indices = match_classes(*specs, audit, table_images) if audit else {}
    explainers: dict[Path, Explainer] = {}

    def load_explainer(bundle: Bundle) -> Explainer:
        if bundle.path not in explainers:
            is_custom = model and is_factory_required(bundle.manifest.model, bundle.weights)
            options = LoadOptions(model=model if is_custom else None, device=device, engine=engine)
            explainers[bundle.path] = Explainer.load(bundle, precision="float32", **options)
        return explainers[bundle.path]

    loaded = {name: load_explainer(bundle) for name, bundle in by_name.items() if dataset or audit}
    evaluations, audits, regressions = {}, {}, None
    if dataset:
        for name, explainer in loaded.items():
            evaluations[name] = _evaluate_dataset(explainer, dataset, first_id, covering=False)
    if audit:
        with open_progress() as progress:
            for name, explainer in loaded.items():
                audits[name] = run_audit(
                    explainer, audit, progress.stage, table_images, marks, ("shortcut", "suspect")
                )
            samples = audits[names[0]].samples, audits[names[-1]].samples
            matches = match_concepts(old, new, load_explainer)
            regressions = find_regressions(
                *samples, class_indices, matches, progress.stage, min_drop
            )
    skipped = {entry["file"]: entry for result in audits.values() for entry in result.skipped}
    _print_skipped_files(skipped.values())
    document = compare_bundles(by_name, evaluations, audits, load_explainer, regressions)
    print_document(document, as_json, html, full)
    if conditions and regressions and regressions.outcome != "passed":
        verdict = document.data["verdict"]
        print_error(f"The gate fails. {verdict['summary']} {verdict['next_steps'][0]}")
        raise Exit(1)
    if conditions and skipped:
        print_error("The gate fails, because some photos could not be read.")
        raise Exit(1)


def audit(
    bundle: shared.BundleArgument,
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="A folder with one subfolder per class, or a table.")
    ],
    table_images: TableImagesOption = None,
    fail_on: Annotated[list[str] | None, Option(metavar="KIND[:EFFECT]", help=_GATE_HELP)] = None,
    marks: MarksOption = True,
    output: Annotated[
        Path | None, Option(help="Also write a row for each photo to a .csv or .parquet file.")
    ] = None,
    as_json: shared.JsonOption = False,
    html: shared.HtmlOption = None,
    full: shared.FullOption = False,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Find shortcuts, weak slices, confusions and likely wrong labels."""
    from conceptserve.analysis.audit import report, rows
    from conceptserve.analysis.audit.document import build_audit_document
    from conceptserve.analysis.audit.verdict import KINDS, list_gate_failures
    from conceptserve.explain.explainer import Explainer

    min_effects = {kind: effect or 0 for kind, effect in _parse_conditions(fail_on, KINDS).items()}
    ensure_writable(html)
    if output:
        rows.check_destination(output)
    load_options = LoadOptions(model=model, device=device, engine=engine)
    explainer = Explainer.load(bundle, precision="float32", **load_options)
    with open_progress() as progress:
        result = report.run_audit(explainer, images, progress.stage, table_images, marks)
    _print_skipped_files(result.skipped)
    if output:
        rows.write_rows(result, output)
    print_document(build_audit_document(result), as_json, html, full)
    if "shortcut" in min_effects and "suspect" not in min_effects:
        for suspect in result.get_findings("suspect"):
            print_error(f"Not confirmed, so it does not fail the gate: {suspect.summary}")
    for message in (failures := list_gate_failures(result, min_effects)):
        print_error(message)
    if failures or result.skipped:
        raise Exit(1)


def _parse_conditions[Kind: str](
    values: list[str] | None, kinds: Iterable[Kind]
) -> dict[Kind, float | None]:
    """Parse the `values` of --fail-on. Return the effect of each of the `kinds` that they name."""
    kinds_by_name, effects = {str(kind): kind for kind in kinds}, dict[Kind, float | None]()
    for condition in (text for value in values or () for text in value.split(",")):
        name, _, effect = condition.strip().partition(":")
        if name not in kinds_by_name or not (effect or "0").replace(".", "", 1).isdecimal():
            example = f"{next(iter(kinds_by_name))}:0.05"
            message = f"give {' or '.join(kinds_by_name)}, maybe with an effect, as in {example}"
            raise BadParameter(message, param_hint="--fail-on")
        kind = kinds_by_name[name]
        # Of two conditions for one kind, the stricter one applies.
        candidates = [effects.get(kind, math.inf), float(effect) if effect else None]
        effects[kind] = min(candidates, key=lambda value: value or 0)
    return effects
