import io
from zipfile import ZipFile

import openpyxl
import pytest

from octfl.audit.workbook_copy import copy_of_workbook
from octfl.common.errors import InputError
from octfl.data.labels.table import read_table
from octfl.data.labels.workbook_limits import check_workbook
from tests.data.makers import rewritten_workbook

SHEET = "xl/worksheets/sheet1.xml"
ROWS = [["file", "label"], ["1.png", "CNV"]]


@pytest.mark.parametrize(
    ("part", "before", "filling", "count", "said"),
    [
        (SHEET, b"</row></sheetData>", b"<c/>", 25_000_000, "unpacks past the limit"),
        (SHEET, b"</row></sheetData>", b"<c/>", 3_000_000, "tags for a file of its size"),
        (SHEET, b"</sheetData>", b"<row/>", 2_000_000, "tags for a file of its size"),
        ("xl/styles.xml", b"</cellXfs>", b"<xf/>", 8_000_000, "unpacks past the limit"),
        ("xl/styles.xml", b"</cellXfs>", b"<xf/>", 1_000_000, "xl/styles.xml is past the limit"),
        ("xl/styles.xml", b"<styleSheet", b'<!DOCTYPE a [<!ENTITY b "c">]>', 1, "defines XML entities"),
    ],
)
def test_a_small_workbook_that_holds_millions_of_things_is_refused(part, before, filling, count, said, tmp_path):
    path = rewritten_workbook(tmp_path / "labels.xlsx", ROWS, part, {before: filling * count + before})
    with pytest.raises(InputError, match=said):
        read_table(path)


def test_padding_does_not_buy_a_wider_row(tmp_path):
    path = rewritten_workbook(
        tmp_path / "labels.xlsx", ROWS, SHEET, {b"</row></sheetData>": b"<c/>" * 900_000 + b"</row></sheetData>"}
    )
    with ZipFile(path, "a") as archive:
        archive.writestr("xl/media/padding.png", bytes(500_000))
    with pytest.raises(InputError, match="a row is past the limit of 16,384 cells"):
        read_table(path)


def test_a_long_and_repetitive_table_is_within_the_limits(tmp_path):
    rows = b"".join(
        b'<row r="%d"><c r="A%d"><v>%d</v></c>' % (n, n, n)
        + b"".join(b'<c r="%c%d" s="0"/>' % (c, n) for c in b"CDEFGHIJ")
        + b"</row>"
        for n in range(3, 30_000)
    )
    path = rewritten_workbook(tmp_path / "labels.xlsx", ROWS, SHEET, {b"</sheetData>": rows + b"</sheetData>"})
    with ZipFile(path) as archive:
        check_workbook(archive, path.stat().st_size)


@pytest.mark.parametrize(
    "ranges",
    [
        b'<mergeCells><mergeCell ref="A1:Z1048576"/></mergeCells>',
        b"<mergeCells><mergeCell  ref='C:D'/></mergeCells>",
        b'<hyperlinks><hyperlink location="A1" ref="A1:Z1048576"/></hyperlinks>',
    ],
)
def test_a_workbook_with_a_huge_range_is_not_copied(ranges, tmp_path):
    path = rewritten_workbook(tmp_path / "labels.xlsx", ROWS, SHEET, {b"</sheetData>": b"</sheetData>" + ranges})
    with pytest.raises(InputError, match=r"past the limit of 100,000.*export to a \.csv"):
        copy_of_workbook(path, "Sheet", {(1, 2): "new"})


def test_a_new_cell_inside_a_merged_range_is_written(tmp_path):
    merged = b'</sheetData><mergeCells><mergeCell ref="B2:D2"/></mergeCells>'
    path = rewritten_workbook(tmp_path / "labels.xlsx", ROWS, SHEET, {b"</sheetData>": merged})
    copy = openpyxl.load_workbook(io.BytesIO(copy_of_workbook(path, "Sheet", {(2, 2): "new"})))
    assert [cell.value for cell in copy.active[2]] == ["1.png", "CNV", "new"]
