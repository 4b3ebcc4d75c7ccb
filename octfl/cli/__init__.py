"""The command line. Each command parses its arguments, calls one public function and prints the result."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from octfl.cli import audit, data, deploy, drift, evaluation, jobs, labels, models, results, review, runs
from octfl.cli.common import command_group
from octfl.common.errors import InputError, OctflError
from octfl.common.progress import lacks_bar, log
from octfl.common.text import printable

_EXIT_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_TERMINATED = 128 + signal.SIGTERM
_BAD_PATH_ERRORS = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError, IsADirectoryError)

app = command_group("Federated learning on retinal OCT when the labels can't all be trusted.")
app.command()(runs.demo)
app.command()(runs.check)
app.command()(runs.simulate)
app.command()(runs.methods)
app.command()(results.report)
app.command()(results.bench)
app.command()(models.predict)
app.command()(evaluation.evaluate)
app.command()(drift.drift)
app.command()(review.review)
app.command()(deploy.provision)
app.add_typer(data.app, name="data")
app.add_typer(models.app, name="model")
app.add_typer(jobs.app, name="job")
app.add_typer(deploy.site_app, name="site")
app.add_typer(deploy.server_app, name="server")
app.add_typer(deploy.poc_app, name="poc")
app.add_typer(deploy.simulator_app, name="simulator")
app.add_typer(labels.app, name="labels")
app.add_typer(audit.app, name="audit")
app.add_typer(review.reviewers_app, name="reviewers")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"octfl {version('octfl')}")
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


class _StderrHandler(logging.Handler):
    """Prints progress messages to standard error, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit with 0 (done), 1 (a check or run failed) or 2 (bad usage or input)."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # exported tables must not depend on the locale
    atexit.register(gc.freeze)  # skips the slow garbage collection of every loaded library at exit
    handler = _StderrHandler()
    handler.addFilter(lacks_bar)
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
    # SystemExit runs the `finally` blocks that stop child processes. The default handler would skip them.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_EXIT_TERMINATED))
    try:
        app(arguments, prog_name="octfl")
    except InputError as error:
        _exit_with_error(str(error), _EXIT_BAD_INPUT)
    except OctflError as error:
        _exit_with_error(str(error), _EXIT_FAILED)
    except BrokenPipeError:  # the reader, such as `head`, has gone, so flushing at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        message = f"{place}{error.strerror or error}. Check the path, its permissions and the free disk space."
        _exit_with_error(message, _EXIT_BAD_INPUT if isinstance(error, _BAD_PATH_ERRORS) else _EXIT_FAILED)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
