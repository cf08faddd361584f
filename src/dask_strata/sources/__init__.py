"""Reading files: one module a format, and the rules that they share.

## Paths

Lists keep their order. Folders and globs are in the order of their names, with `part-2` before
`part-10`.

- Folders and globs follow links, and a broken one that may have led to data is an error. A file is
  read once, however many paths or links reach it.
- Names that start with `_` or `.`, such as `_SUCCESS`, are ignored, as are READMEs, schemas and the
  like. Parquet files need no suffix. Any other file that a folder's format leaves out is named in a
  warning, and a folder of several formats is refused.
- Folders named `key=value` below the path give columns. They are integers if all their values are,
  as `month=07` is. `zip=08123`, or `07` beside `7`, makes text. A file's own column of that name
  wins.
- A file of no rows is valid. A zero-byte, truncated or vanished one is an error that names it. So
  is a file that changes after opening: a Parquet file's footer, a CSV file's rows, a local file's
  size or, but for CSV and on the machine that listed it, its time of modification.
- A fault of the machine, such as a full disk, is an `OSError` that keeps its `errno`.
- Arrow IPC, ORC, spreadsheets and the like are refused by name. Load them with pyarrow or Polars,
  and pass the table. A saved sketch or model is refused too.
- No message, label or stored file has a URL's user, password or signature, so a renewed signature
  names the same file. Other values of a query stand as hashes, such as `?id=~6b86b273ff34`.

## How columns unite

The order of the files does not affect the types. Names that differ between files only in letter
case stay two columns, with a warning.

- Integers of several widths: The narrowest that holds them all; nullable (`Int64`) if any may be
  missing.
- Booleans and numbers: The numbers' type, with 0 and 1.
- Integers or decimals, and floats: A float wide enough for both.
- Decimals, or decimals and integers: A wider decimal.
- Dates and timestamps of several units: The finest unit; UTC if their zones differ.
- Any kind of string, or a dictionary of them: `string[pyarrow]`.
- A column with no values, and any type: That type.

Anything else is an error that names the column and both files: numbers against text, or times with
and without a zone. So is a value that widening would change, such as 2^53 + 1 among floats; that is
found when the value is read. A decimal is unchanged if it prints the same, as 0.1 does.

Merged sketches follow the same rule, with two differences. `uint64` beside signed integers passes
2^63 only if the files' statistics show that none is negative. And fractions beside integers are
wide decimals.

## Structs

A struct's fields, at any depth, are columns such as `request.size.bytes`, and unite as any others
do. The struct is not listed, and comes whole where it is named. Lists and maps stay whole. A name
that is both a column's and a field's in one file or frame is an error, unless `columns` leaves it
out.

## Parquet

Opening reads only footers, and a pass reads only its columns. Files split between row groups, and a
row group of several partitions is decoded a slice at a time. Decimals, dates, times, binary, lists
and whole structs come as `pandas.ArrowDtype`, float16 as float32, and Spark's INT96 timestamps in
microseconds. A stored pandas index is a column if it has a name.

## Tables with a log

A table's log decides which files are read, whether a path names the table, a folder, glob or file
inside it, or a link to one. That holds for Delta (`_delta_log`), Spark's streaming output
(`_spark_metadata`) and Databricks' commit marks. Iceberg, Hudi, Paimon and Hive ACID tables are
refused: pass the Arrow table or stream that their own library gives. `format="parquet"` reads raw
files instead, and needs no extra. So does a path whose surroundings cannot be listed, such as a web
address.

A pyarrow dataset or a Dask frame that you build reads the files that you gave it, whatever a log
says.

## Object stores

- Listings are never cached, so a new `open_dataset` sees new and rewritten files. One object needs
  only leave to get it.
- An outage, a timeout or an expired token is an `OSError` with `EIO`, and a command exits with 1.
- The empty objects that stand for folders are ignored, and left in place. No bucket is ever made.
- After a failure, run the same command again. It removes what the failed one left, and nothing
  else.
- A store has no lock. A later writer takes a folder over, and the earlier one fails.

## Temporary copies

Each partition of a compressed or non-UTF-8 text file, or of a CSC matrix, would have to pass over
the rest of its file. Past four partitions (about 1 GiB), each process that reads such a file passes
over it once instead, into a compressed copy in `TMPDIR`. Time then grows in proportion to the file,
and memory not at all. A process keeps up to 16 copies, so `TMPDIR` needs about those files'
compressed size for each worker. A copy has no name, and goes once nothing has read it for a minute
more than it took to make. A Parquet row group of more than four partitions is copied likewise for
training and for Dask frames; other stages read its slices in order. Plain text and CSR need no
copy.
"""
