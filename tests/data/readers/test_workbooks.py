"""A workbook is read as Excel shows it: its formats, its merged cells and all its sheets of data."""

import datetime
import json

import openpyxl
import pytest

from parelm.core.errors import UserError
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import read_items
from parelm.data.readers.rows import read_rows
from parelm.data.sources.finding import list_files

# The texts are those of SheetJS's ssf, but for the spaces that only align a column.
SHOWN = [
    (0.1 + 0.2, "General", "0.3"),
    (5551234567, "General", "5551234567"),
    (True, "General", "TRUE"),
    (501, "00000", "00501"),
    (0.256, "0%", "26%"),
    (-0.5, "0.0%", "-50.0%"),
    (-1234.567, "#,##0.00", "-1,234.57"),
    (-1234.567, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($1,235)"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (5551234567, '0.0,,"M"', "5551.2M"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (501, '"ID-"0000', "ID-0501"),
    (1234.5, "0.00E+00", "1.23E+03"),
    (1234.5, "# ?/?", "1234 1/2"),
    (501, "@", "501"),
    ("007", "0.00", "007"),
    (datetime.date(2024, 1, 1), "yyyy-mm-dd", "2024-01-01"),
    (45292.75, "d-mmm-yy", "1-Jan-24"),
    (45292.75, "dddd\\, mmmm dd\\, yyyy", "Monday, January 01, 2024"),
    (45292.75, "dd/mm/yyyy h:mm AM/PM", "01/01/2024 6:00 PM"),
    (2.675, "[h]:mm:ss", "64:12:00"),
    (0.256, "mm:ss.0", "08:38.4"),
]


def saved(path, change=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if change is not None:
        change(book.worksheets[0])
    book.save(path)
    return path


def rows_of(path, options=None):
    return [row.content for row in read_rows(path, options, ["text", "label"])]


def formatted(*codes):
    def change(sheet):
        for number, code in enumerate(codes, start=2):
            sheet.cell(number, 2).number_format = code

    return change


def test_a_cell_reads_as_its_format_shows_it(tmp_path):
    values, codes, texts = zip(*SHOWN, strict=True)
    rows = [("text", "label"), *(("a", value) for value in values)]
    path = saved(tmp_path / "a.xlsx", formatted(*codes), data=rows)
    assert tuple(row["label"] for row in rows_of(path)) == texts
    earlier = [row["label"] for row in rows_of(path, ReadOptions().under_rules(1))]
    assert (earlier[3], earlier[16]) == ("501", "2024-01-01 00:00:00")


def test_a_number_to_predict_is_the_one_behind_its_format(tmp_path):
    rows = [("text", "score"), ("a", 0.85), ("b", 1200)]
    path = saved(tmp_path / "a.xlsx", formatted("0%", '"$"#,##0'), data=rows)
    items = read_items(path, ReadOptions(layout="numbers"), labelled=True)
    assert [item.examples[0].labels for item in items] == [["0.85"], ["1200.0"]]


def test_a_cell_that_is_merged_down_is_in_each_row_and_a_merged_title_is_a_title(tmp_path):
    def merge(sheet):
        for cells in ("A1:B1", "B3:B4", "B5:B900"):
            sheet.merge_cells(cells)

    rows = [("Tickets",), ("text", "label"), ("a", "x"), ("b",), ("c", "y"), ("d",)]
    found = rows_of(saved(tmp_path / "a.xlsx", merge, data=rows))
    assert [tuple(row.values()) for row in found] == [("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")]


def test_the_last_column_costs_nothing_whether_it_is_formatted_or_filled(tmp_path):
    def touch(sheet):
        sheet["XFD1"].font = sheet["XFC1048576"].font = openpyxl.styles.Font(bold=True)
        sheet["XFD3"] = "A note"

    path = saved(tmp_path / "a.xlsx", touch, data=[("text", "label"), ("a", "x"), ("b", "y")])
    wanted = [{"text": "a", "label": "x"}, {"text": "b", "label": "y", "column 3": "A note"}]
    assert rows_of(path) == wanted
    (tmp_path / "a.csv").write_text("".join(f"{row}{',' * 16_382}\n" for row in ("text,label", "a,x")))
    assert rows_of(tmp_path / "a.csv") == wanted[:1]


def test_sheets_with_the_same_columns_are_one_table_unless_they_are_splits(tmp_path, caplog):
    first, second = [("text", "label"), ("a", "x")], [("June",), ("label", "text"), ("y", "b")]
    path = saved(tmp_path / "a.xlsx", About=[("Sent by Zoë", "=A1")], May=first, June=second)
    rows = list(read_rows(path, None, ["text", "label"]))
    assert [row.content for row in rows] == [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]
    assert rows[1].place.endswith("sheet 'June', line 3")
    assert "and not ['About']" in caplog.text
    with pytest.raises(UserError, match=r"splits in the sheets \['Train', 'Test'\]"):
        rows_of(saved(tmp_path / "b.xlsx", Train=first, Test=second))


def test_data_beside_a_table_is_read_and_its_copies_and_descriptions_are_not(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("text,label\none,x\n")
    for name, text in (("a", "one"), ("b", "another"), ("c", "one")):
        saved(tmp_path / f"{name}.xlsx", data=[("Text", "Label"), (text, "x")])
    (tmp_path / "d.json").write_text(json.dumps([{"text": "two", "label": "y"}], indent=1))
    (tmp_path / "labels.json").write_text(json.dumps([{"id": 0, "label": "x"}]))
    (tmp_path / "config.json").write_text(json.dumps({"text": "About"}, indent=1))
    options = ReadOptions(layout="classes")
    assert [file.name for file in list_files(str(tmp_path), options)] == [
        "a.csv",
        "b.csv",
        "b.xlsx",
        "c.xlsx",
        "d.json",
    ]
    assert [file.name for file in list_files(str(tmp_path), options.under_rules(1))] == ["a.csv", "b.csv"]
    (tmp_path / "e.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(UserError, match=r"e\.xls .* Save it as \.xlsx"):
        list_files(str(tmp_path), options)


@pytest.mark.parametrize("layout", ["classes", "tags"])
def test_an_old_workbook_is_named_for_what_it_is(layout, tmp_path):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(100))
    with pytest.raises(UserError, match=r"\.xls workbook\. Save it as \.xlsx"):
        list(read_items(tmp_path / "a.xls", ReadOptions(layout=layout), labelled=True))
