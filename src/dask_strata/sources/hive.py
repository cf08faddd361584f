"""The columns that `name=value` folders give. Two spellings never become one value."""

import re
from collections.abc import Collection, Container, Sequence
from typing import Any
from urllib.parse import unquote

#: Each column's name, value and type. The type is `int`, `str` or one of Arrow's.
Hive = tuple[tuple[str, Any, Any], ...]

_NULL = "__HIVE_DEFAULT_PARTITION__"
#: Months, days and hours are padded to two digits. Longer padding is a code's.
_NUMBER = re.compile(r"0?[0-9]|-?[1-9][0-9]{0,17}")


def texts_in(relative: str) -> dict[str, str | None]:
    """What the folders of a file's path say."""
    folders = relative.split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {name: None if value == _NULL else value for name, value in pairs}


def columns_of(relatives: Sequence[str]) -> list[Hive]:
    """Those of each path, with one type for a column in all of them."""
    folders = [relative[: relative.rfind("/") + 1] for relative in relatives]
    found = {folder: texts_in(folder) for folder in dict.fromkeys(folders)}
    spellings: dict[str, set[str]] = {}
    for columns in found.values():
        for name, value in columns.items():
            spellings.setdefault(name, set()).update(() if value is None else [value])
    types = {name: _type_of(texts) for name, texts in spellings.items()}
    hives = {
        folder: tuple((n, v and types[n](v), types[n]) for n, v in own.items())
        for folder, own in found.items()
    }
    return [hives[folder] for folder in folders]


def with_numbers(hive: Hive, names: Container[str], spelt: dict[tuple[str, int], str]) -> Hive:
    """With numbers for the text of these keys, or a `ValueError`. `spelt` remembers spellings."""

    def number(name: str, text: str | None) -> int | None:
        if text is None:
            return None
        if not _NUMBER.fullmatch(text) or spelt.setdefault((name, int(text)), text) != text:
            raise ValueError(f"{name}={text}")
        return int(text)

    return tuple(
        (name, number(name, value), int) if kind is str and name in names else (name, value, kind)
        for name, value, kind in hive
    )


def _type_of(texts: Collection[str]) -> type:
    are_numbers = all(map(_NUMBER.fullmatch, texts)) and len(set(map(int, texts))) == len(texts)
    return int if are_numbers else str
