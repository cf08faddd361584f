"""What the drift checks found, in the words of the report and of the command line."""

from collections.abc import Mapping, Sequence
from typing import Any

from dask_strata.pipelines.views.text import counted, percent, shortened

Record = Mapping[str, Any]
#: For each check, what it found, and what its value and its limit are.
_WORDS = {
    "unreadable": ("it cannot be read", "", ""),
    "types": ("a column's type does not fit the other files", "", ""),
    "undated": ("it is in no folder with a date for the window", "", ""),
    "future": ("it is dated after tomorrow", "{} days ahead", "limit"),
    "max_age": ("no new data has come", "for {}", "limit"),
    "lost_rows": ("over half of the published rows are gone", "{} are left", "expected"),
    "vanished": ("the column is absent or blank", "{} of rows have a value", "usually at least"),
    "rows": ("the number of rows is unusual", "{} rows", "expected"),
    "missing": ("the share of missing values has changed", "by {} of rows", "limit"),
    "constant": ("every value is the same", "{} differ from the commonest", "usually at least"),
    "unfamiliar": ("values are unlike the earlier ones", "{} of values", "limit"),
    "category_distance": ("the shares of its values have changed", "{} apart", "limit"),
    "distance": ("the distribution has moved", "{} apart", "limit"),
    "lost_values": ("common values no longer occur", "{} of earlier values", "limit"),
    "surge": ("one value has become far more common", "by {} of values", "limit"),
}
MOST_NAMED = 3


def verdict(record: Record) -> str:
    """What the run came to, in a few sentences."""
    return f"{summary(record)} {held(record)}".strip()


def summary(record: Record) -> str:
    """The verdict, less what is held."""
    status, drift, dry = record["status"], record["drift"], record["dry_run"]
    if status == "failed":
        return f"The run failed, and published nothing. {record['error']}"
    if status == "drifted":
        text = "A real run would publish nothing." if dry else "Nothing was published."
    elif record["rows"] is None:
        text = f"Nothing is new among the {counted(record['inputs']['files'], 'file')}."
    else:
        text = "A real run would publish" if dry else "Published"
        text += f" {counted(record['rows'], 'row')}, {record['new_rows']:,} of them new."
    # What is held has its own sentences.
    is_told = status == "quarantined" and not record["accepted"]
    return f"{text} {breaches(record)}" if drift and drift["breaches"] and not is_told else text


def held(record: Record) -> str:
    if not (entries := record["held"]):
        return ""
    n_files = sum(len(own["files"]) for own in entries)
    sentences = [f"{counted(n_files, 'file')} {'is' if n_files == 1 else 'are'} held back."]
    for own in entries[:MOST_NAMED]:
        first = own["breaches"][0]
        sentences.append(_sentence(record, first | {"file": first["file"] or own["name"]}))
    if others := [file_name(record, {"file": own["name"]}) for own in entries[MOST_NAMED:]]:
        sentences.append(f"Also held: {', '.join(others[:5])}{' and more' * (len(others) > 5)}.")
    if record["status"] == "quarantined" and record["drift"]:
        found = record["drift"]["breaches"]
        sentences += [_sentence(record, own) for own in found if own["check"] == "max_age"]
    return " ".join(sentences)


def breaches(record: Record) -> str:
    drift = record["drift"]
    named = drift["breaches"][:MOST_NAMED]
    more = drift["n_breaches"] - len(named)
    sentences = [f"{counted(drift['n_breaches'], 'breach')}."]
    sentences += [_sentence(record, found) for found in named]
    if more:
        others = [name for name in drift["exceeded"] if all(name != n["column"] for n in named)]
        sentences.append(f"And {more:,} more{f', also in {some(others)}' if others else ''}.")
    return " ".join(sentences)


def _sentence(record: Record, found: Record) -> str:
    column = "" if found["column"] is None else f", column {some([found['column']])}"
    word = _WORDS[found["check"]][2]
    figures = f" ({value(found)}; {word} {limit(found)})" if word else ""
    return (
        f"In {file_name(record, found)}{column}, check {found['check']!r}: {what(found)}{figures}."
    )


def learning(record: Record) -> str | None:
    """What to say while `limits: auto` has too few files."""
    found, stage = record["learning"], record["settings"]["stages"]["drift"]
    if not found or stage["limits"] != "auto" or found["files"] >= found["needed"]:
        return None
    kind = "partitions" if stage["per"] else "files"
    return (
        f"Limits are cautious until {found['needed']} {kind} have been compared with earlier ones. "
        f"There are {found['files']}, so only gross faults are breaches."
    )


def what(found: Record) -> str:
    return _WORDS[found["check"]][0]


def value(found: Record) -> str:
    return _WORDS[found["check"]][1].format(_figure(found, "value"))


def limit(found: Record) -> str:
    if found["check"].endswith("rows"):
        side = "least" if found["value"] < found["limit"] else "most"
        return f"at {side} {_figure(found, 'limit')}"
    return _figure(found, "limit")


def limit_and_kind(found: Record) -> str:
    return f"{limit(found)} ({_limit_kind(found)})" if _WORDS[found["check"]][2] else ""


def _limit_kind(found: Record) -> str:
    if _WORDS[found["check"]][2] == "usually at least":
        return "usually at least"
    return "automatic" if found["learnt"] or found["check"] == "future" else "job file"


def _figure(found: Record, key: str) -> str:
    if found["check"].endswith(("rows", "future")):
        return f"{found[key]:,}"
    if found["check"] == "max_age":
        hours = found[key]
        return f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 3600:,.1f} seconds"
    return f"{found[key]:.3f}" if "distance" in found["check"] else percent(found[key])


def file_name(record: Record, found: Record) -> str:
    """Its path within its source folder."""
    if (name := found["file"]) is None:
        return "all files" if found["check"] in ("lost_rows", "max_age") else "all new files"
    for source in record["settings"]["sources"]:
        folder = source.partition("*")[0].rpartition("/")[0]
        for start in (f"{source.rstrip('/')}/", f"{folder}/"):
            if name.startswith(start):
                return str(name.removeprefix(start))
    return str(name)


def some(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"'{shortened(name)}'" for name in names[:most]) + more
