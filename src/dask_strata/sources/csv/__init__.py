r"""CSV and TSV files.

The separator (`,`, `;`, a tab or `|`) and the header are found for you. A byte-order mark, any line
ends, quoted line breaks, titles or `#` comments above the header, and a trailing separator need no
option. Nor do NumPy's `# a,b` header, R's row names (`column0`) or years as names. A first row of
numbers like those below it is data, and the columns are then `column0` onwards.

## Options

- `sep`, `quotechar`, `escapechar`: One character each. `quotechar=""` makes quotes plain text.
- `header`, `names`: Whether the first row holds the names, and names to use instead. With `names`,
  a first row that is like the others is data.
- `skiprows`, `skipfooter`: Lines to leave out at the top of each file, and rows at its end.
- `skip_blank_lines`: `False` makes missing values of the empty lines within a single column. Unset,
  a warning tells of them.
- `na_values`: More texts that are missing, in every column. `-999` also stands for `-999.0`.
- `decimal`: `"."` or `","`. The other one then groups thousands.
- `dayfirst`, `date_format`: The order in `01/02/2024`, or a `strptime` format for other dates.
- `dtype`: `str`, `"date"`, or an integer or float type, for all columns or by name. `str` keeps
  cells exactly as written.
- `encoding`: UTF-8 by default, and never guessed.
- `compression`: By default from the suffix: `.gz`, `.bz2`, `.xz`, `.zst`, or `.zip` with one table
  in it. `"zip://*.csv::tables.zip"` opens several.

## Types

A column takes the first type that fits every value in its file:

- Integer: `-12`, `+7`.
- Float, decimal point: `2.5`, `1e-3`, `inf`, `1,234.5`, `1 234.5`.
- Float, decimal comma: `2,5`, `1.234,5`, `1 234,5`.
- Timestamp: ISO 8601, `2024/01/31`, `31.01.2024`, `31/01/2024`, `1/31/24`, `31 Jan 2024`,
  `January 31, 2024`, each with or without a time.
- Text: Anything else, and codes that a number would change: `08123`, `12E400`, integers beyond 64
  bits. If the rest are numbers, a warning names the value.

Spaces around a cell are dropped, and empty cells are missing. So are `NA`, `N/A`, `NaN`, `NULL`,
`None`, `\N` and spreadsheet errors such as `#N/A`, in columns that are not text. Rows without any
value are passed over.

`1,234` and `01/02/2024` can be read in two ways. The column's other values settle it, in any file
with the same separator, and then other columns do. Those never show that a mark groups thousands,
except in a comma-separated file. What stays open is an error that names the option to set. So is a
row with too few or too many cells, a stray quote, a second header row or a last row of totals.
A file that starts as HTML or XML does, such as a server's error page, is refused.

## Cost

Typing takes one scan of each file, so keep the `Dataset` to pay for it once. Without a cluster, the
scan keeps its values for the first read, if they fit in an eighth of memory and in 2 GiB. Any other
read parses the file again. A row may take up to 64 MiB, and have up to 100,000 cells.

A compressed or non-UTF-8 file cannot be entered in the middle, so its partitions are four times as
large. If it has more than four, it is read through a temporary copy.
"""
