"""The `explain` command, and a result as tables for the terminal."""

import json
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from conceptserve.analysis.document import Table
from conceptserve.cli import arguments as shared
from conceptserve.cli import terminal
from conceptserve.core.errors import ConceptServeError
from conceptserve.core.options import CLASS_OPTIONS, Options, OverlayFormat, OverlayOptions
from conceptserve.core.text import format_percent

if TYPE_CHECKING:
    from conceptserve.core.result import Result
    from conceptserve.explain.explainer import Outcome


def explain(
    images: shared.ImagesArgument,
    bundle: Annotated[str | None, Option(help="Without one, the default.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each image.")] = False,
    concepts: Annotated[str, Option(metavar="N|all", help="The length of each list.")] = "10",
    target: Annotated[
        str | None, Option(help="A name, label:NAME or index:N. Default: the first listed.")
    ] = None,
    versus: Annotated[
        str | None, Option(help="Explain why not this class, written like --target.")
    ] = None,
    top_k: Annotated[int, Option(help="How many predictions to list.")] = 5,
    heatmaps: Annotated[bool, Option("--heatmaps", help="Put heat maps in the JSON.")] = False,
    examples: Annotated[
        int, Option(metavar="N", help="Add N patches per concept, and N similar training images.")
    ] = 0,
    overlay: Annotated[Path | None, Option(help="Draw each result into this folder.")] = None,
    overlay_format: Annotated[OverlayFormat, Option(help="The pictures' format.")] = "png",
    overlay_size: Annotated[int, Option(help="The pictures' longer side, in pixels.")] = 1600,
    chart: Annotated[bool, Option(help="Draw the summary and a chart, or the photo alone.")] = True,
    output: Annotated[
        Path | None, Option(help="Write a flat table to FILE.csv or .parquet, and print no tables.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Print the filter and TCAV tables too.")] = False,
    model: shared.ModelOption = None,
    precision: shared.PrecisionOption = "auto",
    decoding: shared.DecodingOption = "auto",
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
    threads: shared.ThreadsOption = None,
) -> None:
    """Say what the model predicts for each image, and why."""
    from conceptserve.core.threads import map_streaming
    from conceptserve.explain.explainer import Explainer

    values = {"concepts": concepts, "target": target, "versus": versus, "top_k": top_k}
    options = Options.parse(
        values | {"examples": examples, "heatmaps": heatmaps or overlay is not None}
    )
    style = OverlayOptions.parse({"format": overlay_format, "size": overlay_size, "chart": chart})
    if output:
        from conceptserve.analysis.flat_tables import check_table_suffix, write_results

        check_table_suffix(output)
    files = shared.list_image_files(images)
    many = len(files) > 1
    load_explainer = partial(Explainer.load, bundle, model=model, device=device, engine=engine)
    explainer = load_explainer(precision=precision, decoding=decoding, many=many, threads=threads)
    options = explainer.spec.classes.resolve_options(options, from_text=CLASS_OPTIONS)
    failed = False

    def add_overlay(item: tuple[Path, "Outcome"]) -> tuple[Path, "Outcome", bytes | None]:
        file, outcome = item
        if not overlay or isinstance(outcome, ConceptServeError) or not outcome.target:
            return *item, None
        from conceptserve.explain.overlay.plotter import find_default_patches
        from conceptserve.explain.overlay.render import render_overlay

        patches = find_default_patches(explainer.example_finder, outcome)
        return *item, render_overlay(file, outcome, style, explainer.spec.preprocessing, patches)

    def iter_outcomes() -> Iterator[tuple[Path, "Outcome"]]:
        nonlocal failed
        explained = zip(files, explainer.stream(files, **dict(options)), strict=True)
        # Rendering is slower than explaining, so it also runs on all cores.
        rendered = map_streaming(add_overlay, explained, explainer.batcher.concurrency)
        for file, outcome, overlay_bytes in rendered if overlay else map(add_overlay, explained):
            if as_json:
                _print_json(file, outcome, heatmaps)
            if isinstance(outcome, ConceptServeError):
                failed = True
                terminal.print_error(f"{file}: {outcome}")
            else:
                failed |= outcome.not_explained is not None
                if not as_json and not output:
                    print_result(file, outcome, full)
                if overlay and overlay_bytes:
                    _save_overlay(overlay_bytes, overlay, file.stem, style.format)
            yield file, outcome

    if output:
        with terminal.handle_write_errors(output):
            write_results(iter_outcomes(), output)
        terminal.print_error(f"Wrote {output}")
    else:
        deque(iter_outcomes(), maxlen=0)
    if failed:
        raise Exit(1)


