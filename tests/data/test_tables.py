import h5py
import numpy as np
import pandas as pd
import pytest

from uncertainty_suite.data.cells import as_numbers, date_readings
from uncertainty_suite.data.files import read_data
from uncertainty_suite.data.tables import read_table, write_table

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
