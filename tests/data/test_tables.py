import gzip
import re
import warnings
import zipfile
from zipfile import ZipFile

import h5py
import numpy as np
import pandas as pd
import pytest

from uncertainty_suite.data.cells import as_dates, as_numbers, date_readings
from uncertainty_suite.data.files import read_data
from uncertainty_suite.data.notes import FileNote
from uncertainty_suite.data.tables import read_table, write_table

pytestmark = pytest.mark.filterwarnings("ignore::uncertainty_suite.data.notes.FileNote")

CLEAN = "day,price,volume,region\n2024-01-30,1.5,1200,NA\n2024-01-31,22.25,3400500,EU\n"
CLEAN += "2024-02-01,-3.0,5,EU\n"
EXPECTED = {
    "day": ["2024-01-30", "2024-01-31", "2024-02-01"],
    "price": [1.5, 22.25, -3.0],
    "volume": [1200, 3400500, 5],
    "region": ["NA", "EU", "EU"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPELLINGS = {
    "clean": CLEAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal comma": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200").replace("3400500", "3.400.500"),
    "thousands spaces": EUROPEAN.replace("3400500", "3\xa0400\xa0500"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("3400500", '"3,400,500"'),
    "currency": CLEAN.replace("1.5", "$1.50").replace("-3.0", "-$3.00"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Sales,,,\n,,,\n" + CLEAN,
    "details": "Exported:,2024-03-01\n\n" + CLEAN,
    "group names": ",money,money,\n" + CLEAN,
    "units": CLEAN.replace("region\n", "region\n,USD,pieces,\n"),
    "empty rows": CLEAN.replace("NA\n", "NA\n\n   \n,,,\n") + ",,,\n\n",
    "total": CLEAN + "Total,20.75,3401705,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index": pd.DataFrame(EXPECTED).to_csv(),
    "comment": "# by day, shop, till and land\n" + CLEAN,
    "R's row names": "".join(f"{i or ''}{',' * bool(i)}{x}\n" for i, x in enumerate(CLEAN.split())),
    "code fence": f"```csv\n{CLEAN}```\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "table.csv", **options)

    return read


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_table(read, name):
    assert read(SPELLINGS[name]).to_dict("list") == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2.5\n3,4\n", {0: [1, 3], 1: [2.5, 4]}),
        ("1,5;2\n3;4,5\n", {0: [1.5, 3], 1: [2, 4.5]}),
        ("a,1\nb,2\n", {0: ["a", "b"], 1: [1, 2]}),
        ("0,1\n1,0\n", {0: [0, 1], 1: [1, 0]}),
        ("0,1\n0.5,0.5\n", {"0": [0.5], "1": [0.5]}),
        ("label,0,1\n3,7,8\n4,5,6\n", {"label": [3, 4], "0": [7, 5], "1": [8, 6]}),
        ("# a b\n1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n", {"a": [1, 3], "b": [2, 4]}),
        ("1.5\n2.5\n", {0: [1.5, 2.5]}),
        ("Title\n\nclose\n1.5\n2.5\n3\n", {"close": [1.5, 2.5, 3]}),
        ("close\n1,5\n2,25\n3\n", {"close": [1.5, 2.25, 3]}),
        ("city\nNew York\nSan Jose\n", {"city": ["New York", "San Jose"]}),
        ("a,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
    ],
)
def test_headers_are_told_from_data(read, text, expected):
    assert read(text).to_dict("list") == expected


@pytest.mark.parametrize("marker", ["", "NaN", "n/a", "NULL"])
def test_a_missing_number_keeps_its_row(read, marker):
    frame = read(f"a,b\n{marker},1\n2,3\n4,5\n")
    np.testing.assert_array_equal(frame["a"], [np.nan, 2, 4])


def test_an_ambiguous_comma_needs_the_decimal_mark(read):
    text = "a;b\n1,234;1\n5,678;2\n"
    with pytest.raises(ValueError, match="comma of 1,234"):
        read(text)
    assert read(text, decimal=",")["a"].tolist() == [1.234, 5.678]
    assert read(text, decimal=".")["a"].tolist() == [1234, 5678]
    assert read("a;b\n1,234;1.5\n5,678;2\n")["a"].tolist() == [1234, 5678]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a,b\n1,2,3\n", "named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "row 3 has more cells"),
        ("a,b\n1,é\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_bad_tables_name_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_text_among_numbers_is_named(read):
    with pytest.raises(ValueError, match=r"column 'b', but row 0 .* 'about 2'"):
        as_numbers(read("a,b\n1,about 2\n3,4\n5,6\n"))


def test_dates_have_two_readings_only_where_day_and_month_can_swap():
    assert len(date_readings(pd.Series(["01/02/2024", "01/03/2024"]))) == 2
    (dates,) = date_readings(pd.Series(["01/02/2024", "13/02/2024"]))
    assert dates.dt.month.tolist() == [2, 2]


def test_written_text_is_never_a_formula(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "@x", "plain"], "value": [-1.5, 2, 3]})
    write_table(frame, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["'=name,value", "'=1+1,-1.5", "'@x,2.0", "plain,3.0"]
    assert frame.iloc[0, 0] == "=1+1"


def test_arrays_are_read_from_each_format(tmp_path):
    x = np.arange(6.0).reshape(3, 2)
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", x=x, y=-x)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["group/x"] = x
    assert isinstance(read_data(tmp_path / "x.npy"), np.memmap)
    for name, key in (("x.npy", None), ("x.npz", "X"), ("x.h5", None), ("x.h5", "/group/x")):
        np.testing.assert_array_equal(read_data(tmp_path / name, key), x)
    with pytest.raises(ValueError, match="several arrays: x, y"):
        read_data(tmp_path / "x.npz")


def test_pickles_and_damaged_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    for name in ("empty.npy", "empty.h5"):
        (tmp_path / name).touch()
    for name in ("objects.npz", "empty.npy", "empty.h5"):
        with pytest.raises(ValueError, match="damaged"):
            read_data(tmp_path / name)


@pytest.mark.parametrize("name", ["title", "details", "units", "empty rows", "total", "index"])
def test_what_is_skipped_is_said(read, name):
    with pytest.warns(FileNote, match="Skipped"):
        read(SPELLINGS[name])
    with warnings.catch_warnings(action="error"):
        read(CLEAN)


@pytest.mark.parametrize("header", ["", "a,b,c\n", "Title,,\n,,\na,b,c\n"])
@pytest.mark.parametrize("gappy", ["NA,NA,-5", ",,", "1,NA,3", "n/a,-,?", "7,,", ".,\\N,#DIV/0!"])
@pytest.mark.parametrize("place", range(4))
def test_a_row_with_gaps_keeps_its_place(read, header, gappy, place):
    rows = ["0.5,2,3", "4,1.5,6", "9,8,7.5"]
    rows.insert(place, gappy)
    found = as_numbers(read(header + "\n".join(rows) + "\n", keep_empty_rows=True))
    expected = [pd.to_numeric(row.split(","), errors="coerce") for row in rows]
    np.testing.assert_array_equal(found, expected)


def test_a_blank_line_in_one_column_is_a_missing_value(read):
    np.testing.assert_array_equal(read("a\n1\n\n3\n", keep_empty_rows=True)["a"], [1, np.nan, 3])


@pytest.mark.parametrize(
    "text",
    [
        "about 2,1.25,3\n0.5,2,4\n0.7,1,2\n",
        "country,2019,2020,2021\na,1500,2500,30\nb,7,9000,12\n",
        "400.5,410.5,420.5\n" + "0.1,0.2,0.3\n0.5,0.4,0.1\n0.2,0.1,0.9\n",
        "400,410,420\n0.1,0.2,0.3\n0.5,0.4,0.1\n",
        "city,2019,2020\n" + "".join(f"{name},{i},{9 - i}\n" for i, name in enumerate("abcdef")),
        "400,5;399,5\n" + "0,1;0,7\n0,3;0,2\n" * 3,
    ],
)
def test_numbers_that_may_be_names_are_asked_about(read, text):
    with pytest.raises(ValueError, match="--header"):
        read(text)
    rows = text.count("\n")
    assert len(read(text, header=True)) == rows - 1
    assert len(read(text, header=False)) == rows


@pytest.mark.parametrize("header", ["", "agent,n\n"])
@pytest.mark.parametrize("cell", ["X11; Linux", "a\tb", "a|b", 'say ""a;b""'])
def test_a_separator_inside_quotes_is_text(read, header, cell):
    table = read(header + f'"{cell}",1\n"{cell}",2\n"{cell}",3\n')
    assert table.to_numpy().tolist() == [[cell.replace('""', '"'), n] for n in (1, 2, 3)]


@pytest.mark.parametrize("separator", ";\t")
def test_a_point_that_may_stand_between_thousands_needs_the_decimal_mark(read, separator):
    text = "a;b\n1.109;1\n910;2\n1.266;3\n".replace(";", separator)
    with pytest.raises(ValueError, match="--decimal"):
        read(text)
    assert read(text, decimal=",")["a"].tolist() == [1109, 910, 1266]
    assert read(text, decimal=".")["a"].tolist() == [1.109, 910, 1.266]
    assert read(text.replace(f"{separator}3", f"{separator}0.5"))["a"][0] == 1.109


def test_a_brand_called_total_is_kept(read):
    assert read("brand,n\nShell,3\nBP,4\nTotal,5\n")["n"].tolist() == [3, 4, 5]
    assert len(read("brand,n,promo\nShell,3,0\nBP,4,0\nTotal,5,0\n")) == 3
    assert read("brand,n\nShell,3\nBP,4\nTotal,7\n")["n"].tolist() == [3, 4]


def test_each_format_and_encoding_gives_the_same_table(tmp_path, read):
    table = pd.DataFrame(EXPECTED).assign(region=["NA", "Zürich", "€"], price=[1.125, 22.25, -3])
    table.to_parquet(tmp_path / "t.parquet")
    table.assign(day=pd.to_datetime(table["day"])).to_excel(
        tmp_path / "t.XLSX", index=False, engine="openpyxl"
    )
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(table.to_csv(index=False).encode()))
    found = [read_data(tmp_path / name) for name in ("t.parquet", "t.XLSX", "t.csv.gz")]
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        with pytest.raises(ValueError, match="--encoding"):
            read(content := table.to_csv(index=False).encode(encoding))
        found.append(read(content, encoding=encoding))
    for each in found:
        assert each.to_dict("list") == table.to_dict("list")
    for name in ("bad.parquet", "bad.xlsx", "bad.csv.gz"):
        (tmp_path / name).write_text("a,b")
        with pytest.raises(ValueError, match="Cannot read"):
            read_data(tmp_path / name)


def test_a_formula_is_read_by_its_saved_result_and_refused_without_one(tmp_path):
    pd.DataFrame({"a": [1, 2], "b": ["=A2*2", '=""']}).to_excel(tmp_path / "raw.xlsx", index=False)
    with pytest.raises(ValueError, match="B2 holds a formula"):
        read_data(tmp_path / "raw.xlsx")
    with ZipFile(tmp_path / "raw.xlsx") as raw, ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in raw.namelist():  # with the results, as a spreadsheet saves them
            text = re.sub(r"2</f><v ?(/|></v)>", "2</f><v>2</v>", raw.read(name).decode())
            saved.writestr(name, text.replace('<c r="B3"', '<c r="B3" t="str"'))
    assert read_data(tmp_path / "saved.xlsx").b.fillna(-1).tolist() == [2, -1]


@pytest.mark.parametrize(
    "spelled", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b-%y", "%m/%Y", "%YM%m", "%Y%m%dT%H%M%SZ"]
)
def test_monthly_dates_are_read_whichever_comes_first(spelled):
    months = pd.Series(pd.date_range("2020-01-01", periods=30, freq="MS"))[::-1]
    assert as_dates(months.dt.strftime(spelled)).tolist() == months.tolist()


@pytest.mark.parametrize("seed", range(60))
def test_a_random_table_survives_however_it_is_written(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, words = rng.integers(3, 30), ["Total", "a;b", "x, y", 'a "b"', "ü", "two\nlines", "p|q"]
    kinds = [
        lambda: rng.normal(0, 10.0 ** rng.integers(-2, 6), rows),
        lambda: rng.integers(-5000, 5000, rows),
        lambda: np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
        lambda: rng.choice(words, rows),
    ]
    chosen = [0, *rng.integers(len(kinds), size=rng.integers(1, 5))]
    table = pd.DataFrame({f"c{i}": kinds[kind]() for i, kind in enumerate(rng.permutation(chosen))})
    separator = rng.choice([*",;\t|"])
    decimal = rng.choice([*".,"]) if separator != "," else "."
    text = table.to_csv(sep=separator, decimal=decimal, index=False, na_rep=rng.choice(["", "NA"]))
    path = tmp_path / "table.csv"
    path.write_text(
        rng.choice(["", "A title\n\n"]) + text, "utf-8", newline=rng.choice(["\n", "\r\n"])
    )
    pd.testing.assert_frame_equal(read_table(path), table, check_dtype=False)


def test_a_header_that_claims_an_enormous_array_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as file, file.open("x.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**4)}
        np.lib.format.write_array_header_1_0(member, header)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (10**9, 10**4), "f8", chunks=(10, 10))
        file.create_dataset("y", (2**28,), "f8")
    for name, key in (("x.npz", "x"), ("x.h5", "x"), ("x.h5", "y")):
        with pytest.raises(ValueError, match="limit"):
            read_data(tmp_path / name, key)


@pytest.mark.parametrize("first", ["r1,<0.1,<0.2", "r1,unknown,soon", ",unknown,unknown", "r1"])
def test_a_first_row_of_words_is_not_taken_for_units(read, first):
    assert len(read(f"id,a,b\n{first}\nr2,1,2\nr3,3,4\nr4,5,6\n")) == 4


@pytest.mark.parametrize("name", ["temp\n", ""])
def test_one_column_with_decimal_commas_stays_one(read, name):
    found = as_numbers(read(name + "1,5\nNA\n1.001,5\n2,5E-05\n"))
    np.testing.assert_array_equal(found, [[1.5], [np.nan], [1001.5], [2.5e-5]])


def test_a_gap_in_one_column_is_kept_or_said(read):
    assert read('a\n""\n1\n""\n3\n')["a"].isna().tolist() == [True, False, True, False]
    assert len(read("a\n\n1\n2\n", keep_empty_rows=True)) == 3
    with pytest.warns(FileNote, match="Skipped 1"):
        read("a\n1\n\n3\n")


@pytest.mark.parametrize("closing", ['"now what\tc', 'five inches"\tc'])
def test_a_stray_quote_swallows_no_rows(read, closing):
    with pytest.raises(ValueError, match="not closed"):
        read("text\tintent\n" + "hi\ta\n" * 5 + f'"oh\ta\nhello\tb\n{closing}\n')
