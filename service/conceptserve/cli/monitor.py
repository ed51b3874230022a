"""The commands that analyze a service's traffic: `drift` and `history`."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from conceptserve.analysis.document import Table
from conceptserve.cli import arguments as shared
from conceptserve.cli import terminal
from conceptserve.cli.terminal import print_error
from conceptserve.core.errors import OptionError

_DEFAULT_ROW_LIMIT = 50
_OUT_HELP = "Write a copy of the bundle that takes these photos as its familiar reference."
_MIN_SHARE_HELP = "A concept drove a result if it adds this much of the lift."
_LIMIT_HELP = f"The most rows. Default: {_DEFAULT_ROW_LIMIT} in a table, else all."
_HIDDEN_COLUMNS = ("image_sha256", "concept_id", "category")
_UNDETERMINED_REQUESTS = "The log cannot tell whether the concept drove them."
_UNDETERMINED_MEANS = (
    "Where they omit a concept, its mean is a range, `drove` is a minimum and the rank may differ."
)


def drift(
    bundle: shared.BundleArgument,
    images: shared.ImagesArgument,
    out: Annotated[str | None, Option(help=_OUT_HELP)] = None,
    fail: Annotated[bool, Option("--fail", help="Exit with 1 if anything has moved.")] = False,
    as_json: shared.JsonOption = False,
    html: shared.HtmlOption = None,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Count unfamiliar photos, and say which concepts have moved."""
    from conceptserve.analysis.drift import compare_traffic, measure_traffic, record_drift_reference
    from conceptserve.bundle.storage import ensure_output_is_empty, open_bundle
    from conceptserve.explain.explainer import Explainer

    files = shared.list_image_files(images)
    loaded_bundle = open_bundle(bundle)
    if out:
        ensure_output_is_empty(out)
        loaded_bundle = record_drift_reference(loaded_bundle, images)
    explainer = Explainer.load(loaded_bundle, model=model, device=device, engine=engine, many=True)
    with terminal.open_progress() as progress:
        sample = measure_traffic(explainer, files, progress.stage("Explaining", len(files)))
        for file, error in sample.errors.items():
            print_error(f"{file}: {error}")
        if out:
            from conceptserve.baking.stages.monitoring import replace_drift_reference

            valid_files = [file for file in files if file not in sample.errors]
            replace_drift_reference(explainer, valid_files, sample.traffic, out, progress)
            print_error(f"Wrote {out}, with these {sample.traffic.photos} photos as its reference.")
    terminal.print_document(document := compare_traffic(explainer.bundle, sample), as_json, html)
    if sample.errors or (fail and document.data["drifted"]):
        raise Exit(1)


def history(
    logs: Annotated[
        list[Path], Argument(metavar="LOG|FOLDER...", help="Rotated copies are found too.")
    ],
    concept: Annotated[
        str | None, Option(help="List the requests that it drove: a name, CATEGORY/NAME or an id.")
    ] = None,
    unfamiliar: Annotated[
        bool, Option("--unfamiliar", help="List the requests with an unfamiliar image.")
    ] = False,
    since: Annotated[
        str | None, Option(help="A date or time (UTC unless stated), or an age such as 24h or 7d.")
    ] = None,
    until: Annotated[str | None, Option(help="Stop before this, written like --since.")] = None,
    model: Annotated[str | None, Option(help="Only the bundle served under this name.")] = None,
    label: Annotated[str | None, Option(help="Only this predicted class.")] = None,
    caller_id: Annotated[str | None, Option(help="Only requests with this caller's id.")] = None,
    min_share: Annotated[float, Option(min=0, max=1, help=_MIN_SHARE_HELP)] = 0.1,
    top: Annotated[int, Option(min=1, help="How many concepts to list for each class.")] = 3,
    limit: Annotated[int | None, Option(min=1, help=_LIMIT_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each row.")] = False,
    output: Annotated[Path | None, Option(help="Write the rows to FILE.csv or .parquet.")] = None,
) -> None:
    """Ask the result log what drove the predictions. By default: each class's top concepts."""
    from conceptserve.analysis.flat_tables import check_table_suffix, open_database, write_table
    from conceptserve.analysis.history import HistoryFilter, ResultHistory, find_logs, parse_time

    if concept is not None and unfamiliar:
        raise OptionError("--concept and --unfamiliar are mutually exclusive.")
    if output:
        check_table_suffix(output)
    start, end = (None if text is None else parse_time(text) for text in (since, until))
    scope, files = HistoryFilter(start, end, model, label, caller_id), find_logs(logs)
    with open_database() as connection:
        queries = ResultHistory(connection, files, scope)
        if concept is not None:
            finding = queries.find_driven_requests(concept, min_share)
        elif unfamiliar:
            finding = queries.find_unfamiliar_requests()
        else:
            finding = queries.find_top_concepts(top, min_share)
        row_count = len(finding.table)
        row_limit = limit or (row_count if output or as_json else _DEFAULT_ROW_LIMIT)
        table = finding.table.limit(row_limit)
        if output:
            with terminal.handle_write_errors(output):
                write_table(table, output)
        if as_json:
            cursor = connection.execute(table.sql_query())
            while rows := cursor.fetchmany(1000):
                for row in rows:
                    record = dict(zip(table.columns, row, strict=True))
                    print(json.dumps(record, default=_format_timestamp))
        elif row_count and not output:
            terminal.print_table(_build_terminal_table(table.columns, table.fetchall()))
    searched = f"Results searched: {finding.result_count:,}"
    print_error(f"Rows: {row_count:,}. {searched}. Files: {len(files):,}.")
    if row_count > row_limit:
        print_error(f"These are the first {row_limit:,}. Use --limit or --output for more.")
    if count := finding.undetermined_count:
        effect = _UNDETERMINED_MEANS if concept is None else _UNDETERMINED_REQUESTS
        subject = "Results from an older server that logged only the largest contributions"
        print_error(f"{subject}: {count:,}. {effect}")
    if count := finding.below_threshold_count:
        print_error(f"It added a little to {count:,} more; --min-share 0 lists them too.")
    if count := finding.unanswerable_count:
        requirement = "a novelty score" if unfamiliar else "an explanation of the predicted class"
        print_error(f"Results without {requirement}: {count:,}.")
    if count := finding.unreadable_count:
        print_error(f"Lines skipped because they are not results: {count:,}.")


def _build_terminal_table(column_names: list[str], rows: list[tuple[object, ...]]) -> Table:
    """Tabulate `rows` without the long ids and the empty columns, to fit the terminal's width."""
    columns = {
        name: [f"{v:%Y-%m-%d %H:%M:%S}" if isinstance(v, datetime) else v for v in values]
        for name, values in zip(column_names, zip(*rows, strict=True), strict=True)
        if name not in _HIDDEN_COLUMNS and any(value is not None for value in values)
    }
    headings = tuple(name.replace("_", " ").capitalize() for name in columns)
    return Table("", headings, list(zip(*columns.values(), strict=True)))


def _format_timestamp(timestamp: datetime) -> str:
    return timestamp.replace(tzinfo=UTC).isoformat(timespec="milliseconds")
