"""The report's tables as rows of text. They are read from the page itself, so that the two cannot differ."""

from collections import Counter

from bs4 import BeautifulSoup, Tag

from octfl.reporting.wording import file_stem


def _text(cell: Tag) -> str:
    """A cell's text on one line. Its small print, such as an interval, goes into brackets."""
    for small in cell.select("small"):
        small.replace_with(f" ({small.get_text()})")
    return " ".join(cell.get_text().split())


def _row(row: Tag) -> list[str]:
    texts = []
    for cell in row.select("th, td"):
        texts += [_text(cell), *[""] * (int(str(cell.get("colspan", "1"))) - 1)]
    return texts


def _name(table: Tag) -> str:
    """Name a table by its section, the heading of its card, and its own name if it has one."""
    section = table.find_parent("section")
    card = table.find_parent("article")
    heading = card.select_one("h3") if card else None
    parts = [section and section.get("id"), heading and next(heading.stripped_strings, ""), table.get("data-name")]
    return file_stem(" ".join(str(part) for part in parts if part))


def tables_of(page: str) -> dict[str, list[list[str]]]:
    """Each table of a report, by a name that suits a file."""
    tables = {}
    uses: Counter[str] = Counter()
    for table in BeautifulSoup(page, "html.parser").select("table"):
        name = _name(table)
        uses[name] += 1
        tables[name if uses[name] == 1 else f"{name}_{uses[name]}"] = [_row(row) for row in table.select("tr")]
    return tables
