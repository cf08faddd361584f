"""What is known of some files from their headers, and the source that they make together.

Catalogs of neighbouring files add up in any grouping to the same result, so they reduce as a tree.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns import structs, widening
from dask_strata.columns.widening import ColumnType
from dask_strata.errors import InvalidValueError, listing
from dask_strata.index.feature_set import FeatureSet
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.partition import Schema, name_index
from dask_strata.sources.base import Source
from dask_strata.sources.csv import inference
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.filters.rows import filtered
from dask_strata.sources.filters.skipping import spans_to_read
from dask_strata.sources.jsonl import shapes
from dask_strata.sources.partitioning import partitioned, streams_of
from dask_strata.sources.pieces import FilePiece, PlacedSpan, Placement, Widened
from dask_strata.sources.runs import FileRun, MatrixType, Span


@dataclass(frozen=True)
class ColumnSet:
    """What runs have in common when they can be placed alike."""

    feature_set: str
    columns: tuple[str, ...]
    is_matrix: bool


@dataclass
class Catalog:
    index: RowFeatureIndex = field(default_factory=RowFeatureIndex)
    #: Each run's column set, as its number in `column_sets`, and its spans.
    runs: list[tuple[int, Sequence[Span]]] = field(default_factory=list)
    column_sets: dict[ColumnSet, int] = field(default_factory=dict)
    #: The types seen of each column and of the matrix, each with the first file that has it.
    types: dict[str, dict[ColumnType, str]] = field(default_factory=dict)
    matrices: dict[MatrixType, str] = field(default_factory=dict)
    #: The features of files without rows, which the index leaves out.
    rowless: dict[str, FeatureSet] = field(default_factory=dict)
    #: By CSV column, the first value that reads in two ways, and the first stray with its file.
    doubtful: dict[str, str] = field(default_factory=dict)
    strays: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: The CSV files of one column that have empty lines.
    gapped: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, runs: Iterable[FileRun]) -> Self:
        catalog, number = cls(), 0
        before: FileRun | None = None
        for run in runs:
            file, features, n_rows = run.file.name, run.features, run.n_rows
            catalog.index.append(n_rows, features, f"{file}::{run.label}" if run.label else file)
            # Neighbouring files are mostly alike, and then share these objects.
            is_like = before and before.columns is run.columns and before.features is features
            if not is_like or run.matrix:
                is_matrix = run.matrix is not None
                number = catalog._number(ColumnSet(features.digest, tuple(run.columns), is_matrix))
                # Comparing is several times as quick as hashing Arrow's types.
                if not before or run.columns != before.columns:
                    for name, kind in run.columns.items():
                        catalog.types.setdefault(name, {}).setdefault(kind, file)
            catalog.runs.append((number, run.spans))
            before = run
            if run.matrix:
                catalog.matrices.setdefault(run.matrix, file)
            if not n_rows:
                catalog.rowless.setdefault(features.digest, features)
            if run.doubtful or run.strays or run.has_gaps:
                strays = {name: (value, file) for name, value in run.strays.items()}
                catalog.doubtful = {**run.doubtful, **catalog.doubtful}
                catalog.strays = strays | catalog.strays
                catalog.gapped += [file] if run.has_gaps else []
        return catalog

    @classmethod
    def joined(cls, catalogs: Iterable["Catalog"]) -> Self:
        united = cls()
        for part in catalogs:
            united.index.concat(part.index)
            numbers = [united._number(column_set) for column_set in part.column_sets]
            united.runs += [(numbers[number], spans) for number, spans in part.runs]
            for name, seen in part.types.items():
                united.types[name] = seen | united.types.get(name, {})
            united.matrices = part.matrices | united.matrices
            united.rowless |= part.rowless
            united.doubtful = part.doubtful | united.doubtful
            united.strays = part.strays | united.strays
            united.gapped += part.gapped
        return united

    def _number(self, column_set: ColumnSet) -> int:
        return self.column_sets.setdefault(column_set, len(self.column_sets))

    def source(
        self,
        token: str,
        partition_size: int,
        wanted: Collection[Hashable] | None,
        filter: Filter | None,
    ) -> Source:
        """The files as one source. Only the `wanted` columns must agree in their types."""
        united = self._settled(wanted)
        schema, widened = united._schema(wanted)
        for message in united._cautions(wanted):
            warnings.warn(message, stacklevel=2)
        all_spans, levels = list(united._placed(schema)), widening.levels_of(united.types)
        if filter:
            filter.check(
                schema, {n for n, seen in united.types.items() if all(k.empty for k in seen)}
            )
            all_spans = spans_to_read(all_spans, filter, schema, levels)
        groups = partitioned(all_spans, partition_size)
        pieces = [FilePiece(group, widened) for group in groups]
        spans = [placed.span for group in groups for placed in group]
        reads = len(spans) if all(span.is_columnar for span in spans) else None
        source = Source(
            schema,
            pieces,
            token,
            column_reads=reads,
            index=self.index,
            streams=streams_of(groups),
            levels=levels,
        )
        return filtered(source, filter, token) if filter else source

    def has(self, names: Iterable[Hashable]) -> bool:
        """Whether some file has each of these columns."""
        return all(name in self.types or name in self.index.features for name in names)

    def from_folders(self, name: Hashable) -> bool:
        """Whether every file takes this column from its hive folders, and has none of its own."""
        return all(any(name == n for n, *_ in spans[0].file.hive) for _, spans in self.runs)

    def _cautions(self, wanted: Collection[Hashable] | None) -> Iterator[str]:
        """Where the files are read in a way that their writer may not have meant."""
        for name, (value, file) in self.strays.items():
            if wanted is None or name in wanted:
                yield (
                    f"Column {name!r} is read as text: it looks like numbers or dates, but {file} "
                    f"holds {value!r} in it. Set na_values if that is missing, or dtype for text."
                )
        for name, seen in self.types.items():
            mixed = [
                (file, why) for kind, file in seen.items() if (why := shapes.mixed_kinds(kind))
            ]
            if mixed and (wanted is None or name in wanted):
                yield (
                    f"Column {name!r} is read as text, and so has no quantiles: its values are "
                    f"{mixed[0][1]}, in {listing(dict.fromkeys(seen.values()))}. If a text "
                    "stands for a missing value, name it, as in na_values=['-']."
                )
        if self.gapped:
            yield (
                f"The empty lines of {listing(self.gapped)} are passed over. If they are missing "
                "values of its one column, set skip_blank_lines=False, and otherwise True."
            )
        first_of: dict[str, str] = {}
        for name, seen in self.types.items():
            first = first_of.setdefault(name.strip().casefold(), name)
            if first == name or not (wanted is None or name in wanted or first in wanted):
                continue
            if not any(name in one.columns and first in one.columns for one in self.column_sets):
                yield (
                    f"{first!r} of {min(self.types[first].values())} and {name!r} of "
                    f"{min(seen.values())} are read as two columns, each missing where the other "
                    "is. If they are one, give them one spelling."
                )

    def _settled(self, wanted: Collection[Hashable] | None) -> "Catalog":
        """This catalog, with what one text file leaves open decided by the others."""
        proven = {kind for seen in self.types.values() for kind in seen}
        changes = {
            name: inference.settled(seen, proven, name, self.doubtful.get(name, ""))
            | shapes.settled(seen)
            for name, seen in self.types.items()
            if wanted is None or name in wanted
        }
        if not any(changes.values()):
            return self
        types = {
            name: {changes.get(name, {}).get(kind, kind): file for kind, file in seen.items()}
            for name, seen in self.types.items()
        }
        runs: list[tuple[int, Sequence[Span]]] = [
            (number, [span.settled(changes) for span in spans]) for number, spans in self.runs
        ]
        return replace(self, types=types, runs=runs)

    def _schema(self, wanted: Collection[Hashable] | None) -> tuple[Schema, Widened]:
        """The index's features come first, so that its positions are the schema's."""
        rowless = (name for features in self.rowless.values() for name in features.names())
        features = name_index(dict.fromkeys([*self.index.features.tolist(), *rowless]))
        dtypes, widened = self._column_dtypes(wanted)
        if not self.matrices:
            return Schema.of_columns(features, map(dtypes.get, features)), widened
        file = next(iter(self.matrices.values()))
        if not all(column_set.is_matrix for column_set in self.column_sets):
            raise InvalidValueError(f"The matrix of {file} cannot be united with tables.")
        if both := [name for name in dtypes if name in features]:
            raise InvalidValueError(
                f"{listing(both)} names both a feature and an obs column. Rename one of them."
            )
        seen = {ColumnType(pa.from_numpy_dtype(m.dtype)): f for m, f in self.matrices.items()}
        kind, widened[None] = widening.unite("X", seen), _file_of_type(seen)
        sparse = any(matrix.sparse for matrix in self.matrices)
        matrix = Schema.of_matrix(features, kind.to_pandas_dtype(), sparse=sparse)
        return matrix + Schema.of_columns(dtypes, dtypes.values(), is_feature=False), widened

    def _column_dtypes(self, wanted: Collection[Hashable] | None) -> tuple[dict[str, Any], Widened]:
        column_sets = list(self.column_sets)
        filled = {number for number, spans in self.runs for span in spans if span.n_rows}
        holders = Counter(name for number in filled for name in column_sets[number].columns)
        dtypes: dict[str, Any] = {}
        widened: Widened = {}
        for name, seen in self.types.items():
            if wanted is not None and name not in wanted:
                dtypes[name] = pd.ArrowDtype(pa.null())
                continue
            if files := [file for stored, file in seen.items() if stored.is_repeated]:
                raise structs.repeated([name], min(files))
            kind = widening.unite(name, seen)
            nulls = holders[name] < len(filled) or any(stored.nulls for stored in seen)
            dtypes[name] = widening.pandas_dtype(kind, nulls=nulls)
            if any(stored.type != kind for stored in seen):
                widened[name] = _file_of_type(seen)
        return dtypes, widened

    def _placed(self, schema: Schema) -> Iterator[PlacedSpan]:
        """The spans that have rows, or the first span if none has."""
        column_sets, row = list(self.column_sets), 0
        placements: dict[int, tuple[Placement, Placement | None]] = {}
        for number, spans in self.runs:
            for span in spans:
                if not span.n_rows:
                    continue
                if number not in placements:
                    features = Placement.of(
                        self.index.positions(int(self.index.feature_set_ids(row)))
                    )
                    placements[number] = features, None
                    if (own := column_sets[number]).is_matrix:
                        placements[number] = Placement.of(schema.positions(own.columns)), features
                yield PlacedSpan(span, *placements[number], row)
                row += span.n_rows
        if not row:
            yield PlacedSpan(self.runs[0][1][0], Placement.of(np.empty(0, np.int64)), None)


def _file_of_type(seen: Mapping[ColumnType, str]) -> dict[str, str]:
    return {widening.describe(kind.type): file for kind, file in seen.items() if not kind.empty}
