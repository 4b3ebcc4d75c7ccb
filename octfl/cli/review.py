"""`octfl review`: the clinician's page."""

from pathlib import Path
from typing import Annotated

import typer

import octfl


def review(
    state: Annotated[Path, typer.Argument(metavar="STATE", help="A site's state folder.")],
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1, or 0 for any free one.")] = 8765,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The site's scans, if they have moved since the last run.")
    ] = None,
) -> None:
    """Review label edits beside the scans, in a browser."""
    octfl.serve_review(state, port=port, data=data)
