"""The command line. Commands import their dependencies lazily, so that `--help` is fast."""

import signal
import sys

import typer

from conceptserve.cli import analyze, bake, explain, monitor, repair, serve, verify
from conceptserve.cli.terminal import prepare_streams, print_error
from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    explain.explain,
    serve.serve,
    bake.bake,
    serve.explore,
    analyze.inspect,
    analyze.evaluate,
    analyze.compare,
    analyze.audit,
    repair.repair,
    bake.teach,
    monitor.drift,
    monitor.history,
    verify.verify,
    verify.precision,
    serve.export,
    bake.fetch,
    bake.cache,
):
    app.command()(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"conceptserve {VERSION}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
    ),
) -> None:
    """Explain an image classifier's predictions in named concepts."""


class _Terminated(BaseException):
    """Raised on SIGTERM, so that a command deletes its staging files as it does on Ctrl-C."""


def _handle_sigterm(signal_number: int, frame: object) -> None:
    signal.signal(signal_number, signal.SIG_DFL)
    raise _Terminated


def main() -> None:
    """Run the CLI. Exit with 0 on success, 1 if the command or any image failed, 2 on misuse."""
    prepare_streams()
    if sys.argv[1:2] not in (["serve"], ["explore"]):  # Servers drain instead.
        signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        app(prog_name="conceptserve")
    except ConceptServeError as error:
        print_error(f"Error: {error}")
        sys.exit(2 if isinstance(error, OptionError) else 1)
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
        sys.exit(128 + signal.SIGTERM)  # PID 1 in a container ignores that signal.
