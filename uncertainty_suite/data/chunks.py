"""Files that may be too large for memory, read a part at a time."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.data.files import read_data
from uncertainty_suite.data.tables import read_table, with_index_as_column

_BYTES_AT_ONCE = 2**24
_ROWS_AT_ONCE = 2**17


def read_chunks(path: PathLike, key: str | None = None, **options: Any) -> Any:
    """`read_data`, but a Parquet file or a large CSV file gives an iterator of DataFrames."""
    file = Path(path)
    if file.is_file() and file.suffix.lower() == ".parquet":
        return _parquet_chunks(file)
    is_table = file.is_file() and file.suffix.lower() in (".csv", ".tsv", ".tab", ".txt")
    if (
        is_table
        and file.stat().st_size > _BYTES_AT_ONCE
        and "16" not in (options.get("encoding") or "")  # UTF-16 cannot be cut at a newline's byte
    ):
        return _table_chunks(file, options)
    return read_data(path, key, **options)


def _parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BYTES_AT_ONCE // 16) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            yield with_index_as_column(batch.to_pandas())


def _table_chunks(path: Path, options: dict[str, Any]) -> Iterator[pd.DataFrame]:
    """Each part is written to a temporary file below the header, and read like any other table."""
    with path.open("rb") as file, tempfile.TemporaryDirectory() as folder:
        part, header, columns = Path(folder) / path.name, b"", None
        while text := _whole_rows(file):
            part.write_bytes(header + text)
            try:
                table = read_table(part, **options)
            except ValueError as error:
                raise ValueError(str(error).replace(str(part), str(path))) from error
            if columns is None:
                columns = list(table)
                options = options | {"header": isinstance(columns[0], str)}
                header = text.partition(b"\n")[0] + b"\n" if options["header"] else b""
            if list(table) != columns:
                raise ValueError(
                    f"Expected the columns {columns[:10]} all through {path}, got "
                    f"{list(table)[:10]}. A file this large needs its header on the first line."
                )
            yield table


def _whole_rows(file: BinaryIO) -> bytes:
    """The next bytes, up to the end of a line that is not inside quotes."""
    parts = [file.read(_BYTES_AT_ONCE) + file.readline()]
    quotes, size = parts[0].count(b'"'), 0
    while quotes % 2 and size < _BYTES_AT_ONCE and (line := file.readline()):
        parts.append(line)
        quotes, size = quotes + line.count(b'"'), size + len(line)
    return b"".join(parts)
