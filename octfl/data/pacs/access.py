"""How a PACS is reached: its address, the credentials, and whose certificates are trusted."""

import ipaddress
import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import requests

from octfl.common.errors import InputError
from octfl.common.progress import log

TOKEN_VARIABLE = "OCTFL_PACS_TOKEN"
USER_VARIABLE = "OCTFL_PACS_USER"
PASSWORD_VARIABLE = "OCTFL_PACS_PASSWORD"
HOW_TO_SIGN_IN = f"Set {TOKEN_VARIABLE}, or {USER_VARIABLE} and {PASSWORD_VARIABLE}"


def base_url(url: str) -> str:
    """Check the address of a DICOMweb service. No error repeats it, since it may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        is_web_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_web_address = False
    if not is_web_address:
        raise InputError("The URL is no web address. Give the PACS's DICOMweb root, as in https://HOST/dicom-web.")
    if "@" in url or parts.query or parts.fragment:
        raise InputError(
            f"The URL holds a name, password or query, which other users of this machine can see. Take it out. "
            f"{HOW_TO_SIGN_IN}."
        )
    return parts.geturl().rstrip("/")


def _is_exposed(url: str) -> bool:
    """Tell whether requests would leave this machine without TLS."""
    parts = urlsplit(url)
    if parts.scheme == "https" or parts.hostname == "localhost":
        return False
    try:
        return not ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return True


def _secret(file: Path | None, variable: str) -> str:
    """Read a token or password from its file, or else from the environment."""
    if file is None:
        return os.environ.get(variable, "")
    try:
        secret = file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it again as that.") from None
    except OSError as error:  # the path is not shown, in case the secret was given in its place
        raise InputError(f"Cannot read the token's or password's file: {error.strerror}. Check its path.") from None
    if not secret:
        raise InputError(f"{file} is empty. Put the token or the password in it.")
    return secret


def _sign_in(session: requests.Session, user: str | None, token_file: Path | None, password_file: Path | None) -> bool:
    """Give the session its credentials, and tell whether there are any. A file outranks the environment."""
    token = "" if password_file and not token_file else _secret(token_file, TOKEN_VARIABLE).strip()
    password = "" if token_file and not password_file else _secret(password_file, PASSWORD_VARIABLE)
    user = user or os.environ.get(USER_VARIABLE)
    if token and password:
        raise InputError("Both a token and a password are given for the PACS. Keep the one that it asks for.")
    if token:
        token = token.removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]+", token):
            raise InputError("The token holds a space, a line break or a character that is not ASCII. Copy it again.")
        session.headers["Authorization"] = f"Bearer {token}"
    elif user and password:
        session.auth = (user.encode(), password.encode(errors="surrogateescape"))  # type: ignore[assignment]
    elif user or password:
        raise InputError(
            f"A user and a password go together. Give --user or {USER_VARIABLE}, and --password-file or "
            f"{PASSWORD_VARIABLE}."
        )
    return bool(token or password)


class _Session(requests.Session):
    """A session that leaves a search's wildcard unescaped, as URLs allow. Orthanc 1.10 decodes no escape in a query."""

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        request.url = str(request.url).replace("%2A", "*")
        return super().prepare_request(request)


def open_session(
    url: str, *, ca: Path | None, user: str | None, token_file: Path | None, password_file: Path | None
) -> requests.Session:
    """Make a session that speaks to the host of `url` alone. Nothing is sent yet."""
    session = _Session()
    session.trust_env = False  # a proxy, .netrc or CA bundle that is set up for the internet must not apply to a PACS
    session.max_redirects = 0
    if ca:
        try:
            ssl.create_default_context(cafile=ca)
        except OSError:
            raise InputError(f"No certificate can be read from {ca}. Give the hospital's CA as a PEM file.") from None
        session.verify = str(ca)
    has_credentials = _sign_in(session, user, token_file, password_file)
    if _is_exposed(url):
        if has_credentials:
            raise InputError(f"{url} has no TLS, so the token or password would travel unencrypted. Use https.")
        log.warning("%s has no TLS, so the scans travel unencrypted. Use https if the PACS offers it.", url)
    return session