def _print_json(file: Path, outcome: "Outcome", heatmaps: bool) -> None:
    from conceptserve.core.result import Failure, Problem

    if isinstance(outcome, ConceptServeError):
        fields = Failure(error=Problem.from_error(outcome)).model_dump()
    else:
        exclude = None if heatmaps else {"concepts": {"__all__": {"heatmap"}}}
        fields = outcome.model_dump(exclude=exclude)
        fields["concepts"] = [{"heatmap": None} | concept for concept in fields["concepts"]]
    print(json.dumps({"file": str(file), **fields}), flush=True)


def _save_overlay(overlay: bytes, directory: Path, stem: str, image_format: str) -> None:
    suffix = image_format.replace("jpeg", "jpg")
    # Never overwrite a file: it may be the input image, or the overlay of one with the same stem.
    path, counter = directory / f"{stem}.{suffix}", 1
    while path.exists():
        path = directory / f"{stem}-{(counter := counter + 1)}.{suffix}"
    with terminal.handle_write_errors(path):
        path.write_bytes(overlay)
    terminal.print_error(f"Drew {path}")


def print_result(file: Path, result: "Result", full: bool) -> None:
    """Print the summary, the predictions and the concepts. `full` adds filter votes and TCAV."""
    terminal.print_heading(str(file))
    terminal.print_line(f"{result.summary or 'It could not be explained.'}\n")
    for table in _build_summary_tables(result) + (_build_detail_tables(result) if full else []):
        if table.rows:
            terminal.print_table(table)


def _build_prediction_table(result: "Result") -> Table:
    if result.task == "regression":
        return Table("", ("Output", "Value"), [(p.label, p.value) for p in result.predictions])
    columns = "Prediction", "Probability", "Logit"
    if result.task == "single_label":
        rows = [(p.label, p.format_output(), p.logit) for p in result.predictions]
        return Table("", columns, rows)
    predicted = {p.index for p in result.predicted_labels}
    # Both lists are in descending order, so the longer one contains the other.
    listed = max(result.predictions, result.predicted_labels, key=len)
    label_rows = [(p.label, p.format_output(), p.logit, p.index in predicted) for p in listed]
    return Table("", ("Label", *columns[1:], "Predicted"), label_rows)


def _build_summary_tables(result: "Result") -> list[Table]:
    rows: list[tuple[object, ...]] = []
    for c in result.concepts:
        name, box = c.name + "*" * c.model_labelled, " ".join(map(str, c.box))
        if c.description:
            name = f"{c.description} ({name})"
        rows.append((name, c.category, format_percent(c.confidence), c.contribution, box))
    if target := result.target:
        remainders = {"other concepts": target.omitted} if target.omitted else {}
        remainders |= {"unexplained": target.unexplained, "baseline": target.baseline}
        rows += [(f"({name})", "", "", value, "") for name, value in remainders.items()]
    is_marked = any(c.model_labelled for c in result.concepts)
    note = "* marks a model-labelled concept, whose name may be wrong." if is_marked else ""
    columns = "Concept", "Category", "Confidence", "Contribution", "Box"
    examples = result.examples.similar if result.examples else []
    similar = [(image.file, image.label or "", image.similarity) for image in examples]
    return [
        _build_prediction_table(result),
        Table("", columns, rows, note),
        Table("", ("Similar training image", "Label", "Similarity"), similar),
    ]


def _build_detail_tables(result: "Result") -> list[Table]:
    report = result.filter_report
    votes = [(v.name, v.confidence, " ".join(map(str, v.filters[:8]))) for v in report]
    tcav = [(t.name, t.image_influence, t.influence, t.score, t.q_value) for t in result.tcav]
    mean_influence = "On all images" if result.task == "regression" else "On the class"
    return [
        Table("", ("Filter report", "Share of votes", "Strongest filters"), votes),
        Table("", ("TCAV", "Influence here", mean_influence, "Score", "q"), tcav),
    ]
