"""`octfl reviewers`: the accounts that may open a site's review page, in `STATE/reviewers.json`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

from filelock import FileLock
from pydantic import BaseModel, ValidationError
from werkzeug.security import generate_password_hash

from octfl.audit.entries import Draft
from octfl.audit.identity import site_name
from octfl.audit.log import AuditLog, require_log
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, fold, suggest
from octfl.storage.files import read_mapping, write_json
from octfl.storage.versions import Version

Role = Literal["grader", "adjudicator", "reader"]
LONGEST_NAME = 200
SHORTEST_PASSWORD = 8
LONGEST_PASSWORD = 1000
NOBODY_CAN_SIGN_IN = (
    "Nobody can sign in. Add an account, or run 'octfl review --no-accounts' to let anyone with the address decide."
)
_FILE = "reviewers.json"


@dataclass(frozen=True)
class Reviewer:
    """A person with an account. `role` is `grader`, `adjudicator` or `reader`."""

    name: str
    role: Role


class Account(BaseModel):
    """An account as stored. `password` is a salted scrypt hash."""

    name: str
    role: Role
    password: str


class Team(BaseModel):
    """A site's accounts, and how many `graders` must agree. It is `closed` once it has lost its last account."""

    graders: Literal[1, 2] = 1
    closed: bool = False
    accounts: list[Account] = []

    def find(self, name: str) -> Account | None:
        """Look up an account, whatever the name's case and spacing."""
        return next((account for account in self.accounts if fold(account.name) == fold(name)), None)

    def missing_roles(self) -> str:
        """Name the accounts that the team lacks in order to grade every scan twice. Empty if it lacks none."""
        roles = [account.role for account in self.accounts]
        missing = []
        if roles.count("grader") < 2:
            missing.append("two graders")
        if "adjudicator" not in roles:
            missing.append("an adjudicator")
        return " and ".join(missing)


def read_team(state: Path) -> Team:
    """Read the accounts. A site without the file has none."""
    path = state / _FILE
    if not path.exists():
        return Team()
    try:
        return Team.model_validate(read_mapping(path, Version.REVIEWERS))
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it, or delete it and add the reviewers again.") from None


@contextmanager
def _editing_team(state: str | PathLike[str]) -> Iterator[Team]:
    """Lock and yield the accounts, then store them."""
    folder = Path(state)
    require_log(folder)
    with FileLock(folder / "reviewers.lock"):
        team = read_team(folder)
        yield team
        write_json(folder / _FILE, team.model_dump(), Version.REVIEWERS, mode=0o600)
    if team.graders == 2 and team.missing_roles():
        log.warning("Each scan needs two graders here, and the site now lacks %s.", team.missing_roles())


def _record(state: str | PathLike[str], *drafts: Draft) -> None:
    folder = Path(state)
    AuditLog(folder, site_name(folder), lambda _: None).append(lambda: drafts)


def _change(change: str, account: Account, reason: str) -> Draft:
    return Draft("account", reason=reason, detail={"change": change, "account": account.name, "role": account.role})


def _hashed(password: str) -> str:
    if not (SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD and password.isprintable()):
        raise InputError(
            f"A password needs {SHORTEST_PASSWORD} to {LONGEST_PASSWORD:,} printable characters. Choose another."
        )
    return generate_password_hash(password, "scrypt")


def _existing(team: Team, name: str, state: str | PathLike[str]) -> Account:
    account = team.find(name)
    if account is None:
        advice = suggest(name, (known.name for known in team.accounts)) if team.accounts else "It has none."
        raise InputError(f"{state} has no reviewer '{name}'. {advice}")
    return account


def add_reviewer(
    state: str | PathLike[str], name: str, *, password: str, role: Role | None = None, replace: bool = False
) -> Reviewer:
    """Give a person a sign-in to the review page. Once there is one account, everyone needs one.

    Args:
        state: The site's state folder.
        name: What they sign in with, and what the audit log calls them.
        password: At least 8 characters. Only its scrypt hash is stored. They can change it on the page.
        role: A `grader` decides on labels, an `adjudicator` has the last word, and a `reader` only looks. By default
            a new account is a grader's, and an existing one keeps its role.
        replace: Set a new password for an existing account, which ends its sessions and any lockout.
    """
    name = name.strip()
    if role is not None and role not in get_args(Role):
        raise InputError(f"'{role}' is not a role. {suggest(role, get_args(Role))}")
    if not (fold(name) and name.isprintable() and len(name) <= LONGEST_NAME):
        raise InputError(f"A reviewer's name must be 1 to {LONGEST_NAME} printable characters. Choose another.")
    hashed = _hashed(password)
    with _editing_team(state) as team:
        account = team.find(name)
        if account is None:
            account = Account(name=name, role=role or "grader", password=hashed)
            team.accounts.append(account)
            changes = [_change("add", account, f"{name} was given an account, as {account.role}.")]
        elif replace:
            account.password = hashed
            changes = [_change("password", account, f"The password of {account.name} was reset.")]
            if role and role != account.role:
                account.role = role
                changes.append(_change("role", account, f"The role of {account.name} is now {role}."))
        else:
            raise InputError(f"{account.name} already has an account. Pass --replace to set a new password or role.")
        _record(state, *changes)
    return Reviewer(account.name, account.role)


def change_own_password(state: Path, name: str, password: str, record: Callable[[Draft], None]) -> None:
    """Set the password that a person has chosen, once `record` has logged that."""
    hashed = _hashed(password)
    with _editing_team(state) as team:
        account = _existing(team, name, state)
        account.password = hashed
        change = _change("password", account, "They chose a new password.")
        record(Draft(change.action, account.name, "person", reason=change.reason, detail=change.detail))


def remove_reviewer(state: str | PathLike[str], name: str) -> None:
    """Close an account, and end its sessions. The person's decisions and grades stand."""
    with _editing_team(state) as team:
        account = _existing(team, name, state)
        team.accounts.remove(account)
        _record(state, _change("remove", account, f"The account of {account.name} was closed."))
        if not team.accounts:
            team.graders = 1
            team.closed = True
            log.warning("That was the last account. %s", NOBODY_CAN_SIGN_IN)


def list_reviewers(state: str | PathLike[str]) -> list[Reviewer]:
    """List the site's accounts, by name."""
    require_log(Path(state))
    accounts = sorted(read_team(Path(state)).accounts, key=lambda account: account.name)
    return [Reviewer(account.name, account.role) for account in accounts]


def required_graders(state: str | PathLike[str], number: int | None = None) -> int:
    """Return how many graders must agree on a label in the review page, after setting that to `number` if given.

    With 2, each grades blind and without seeing the other, and an adjudicator settles their disagreements.
    """
    if number is None:
        require_log(Path(state))
        return read_team(Path(state)).graders
    if number not in (1, 2):
        raise InputError(f"A scan can have 1 or 2 graders, not {number}. Choose one of those.")
    with _editing_team(state) as team:
        if number == 2 and team.missing_roles():
            raise InputError(
                f"{state} lacks {team.missing_roles()}. Add the accounts first, with 'octfl reviewers add'."
            )
        if number != team.graders:
            detail = {"change": "graders", "graders": number}
            _record(state, Draft("account", reason=f"A label now needs {counted(number, 'grader')}.", detail=detail))
        team.graders = 2 if number == 2 else 1
    return number
