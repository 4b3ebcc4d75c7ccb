"""`octfl review` and `octfl reviewers`: the review page, and its accounts."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import StateFolder, command_group, print_line
from octfl.common.text import counted, table

reviewers_app = command_group("Manage accounts for the review page, require double grading, or export the grades.")
Name = Annotated[str, typer.Argument(metavar="NAME", help="The account's name, as the audit log will show it.")]
_PROTOCOLS = {
    1: "One person's decision settles a label.",
    2: "Two graders must agree on a label, or else an adjudicator decides.",
}


def review(
    state: StateFolder,
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1, or 0 for any free one.")] = 8765,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The site's scans, if they have moved since the last run.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="RUN_OR_MODEL", help="The model that draws the heat maps.")
    ] = None,
    new_token: Annotated[
        bool, typer.Option("--new-token", help="Make a new address. The earlier one stops working.")
    ] = False,
    no_accounts: Annotated[
        bool, typer.Option("--no-accounts", help="Ask for no password, after the last account was removed.")
    ] = False,
) -> None:
    """Review label edits beside the scans, in a browser."""
    octfl.serve_review(state, port=port, data=data, model=model, new_token=new_token, no_accounts=no_accounts)


@reviewers_app.command()
def add(
    state: StateFolder,
    name: Name,
    role: Annotated[str | None, typer.Option(help="The role: grader (the default), adjudicator or reader.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Reset an account's password. It keeps its role unless --role is given.")
    ] = False,
) -> None:
    """Create an account. The password is prompted for, or read as one line of standard input."""
    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    added = octfl.add_reviewer(state, name, password=password, role=role, replace=replace)  # type: ignore[arg-type]
    article = "an" if added.role == "adjudicator" else "a"
    print_line(f"{added.name} can now sign in, as {article} {added.role}.")


@reviewers_app.command()
def remove(state: StateFolder, name: Name) -> None:
    """Close an account. The person's decisions stay in force."""
    octfl.remove_reviewer(state, name)
    print_line(f"{name.strip()} can no longer sign in.")


@reviewers_app.command("list")
def list_accounts(state: StateFolder) -> None:
    """List the accounts and their roles."""
    reviewers = octfl.list_reviewers(state)
    if not reviewers:
        print("There are no accounts.")
        return
    rows = [(reviewer.name, reviewer.role) for reviewer in reviewers]
    print(table([("name", "role"), *rows]))
    print(_PROTOCOLS[octfl.required_graders(state)])


@reviewers_app.command()
def require(
    state: StateFolder, graders: Annotated[int, typer.Option(metavar="N", help="1, or 2 with an adjudicator.")]
) -> None:
    """Set how many graders must agree on a label."""
    print(_PROTOCOLS[octfl.required_graders(state, graders)])


@reviewers_app.command()
def export(
    state: StateFolder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for grades.csv and kappa.csv.")],
    run: Annotated[str | None, typer.Option(metavar="ID", help="The run. By default, the latest.")] = None,
) -> None:
    """Write each grader's grades, the final decisions and Cohen's kappa as CSV."""
    count = octfl.export_grades(state, out=out, run=run)
    print_line(f"Wrote {counted(count, 'row')} to {out / 'grades.csv'}, and the agreement to {out / 'kappa.csv'}.")
