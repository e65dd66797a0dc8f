"""Parquet, Arrow, and the folders that `datasets` saves."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from ablation.errors import UsageError
from ablation.tasks.formats.table import FloatText, Row, Table, require_small


def parquet_rows(content: bytes, name: str) -> list[Row]:
    try:
        with parquet.ParquetFile(pa.BufferReader(content)) as file:
            require_small(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)), name)
            return _rows(file.read(), name)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{name} is not a whole Parquet file ({error}). Download or export it again.") from error


def arrow_rows(content: bytes, name: str) -> list[Row]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    try:
        if content.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(content)
            stream = map(reader.get_batch, range(reader.num_record_batches))
        else:
            stream = reader = pa.ipc.open_stream(content)
        batches, size = [], 0
        for batch in stream:
            batch.validate(full=True)
            require_small(size := size + batch.nbytes, name)
            batches.append(batch)
        return _rows(pa.Table.from_batches(batches, reader.schema), name)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{name} is not a whole Arrow file ({error}). Download or export it again.") from error


def saved_tables(folder: Path) -> list[Table]:
    """One for a `Dataset`, or one for each split of a `DatasetDict`."""
    import datasets

    try:
        saved: Any = datasets.load_from_disk(str(folder))
    except Exception as error:  # its readers have no common base class
        raise UsageError(f"{folder} is not a whole saved data set ({error}). Save it again.") from error
    tables = []
    for part, dataset in saved.items() if isinstance(saved, dict) else [("", saved)]:
        require_small(dataset.data.nbytes, folder / part)
        tables.append(Table(str(folder / part), _rows(dataset.data.table, str(folder)), part=part))
    return tables


def _rows(table: pa.Table, name: str) -> list[Row]:
    try:
        columns = [_cells(column) for column in table.columns]
    except OverflowError as error:
        raise UsageError(f"{name} holds a date that is out of range ({error}). Remove that column.") from error
    # Unlike any other column, a split means nothing as a number.
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for index, column in enumerate(table.column_names):
        if column.lower() == "split" and (labels := features.get(column, {}).get("names")):
            columns[index] = list(map(dict(enumerate(labels)).get, columns[index]))
    return list(enumerate((dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)), 1))


def _cells(column: pa.ChunkedArray) -> list[Any]:
    """Floats as JSON writes them. Arrow prints the float32 0.1 as "0.1", where Python would see 0.10000000149."""
    if not pa.types.is_floating(column.type):
        return column.to_pylist()
    texts = column.cast(pa.string()).to_pylist()
    return [None if text in (None, "nan") else FloatText(repr(float(text)).removesuffix(".0")) for text in texts]
