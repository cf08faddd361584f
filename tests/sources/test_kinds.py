"""What we do not read is named, together with what we do."""

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

import dask_strata as ds

FRAME = pd.DataFrame({"a": [1, 2], "b": [3.5, 4.5]})
WRITERS = {
    "a.feather": (lambda path: pyarrow.feather.write_feather(pa.table(FRAME), path), "Arrow IPC"),
    "a.pkl": (FRAME.to_pickle, "a pickle"),
    "a.pkl.gz": (FRAME.to_pickle, "a pickle"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_another_kind(tmp_path, name):
    write, kind = WRITERS[name]
    write(tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(ds.StrataError, match=f"{kind}.* reads Parquet, CSV") as caught:
            ds.sketch(path).compute()
        assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Iceberg", "metadata/00001-4f8e0a52-7c1d-4b7e-9d0a-1f2e3d4c5b6a.metadata.json"),
    ],
)
def test_a_table_whose_log_we_cannot_read(tmp_path, kind, mark):
    table = tmp_path / "table"
    for folder in ((table / mark).parent, table / "data"):
        folder.mkdir(parents=True)
    (table / mark).write_text("{}")
    FRAME.to_parquet(table / "data" / "0.parquet")
    for path in (table, tmp_path):
        with pytest.raises(ds.StrataError, match=f"table is an Apache {kind} table"):
            ds.open_dataset(path)
    assert ds.open_dataset(table, format="parquet").index.n_rows == 2
    (table / "data" / "k=1").mkdir()
    FRAME.to_parquet(table / "data" / "k=1" / "0.parquet")
    for part in ("data", "data/k=1", "data/*.parquet", "*/*.parquet"):
        with pytest.raises(ds.StrataError, match=f"{table} is an Apache {kind} table"):
            ds.open_dataset(f"{table}/{part}")
    (tmp_path / "link.parquet").symlink_to(table / "data" / "0.parquet")
    for path in ("**/*.parquet", "link.parquet", "table/data/k=1/0.parquet"):
        with pytest.raises(ds.StrataError, match=f"{table} is an Apache {kind} table"):
            ds.open_dataset([f"{tmp_path}/{path}"])


@pytest.mark.filterwarnings("error")
def test_folders_called_data_and_metadata_are_no_table(tmp_path):
    for folder in ("data", "metadata"):
        (tmp_path / folder).mkdir()
    (tmp_path / "metadata" / "columns.metadata.json").write_text("{}")
    FRAME.to_parquet(tmp_path / "data" / "0.parquet")
    for part in ("data", "data/*"):
        assert ds.open_dataset(f"{tmp_path}/{part}").index.n_rows == 2


def test_a_store_that_is_not_anndata(tmp_path):
    pytest.importorskip("zarr").create_array(tmp_path / "a.zarr", shape=(3, 2), dtype="f4")
    with pytest.raises(ds.StrataError, match="a Zarr store, but not AnnData"):
        ds.sketch(tmp_path / "a.zarr")
    pytest.importorskip("h5py").File(tmp_path / "a.h5ad", "w").close()
    with pytest.raises(ds.StrataError, match="an HDF5 file, but not AnnData"):
        ds.sketch(tmp_path / "a.h5ad")


def test_an_object_of_another_kind():
    with pytest.raises(ds.StrataError, match=r"__arrow_c_stream__, not dict\."):
        ds.sketch({"a": [1]})
    lazy = pytest.importorskip("polars").LazyFrame({"a": [1]})
    for call in (ds.sketch, ds.QuantileBinner().fit):
        with pytest.raises(ds.StrataError, match=r"not polars\.LazyFrame\. Call its collect"):
            call(lazy)
