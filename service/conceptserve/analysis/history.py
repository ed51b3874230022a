"""Finding a server's result logs, and querying them by concept, novelty and class."""

import glob
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb

from conceptserve.core.errors import DataError, OptionError
from conceptserve.core.text import normalize_name

# The suffixes that logrotate appends: a number or a date, then optionally a compression suffix.
_ROTATION_PATTERN = r"[.\-_]\d[\d.\-_T]*"
_COMPRESSION_PATTERN = r"(\.(gz|zst|bz2|xz))?"
_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

_CONCEPT_SCHEMA = dict.fromkeys(("id", "name", "category"), "VARCHAR") | {"contribution": "DOUBLE"}
_PREDICTION_SCHEMA = {"label": "VARCHAR", "probability": "DOUBLE"}
_NOVELTY_SCHEMA = {"score": "DOUBLE", "unfamiliar": "BOOLEAN"}
_HEAD_SCHEMA = {
    **dict.fromkeys(("time", "request_id", "model", "image_sha256", "caller_id"), "VARCHAR"),
    "batch_index": "INTEGER",
    **_PREDICTION_SCHEMA,
    "value": "DOUBLE",
    "novelty": _NOVELTY_SCHEMA,
    "lift": "DOUBLE",
    "contributions": [_CONCEPT_SCHEMA],
    "log_format": "INTEGER",
}
_TARGET_SCHEMA = {
    "label": "VARCHAR",
    **dict.fromkeys(("logit", "baseline", "omitted"), "DOUBLE"),
    "versus": "JSON",
}
_RESULT_SCHEMA = {
    "predictions": [_PREDICTION_SCHEMA],
    "novelty": _NOVELTY_SCHEMA,
    "target": _TARGET_SCHEMA,
    "concepts": [_CONCEPT_SCHEMA],
}
_LINE_SCHEMA = {**_HEAD_SCHEMA, "result": _RESULT_SCHEMA}

# Every line starts with this. It cannot occur elsewhere, since quotes in strings are escaped.
_LINE_START = '{"time":'
# Format 2 logs at most this many contributions.
_FORMAT_2_CONTRIBUTIONS = 5

_RESULTS_QUERY = f"""
WITH fragments AS (
    -- Servers that wrote formats 1 and 2 appended to a line that a crash had truncated.
    SELECT unnest(pieces) AS fragment, generate_subscripts(pieces, 1) > 1 AS was_split
    FROM (
        SELECT string_split(line, '{_LINE_START}') AS pieces FROM read_csv(
            $files, columns = {{line: 'VARCHAR'}}, delim = '\x01', quote = '', escape = '',
            header = false, auto_detect = false, strict_mode = false, store_rejects = true,
            max_line_size = 16000000, buffer_size = 16000000
        )
    )
), records AS (
    SELECT fragment, split_part(fragment, '\t', 1) AS head,
        CASE WHEN was_split THEN '{_LINE_START}' ELSE '' END AS prefix
    FROM fragments WHERE fragment <> ''
), parsed AS (
    -- In format 3, all that is needed precedes the tab before the long `result`. Earlier formats
    -- and lines that a tool has rewritten are parsed whole. A truncated line has no final brace.
    SELECT unnest(try(from_json(
        CASE
            WHEN NOT (suffix(head, ',') AND contains(head, '"log_format":')) THEN prefix || fragment
            WHEN suffix(fragment, '}}') THEN prefix || head || '"":0}}'
        END,
        '{json.dumps(_LINE_SCHEMA)}'
    )))
    FROM records
), merged AS (
    SELECT *,
        result.target.versus IS NULL AND result.target.label = result.predictions[1].label
            AS explains_top_class,
        coalesce(
            log_format >= 3 OR len(contributions) < {_FORMAT_2_CONTRIBUTIONS}, false
        ) AS is_head_complete,
        CASE
            WHEN explains_top_class AND NOT is_head_complete
                AND len(result.concepts) >= coalesce(len(contributions), 0)
            THEN result.concepts
        END AS result_concepts,
        coalesce(result_concepts, contributions) AS listed,
        -- A list is sorted by absolute contribution, so its last entry bounds those left out.
        CASE
            WHEN is_head_complete OR (result_concepts IS NOT NULL AND result.target.omitted = 0)
            THEN 0 ELSE abs(listed[-1].contribution)
        END AS unlisted_bound
    FROM parsed
)
SELECT
    try_cast(time AS TIMESTAMP) AS time, request_id, caller_id, batch_index, model, image_sha256,
    coalesce(label, result.predictions[1].label) AS label,
    coalesce(probability, result.predictions[1].probability) AS probability, value,
    coalesce(merged.novelty.score, result.novelty.score) AS novelty,
    coalesce(merged.novelty.unfamiliar, result.novelty.unfamiliar) AS unfamiliar,
    coalesce(lift, result.target.logit - result.target.baseline) AS lift,
    CASE WHEN unlisted_bound IS NOT NULL THEN listed END AS contributions,
    unlisted_bound
FROM merged
"""
"""A row for each record in the logs `$files`. `label` is null if it is not a result.

`unlisted_bound` is the largest absolute contribution that a concept missing from `contributions`
can have. It is 0 if the list is complete, as it always is in format 3.
"""

