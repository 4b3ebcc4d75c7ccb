"""The commands. Each parses its arguments, calls one public function and prints the result."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from octfl.cli import data, deploy, evaluation, models, records, results, review, runs
from octfl.cli.common import group
from octfl.common.errors import InputError, OctflError
from octfl.common.progress import log
from octfl.common.text import printable

app = group("Federated learning on retinal OCT when the labels can't all be trusted.")
for command in (
    runs.demo,
    runs.simulate,
    runs.methods,
    results.report,
    results.bench,
    models.predict,
    evaluation.evaluate,
    review.review,
    deploy.provision,
):
    app.command()(command)
app.add_typer(data.app, name="data")
app.add_typer(models.model, name="model")
app.add_typer(runs.job, name="job")
app.add_typer(deploy.site, name="site")
app.add_typer(deploy.poc, name="poc")
app.add_typer(records.labels, name="labels")
app.add_typer(records.audit, name="audit")
app.add_typer(review.reviewers, name="reviewers")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"octfl {version('octfl')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def _fail(message: object, status: int) -> None:
    print(f"error: {printable(str(message))}", file=sys.stderr)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit with 0 (done), 1 (a check or run failed) or 2 (bad usage or input)."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # exported tables must not depend on the locale
    atexit.register(gc.freeze)  # spares the exit a search of every loaded library for garbage
    log.handlers, log.propagate = [_Progress()], False
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that child processes are stopped too
    try:
        app(arguments, prog_name="octfl")
    except OctflError as error:
        _fail(error, 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        status = (
            2
            if isinstance(
                error, PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError | IsADirectoryError
            )
            else 1
        )
        _fail(f"{place}{error.strerror or error}. Check the path, its permissions and the free disk space.", status)
    finally:
        signal.signal(signal.SIGTERM, previous)
