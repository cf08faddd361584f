"""Results as strictly valid JSON, and settings that were typed as text."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

_WORDS = {"true": True, "false": False, "none": None, "null": None, "\\t": "\t"}


def to_json(result: Any) -> str:
    """Missing values become null. Infinities, decimals and times become text."""
    return json.dumps(_plain(result), indent=1, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray | pd.Index):
        return [_plain(item) for item in value]
    if pd.isna(value):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Decimal) or (isinstance(value, float) and math.isinf(value)):
        return str(value)
    return value if isinstance(value, str | int | float) else str(value)


def typed(key: str, text: str) -> Any:
    """The value of a reader's option: true, false, null, a whole number, JSON, or else the text."""
    if key == "na_values" and not text.startswith("["):
        return text  # Files do mark missing values with NULL and -999.
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, float) and key != "row_total" else value
