import numpy as np
import pandas as pd
import pytest

from uncertainty_suite.data import chunks


@pytest.fixture
def table():
    notes = [f'line {i}\nand "more", too' if i % 3 else f"plain {i}" for i in range(300)]
    return pd.DataFrame({"x": np.arange(300) / 4, "note": notes})


def test_a_large_csv_file_comes_in_whole_rows(table, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_BYTES_AT_ONCE", 1000)
    table.to_csv(tmp_path / "table.csv", index=False)
    parts = list(chunks.read_chunks(tmp_path / "table.csv"))
    assert len(parts) > 5
    assert pd.concat(parts).to_dict("list") == table.to_dict("list")


def test_parquet(table, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_ROWS_AT_ONCE", 100)
    table.to_parquet(tmp_path / "table.parquet")
    parts = list(chunks.read_chunks(tmp_path / "table.parquet"))
    assert len(parts) == 3
    assert pd.concat(parts).to_dict("list") == table.to_dict("list")
