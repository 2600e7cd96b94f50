"""Files as people save them: the clean file's tree, or a message with the option that gives it."""

import re
import warnings
from datetime import date, timedelta

import duckdb
import pytest

import duckopt
from duckopt import CsvFile, DuckoptError

HEADER = ["day", "amount", "count", "région", "paid"]
ROWS = [
    [
        str(date(2024, 1, 1) + timedelta(days=7 * i)),
        "" if i % 9 == 4 else f"{1000 + i * 37 % 50}.5",
        str(i % 3),
        ["Nord", "Île", "Sud", ""][i % 4],
        "Yes" if (i > 25) ^ (i * 37 % 50 > 30) ^ (i % 4 == 1) else "No",
    ]
    for i in range(48)
]


def lines(separator=",", header=HEADER, **changes):
    """The table, with functions applied to the cells of some columns, or with `cell` of all."""
    edits = [changes.get(name, changes.get("cell", str)) for name in HEADER]
    rows = [[edit(cell) for edit, cell in zip(edits, row, strict=True)] for row in ROWS]
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def dated(pattern):
    return lines(day=lambda cell: date.fromisoformat(cell).strftime(pattern))


def fit(file, **named):
    tree = duckopt.OptimalTreeClassifier(max_depth=3, cp=0, ls_num_tree_restarts=2)
    return tree.fit(file, "paid", **named)


def save(folder, content):
    path = folder / "rows.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = save(tmp_path_factory.mktemp("clean"), lines())
    tree = fit(path)
    assert list(tree.classes_) == ["No", "Yes"]
    assert [one.type for one in tree.model_.features] == ["date", "float", "integer", "text"]
    return tree, tree.apply(path).tolist()


def assert_reads_as(clean, file):
    tree, leaves = clean
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert fit(file).model_.trees == tree.model_.trees
        assert tree.apply(file).tolist() == leaves


PLAIN = {
    "semicolons": lines(";"),
    "tabs": lines("\t"),
    "BOM": "\ufeff" + lines(),
    "CRLF": lines().replace("\n", "\r\n"),
    "title": "Payments 2024\n\n" + lines(),
    "blank rows": lines().replace("No\n", "No\n\n", 2) + ",,,,\n,,,,\n",
    "trailing separator": lines().replace("\n", ",\n"),
    "quotes": lines(cell='"{}"'.format),
    "padded header": lines(header=[f" {name} " for name in HEADER]),
    "cased header": lines(header=[name.title() for name in HEADER]),
    "decomposed accent": lines().replace("Î", "I\u0302", 3),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%Y"),
    "dotted dates": dated("%d.%m.%Y"),
}
NEEDING = {
    "decimal commas": (
        lines(";", amount=lambda c: c.replace(".", ",")),
        {"decimal_separator": ","},
    ),
    "thousands": (lines(amount=lambda c: c and f'"{c[0]},{c[1:]}"'), {"thousands": ","}),
    "Latin-1": (lines().encode("latin-1"), {"encoding": "latin-1"}),
    "UTF-16": (lines().encode("utf-16"), {"encoding": "utf-16"}),
    "padded title": ("Payments,,,,\n,,,,\n" + lines(), {"skip": 2}),
    "footer": (lines() + "\nSource: the ledger\n", {"footer": 1}),
    "padded footer": (lines() + "Source: the ledger,,,,\n", {"footer": 1}),
    "total": (lines() + "Total,44000.5,48,,\n", {"footer": 1}),
    "unlabelled sums": (
        lines() + f",{sum(float(row[1] or 0) for row in ROWS)},48,,\n",
        {"footer": 1},
    ),
    "NA": (lines(cell=lambda cell: cell or "NA"), {"nullstr": "NA"}),
    "?": (lines(cell=lambda cell: cell or "?"), {"nullstr": ["?"]}),
    "month names": (dated("%d %b %Y"), {"dateformat": "%d %b %Y"}),
    "short years": (dated("%d/%m/%y"), {"dateformat": "%d/%m/%y"}),
    "mixed line ends": (lines().replace("Yes\n", "Yes\r\n"), {"strict_mode": False}),
}


@pytest.mark.parametrize("name", PLAIN)
def test_these_need_no_option(clean, tmp_path, name):
    assert_reads_as(clean, save(tmp_path, PLAIN[name]))


@pytest.mark.parametrize("name", NEEDING)
def test_these_name_the_option_that_they_need(clean, tmp_path, name):
    content, options = NEEDING[name]
    path = save(tmp_path, content)
    for use in (fit, clean[0].predict):
        with pytest.raises(DuckoptError, match=next(iter(options))):
            use(path)
    assert_reads_as(clean, CsvFile(path, **options))


