"""JSON Lines: one object on each line, in `.jsonl`, `.ndjson` or `.json` files.

Each field is a column, and the fields of an inner object have dotted names. A field may appear in
any line of any file, and is missing where it is absent or null. A byte-order mark, any line ends
and blank lines need no option, and an empty file has no rows. A broken line is an error that gives
its file and its number.

The options are `encoding`, `compression` and `na_values`, as for [CSV][dask_strata.sources.csv],
and `format="jsonl"` for files of other names. A folder's JSON Lines are read if it holds no other
format, and its `.json` files if it holds no other data at all. With `format="jsonl"`, both are.

## Types

- Integers are `int64`, and floats if any line has a fraction or an exponent. An integer that a
  float would round is then an error when the column is read. `NaN` and `Infinity` are numbers.
- Times are text, which filters and time buckets read as ISO 8601.
- An array is a list.
- A field of several kinds, such as `12` and `"-"`, is text, with a warning. So is one with integers
  beyond `int64`. Its other values are spelt as in the file. Where some are objects, their fields
  are columns all the same. With `na_values=["-"]`, that text is null, and the numbers stay numbers.
- Of a field that a line has twice, the last value counts. Half a surrogate pair becomes U+FFFD.

## Cost

Opening parses each line once, to find the fields. Without a cluster, numbers and short text are
then kept in `TMPDIR`, up to a quarter of its free space and 16 GiB, for as long as the `Dataset`
lives. Anything else is parsed again when it is read. Memory does not grow with the file.

A line may take up to 64 MiB, and be 64 levels deep. A file may have up to 10,000 fields.
"""
