"""ISO 8601 text as dates or timestamps."""

from bisect import bisect_left
from collections.abc import Hashable

import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.errors import InvalidTypeError

_ZONED = r"[T ]\d.*[Z+-]"
#: From what ISO 8601 and RFC 3339 also allow, to what Arrow reads.
_RESPELLINGS = (
    (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3T\4:\5:\6"),
    (r",(\d)", r".\1"),
    (r"(\.\d{9})\d+", r"\1"),
    # A leap second belongs to the minute that it ends.
    (r"(:\d\d):60(\.\d+)?", r"\1:59.999999"),
    (r"(:\d\d(?:\.\d+)?) ([Z+-])", r"\1\2"),
)


def iso_times(name: Hashable, text: pa.Array) -> pa.Array:
    """Dates if no text has a time, and otherwise timestamps, in UTC if they have offsets.

    Times with and without an offset cannot be compared, so a column of both is refused.
    """
    if (times := _cast(text)) is not None:
        return times
    plain = pc.ascii_upper(pc.ascii_trim_whitespace(text))
    for pattern, replacement in _RESPELLINGS:
        plain = pc.replace_substring_regex(plain, pattern, replacement)
    if (times := _cast(plain)) is not None:
        return times
    at = bisect_left(range(len(plain)), True, key=lambda i: _cast(plain[: i + 1]) is None)
    if _cast(plain[at : at + 1]) is None:
        raise InvalidTypeError(
            f"Column {name!r} holds the text {text[at].as_py()!r:.100}, but only timestamps and "
            "dates, or ISO 8601 text such as 2024-01-31T09:30:00Z, can be grouped by a frequency."
        )
    raise InvalidTypeError(
        f"Column {name!r} holds both {text.drop_null()[0].as_py()!r} and {text[at].as_py()!r}, "
        "which no one type of time holds. Give all its times an offset, or none, and if any has "
        "nanoseconds, keep them within the years 1678 to 2261."
    )


def _cast(text: pa.Array) -> pa.Array | None:
    first = text[:1] if text[:1].null_count == 0 else text.drop_null()[:1]
    zone = "UTC" if pc.any(pc.match_substring_regex(first, _ZONED)).as_py() else None
    for kind in (pa.date32(), pa.timestamp("us", zone), pa.timestamp("ns", zone)):
        try:
            # A cast that fails goes on to the end, and is slow.
            first.cast(kind)
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None