def test_spaces_around_text_go_with_a_warning_or_stay_on_request(clean, tmp_path):
    path = save(tmp_path, lines(", "))
    with pytest.warns(UserWarning, match="trim"):
        assert clean[0].apply(path).tolist() == clean[1]
    assert_reads_as(clean, CsvFile(path, trim=True))
    assert list(fit(CsvFile(path, trim=False)).classes_) == [" No", " Yes"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(",,", ",NA,", "level 'NA'.*nullstr"), ("Sud", "sud", "'Sud' and 'sud'")],
)
def test_suspicious_levels_get_a_warning(tmp_path, old, new, message):
    text = re.sub(rf"{old}(?=,?(Yes|No))", new, lines(), count=1)
    with pytest.warns(UserWarning, match=message):
        fit(save(tmp_path, text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("day,paid\n01/02/2024,No\n01/03/2024,Yes\n", "more than one way.*dateformat"),
        ("x;paid\n950;No\n1.200;Yes\n", "'1.200'.*decimal_separator"),
        ("a;b;paid\n" + "1,5;2,5;No\n" * 30, "decimal_separator"),
        ("x,paid\n0,No\n1,Yes\nNA,No\n", "'NA'.*nullstr"),
        (lines().replace("1037.5", "about 1037"), "'amount'.*'about 1037'"),
        (lines(amount=lambda cell: cell and f"${cell}"), "Remove the unit"),
        (lines().replace(",Sud,", ",", 1), "numbers of fields"),
        ("", "empty"),
        (dated("%d.%m.%y"), "%d.%m.%y or %m.%d.%y or %y.%m.%d"),
    ],
    ids=range(9),
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(DuckoptError, match=message):
        fit(save(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (dated("%d/%m/%y"), {"dateformat": "%d/%m/%Y"}, "Write %y for %Y"),
        (dated("%d/%m/%Y"), {"dateformat": "%m/%d/%Y"}, "dateformat"),
        (lines(";", amount=lambda c: c.replace(".", ",")), {"thousands": ","}, "no thousands"),
        (lines().replace("Sud", "€").encode("cp1252"), {"encoding": "latin-1"}, "in UTF-8"),
        (lines(), {"nullstr": "NA,?"}, "List its texts apart"),
    ],
    ids=range(5),
)
def test_an_option_that_does_not_fit_the_file_is_refused(
    clean, tmp_path, content, options, message
):
    for use in (fit, clean[0].predict):
        with pytest.raises(DuckoptError, match=message):
            use(CsvFile(save(tmp_path, content), **options))


def test_a_late_decimal_is_not_rounded(tmp_path):
    path = save(tmp_path, "x,paid\n" + "1,No\n2,No\n" * 15_000 + "1.6,Yes\n")
    assert fit(path).predict({"x": [1.0, 1.6, 2.0]}).tolist() == ["No", "Yes", "No"]
    whole = fit({"x": [0, 1, 2, 3], "paid": ["No", "No", "Yes", "Yes"]})
    assert whole.predict_table(path)["x"][-1].as_py() == 1.6


def test_codes_stay_text_and_no_row_is_taken_for_a_comment(tmp_path):
    path = save(tmp_path, "code,zip,paid\n#1,01234,No\n2,10115,Yes\n3,10115,Yes\n")
    tree = fit(CsvFile(path, text="code"))
    assert [one.levels for one in tree.model_.features] == [("#1", "2", "3"), ("01234", "10115")]


def test_scoring_reads_features_in_the_models_types_and_loses_nothing_else(tmp_path):
    tree = fit({"code": ["1", "1", "2", "2"], "flag": [True, False] * 2, "paid": [0, 0, 0, 1]})
    content = "code,flag,card,seen\n2,no,12345678901234567890,01/02/2024\n2,yes,1,01/03/2024\n"
    scored = tree.predict_table(save(tmp_path, content)).to_pydict()
    assert scored["predicted_paid"] == [1, 0]
    assert (scored["card"][0], scored["seen"][0]) == ("12345678901234567890", "01/02/2024")


def test_a_folder_of_parquet_files_is_one_table(clean, tmp_path):
    query = f"FROM read_csv('{save(tmp_path, lines())}', types = {{paid: VARCHAR}})"
    duckdb.execute(f"COPY ({query}) TO '{tmp_path}/parts' (FORMAT parquet, PARTITION_BY (count))")
    tree = fit(tmp_path / "parts", features=HEADER[:-1])
    assert tree.model_.trees == clean[0].model_.trees


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rows.csv", {"delimiter": ";"}, "Did you mean 'delim'"),
        ("rows.csv", {"skip": "one"}, "skip must be a count"),
        ("rows.csv", {"text": "nope"}, "Unknown column 'nope'"),
        ("rows.parquet", {"skip": 1}, "skip is for CSV files"),
        ("rows.xlsx", {}, "Save it as CSV"),
        ("nope.csv", {}, "no such file"),
        ("/dev/null", {}, "save it as a file"),
    ],
)
def test_a_wrong_file_or_option_is_named(tmp_path, name, options, message):
    save(tmp_path, lines())
    with pytest.raises(DuckoptError, match=message):
        fit(CsvFile(tmp_path / name, **options))