_REJECTED_LINE_COUNT_QUERY = """
SELECT count(DISTINCT (file_id, line)) FROM reject_errors
WHERE scan_id = (SELECT max(scan_id) FROM reject_scans)
"""
"""The number of lines that the last `_RESULTS_QUERY` rejected: invalid UTF-8, or over 16 MB."""

_REQUEST_COLUMNS = "time, request_id, batch_index, caller_id, model, label, probability, value"


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Expand `paths`: a file to its rotated copies, a directory to its files. Drop duplicates."""
    files_by_inode: dict[tuple[int, int], Path] = {}
    for path in paths:
        try:
            if path.is_dir():
                files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
            else:
                files = _find_rotated_files(path)
            if not files:
                raise DataError(f"There is no result log at {path}.")
            for file in files:
                if file.suffix in (".bz2", ".xz"):
                    raise DataError(f"Cannot read {file}: decompress it, or use gzip or zstd.")
                file.open("rb").close()
                status = file.stat()
                files_by_inode.setdefault((status.st_dev, status.st_ino), file)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return list(files_by_inode.values())


def parse_time(text: str) -> datetime:
    """Parse an ISO date or time, in UTC unless it has an offset, or an age such as `24h`."""
    try:
        if age := re.fullmatch(r"(\d+)([mhdw])", text):
            return datetime.now(UTC) - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
        timestamp = datetime.fromisoformat(text)
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise OptionError(
            f"{text!r} is not a time. Write 2027-01-31, 2027-01-31T09:00+01:00, "
            "or an age such as 30m, 24h, 7d or 2w."
        ) from None


def _find_rotated_files(path: Path) -> list[Path]:
    # Not `results-2.jsonl`, which is as likely to be another server's log.
    name = re.compile(f"{re.escape(path.name)}({_ROTATION_PATTERN})?{_COMPRESSION_PATTERN}")
    return sorted(file for file in path.parent.iterdir() if name.fullmatch(file.name))


@dataclass(frozen=True)
class HistoryFilter:
    """Selects the results that a query covers. None matches any value."""

    since: datetime | None = None
    until: datetime | None = None
    """The exclusive upper bound."""
    model: str | None = None
    label: str | None = None
    caller_id: str | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since >= self.until:
            raise OptionError("--since must be earlier than --until.")


@dataclass(frozen=True)
class HistoryFinding:
    """The rows of a query, with counts of the results that it covered."""

    table: duckdb.DuckDBPyRelation
    result_count: int
    """The results that match the filter."""
    unanswerable_count: int
    """Those of them that lack the explanation or the novelty score that the query needs."""
    unreadable_count: int
    """The lines that cannot be parsed as results."""
    below_threshold_count: int = 0
    """The results to which the concept contributed positively, but less than `min_share`."""
    undetermined_count: int = 0
    """The results that cannot be classified because their list of contributions is truncated."""


class ResultHistory:
    """Queries a set of result logs. Each query scans them once."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, files: Sequence[Path], scope: HistoryFilter
    ) -> None:
        self._connection, self._scope = connection, scope
        # DuckDB reads each name as a pattern.
        self._patterns = [glob.escape(str(file.absolute())) for file in files]
        # A filter that is pushed down parses each line again for every column that it tests.
        connection.execute("SET disabled_optimizers = 'filter_pushdown'")

    def find_driven_requests(self, concept: str, min_share: float) -> HistoryFinding:
        """Return the requests that `concept` drove, largest contribution first.

        Args:
            concept: A name, `category/name` or an id, in any case.
            min_share: The minimum contribution, as a fraction of the predicted class's lift: the
                distance of its logit from its baseline.
        """
        self._scan(
            f"""
            SELECT readable, contributions IS NOT NULL AS answerable, 1 AS results,
                CASE WHEN logged.contribution > 0 THEN struct_pack(
                    {_REQUEST_COLUMNS}, concept := logged.name, category := logged.category,
                    concept_id := logged.id, contribution := logged.contribution,
                    share := round(least(logged.contribution / abs(lift), 1), 4), image_sha256
                ) END AS request,
                CASE WHEN logged IS NULL THEN unlisted_bound END AS bound, lift
            FROM (
                SELECT *, list_filter(contributions, lambda c: (
                    c.id = $concept OR lower(c.name) = lower($concept)
                    OR lower(c.category || '/' || c.name) = lower($concept)
                )) AS matches,
                coalesce(list_filter(matches, lambda c: c.contribution > 0)[1], matches[1])
                    AS logged
                FROM scoped
            )
            """,
            concept=normalize_name(concept),
        )
        is_driven = f"request.share >= {float(min_share)}"
        table = self._select_requests(is_driven, "contribution DESC")
        undetermined = f"readable AND bound > 0 AND bound >= {float(min_share)} * abs(lift)"
        below_count = self._count_results(f"readable AND NOT {is_driven}")
        return self._build_finding(table, self._count_results(undetermined), below_count)

    def find_unfamiliar_requests(self) -> HistoryFinding:
        """Return the requests whose image was unfamiliar, newest first."""
        self._scan(f"""
            SELECT readable, unfamiliar IS NOT NULL AS answerable, 1 AS results,
                CASE WHEN unfamiliar THEN struct_pack({_REQUEST_COLUMNS}, novelty, image_sha256) END
                    AS request
            FROM scoped
        """)
        return self._build_finding(self._select_requests("request IS NOT NULL", "time DESC"))

    def find_top_concepts(self, count: int, min_share: float) -> HistoryFinding:
        """Return the `count` concepts with the largest mean contribution to each predicted class.

        A renamed concept has its latest name. `min_share` is as for `find_driven_requests`.

        Where truncated lists omit a concept, `mean_contribution` is null, `not_logged` counts
        those results, and `mean_min` and `mean_max` bound the mean. It is ranked by their midpoint.
        """
        # Lists are unnested side by side, so `first` marks one row for each result.
        self._scan(
            """
            SELECT readable, answerable, model, label, c.id AS concept_id, c.name, c.category,
                count(first) AS results, max(time) AS latest, sum(c.contribution) AS total,
                count(*) FILTER (c.contribution > 0 AND c.contribution >= $share * abs(lift))
                    AS drove,
                count(first) FILTER (unlisted_bound > 0) AS truncated,
                sum(unlisted_bound) FILTER (first) AS bound,
                count(c) FILTER (unlisted_bound > 0) AS listed_truncated,
                sum(unlisted_bound) FILTER (c IS NOT NULL) AS listed_bound
            FROM (
                SELECT readable, contributions IS NOT NULL AS answerable, model, label, time, lift,
                    unlisted_bound, unnest(contributions) AS c, unnest([true]) AS first
                FROM scoped
            ) GROUP BY ALL
            """,
            share=min_share,
        )
        table = self._connection.sql(f"""
            SELECT model, label, results, concept, category, concept_id, drove,
                CASE WHEN missing = 0 THEN round(total / results, 5) END AS mean_contribution,
                nullif(missing, 0) AS not_logged,
                CASE WHEN missing > 0 THEN round((total - margin) / results, 5) END AS mean_min,
                CASE WHEN missing > 0 THEN round((total + margin) / results, 5) END AS mean_max
            FROM (
                SELECT model, label, sum(results)::BIGINT AS results,
                    sum(truncated) AS truncated, sum(bound) AS bound
                FROM scanned WHERE readable AND answerable GROUP BY ALL
            ) LEFT JOIN (
                SELECT model, label, concept_id, arg_max(name, latest) AS concept,
                    arg_max(category, latest) AS category, sum(drove)::BIGINT AS drove,
                    sum(total) AS total, sum(listed_truncated) AS listed_truncated,
                    sum(listed_bound) AS listed_bound
                FROM scanned WHERE readable GROUP BY ALL HAVING sum(total) > 0
            ) USING (model, label),
            LATERAL (
                SELECT (truncated - listed_truncated)::BIGINT AS missing,
                    bound - listed_bound AS margin
            )
            QUALIFY row_number() OVER (
                PARTITION BY model, label ORDER BY total DESC, concept_id) <= {int(count)}
            ORDER BY results DESC, model, label, total DESC, concept_id
        """)
        return self._build_finding(table, self._count_results("readable", "truncated"))

    def _scan(self, query: str, **parameters: object) -> None:
        """Run `query` over `scoped`: the results that match the filter, and the unparsable lines.

        Its rows become the table `scanned`. Each must have the columns `results` (the number of
        results that it represents), `readable` and `answerable`.
        """
        time_tests = {"since": "time >= $since", "until": "time < $until"}
        filters = {name: value for name, value in vars(self._scope).items() if value is not None}
        for name in filters.keys() & time_tests:
            filters[name] = filters[name].astimezone(UTC).replace(tzinfo=None)
        condition = " AND ".join(time_tests.get(name, f"{name} = ${name}") for name in filters)
        try:
            self._connection.execute(
                f"""
                CREATE OR REPLACE TEMP TABLE scanned AS WITH scoped AS (
                    SELECT *, label IS NOT NULL AND time IS NOT NULL AS readable
                    FROM ({_RESULTS_QUERY}) WHERE NOT readable OR ({condition or "true"})
                ) {query}
                """,
                {"files": self._patterns, **filters, **parameters},
            )
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            raise DataError(f"Cannot read the logs: {str(error).splitlines()[0]}") from error

    def _select_requests(self, condition: str, order: str) -> duckdb.DuckDBPyRelation:
        return self._connection.sql(f"""
            FROM (SELECT unnest(request) FROM scanned WHERE readable AND {condition})
            ORDER BY {order}, time DESC, request_id, batch_index
        """)

    def _count_results(self, condition: str, column: str = "results") -> int:
        query = f"SELECT coalesce(sum({column}), 0) FROM scanned WHERE {condition}"
        return int(self._connection.execute(query).fetchall()[0][0])

    def _build_finding(
        self, table: duckdb.DuckDBPyRelation, undetermined_count: int = 0, below_count: int = 0
    ) -> HistoryFinding:
        rejected_count = self._connection.execute(_REJECTED_LINE_COUNT_QUERY).fetchall()[0][0]
        return HistoryFinding(
            table,
            result_count=self._count_results("readable"),
            unanswerable_count=self._count_results("readable AND NOT answerable"),
            unreadable_count=self._count_results("NOT readable") + rejected_count,
            below_threshold_count=below_count,
            undetermined_count=undetermined_count,
        )
