"""`octfl review` and `octfl reviewers`: the clinician's page, and who may use it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import group
from octfl.common.text import printable, table

reviewers = group("Give people accounts for the review page, or have every label graded twice.")
State = Annotated[Path, typer.Argument(metavar="STATE", help="A site's state folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="What they sign in with, and what the log calls them.")]
_PROTOCOLS = {
    1: "One person's decision settles a label.",
    2: "Two graders must agree on a label, or else an adjudicator decides.",
}


def review(
    state: State,
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1, or 0 for any free one.")] = 8765,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The site's scans, if they have moved since the last run.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="RUN_OR_MODEL", help="The model that draws the heat maps.")
    ] = None,
) -> None:
    """Review label edits beside the scans, in a browser."""
    octfl.serve_review(state, port=port, data=data, model=model)


@reviewers.command()
def add(
    state: State,
    name: Name,
    role: Annotated[str, typer.Option(help="grader, adjudicator or reader.")] = "grader",
    replace: Annotated[
        bool, typer.Option("--replace", help="Give an existing account a new password and role.")
    ] = False,
) -> None:
    """Give a person a sign-in. It asks for the password, or reads it as one line of standard input."""
    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    octfl.add_reviewer(state, name, password=password, role=role, replace=replace)  # type: ignore[arg-type]
    print(printable(f"{name.strip()} can now sign in, as {'an' if role == 'adjudicator' else 'a'} {role}."))


@reviewers.command()
def remove(state: State, name: Name) -> None:
    """Close an account. The person's decisions stand."""
    octfl.remove_reviewer(state, name)
    print(printable(f"{name.strip()} can no longer sign in."))


@reviewers.command("list")
def show(state: State) -> None:
    """List the accounts and their roles."""
    if not (found := octfl.list_reviewers(state)):
        print("There are no accounts, so the review page takes each person's name on trust.")
        return
    print(table([("name", "role"), *((reviewer.name, reviewer.role) for reviewer in found)]))
    print(_PROTOCOLS[octfl.required_graders(state)])


@reviewers.command()
def require(
    state: State, graders: Annotated[int, typer.Option(metavar="N", help="1, or 2 with an adjudicator.")]
) -> None:
    """Say how many graders must agree on a label."""
    print(_PROTOCOLS[octfl.required_graders(state, graders)])
