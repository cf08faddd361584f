"""Settings files: YAML checked against a model, with one message that names each wrong key.

YAML's own guesses are off. A value is text until its setting gives it a type, so a column may be
called `no`, `007` or `2024-01-01`.
"""

import difflib
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from dask_strata.errors import FileAccessError, InvalidValueError, MissingFileError, listing

MOST_BYTES = 16 * 2**20
MOST_VALUES = 1_000_000
MOST_PROBLEMS = 5

#: A list of text, for which one item alone will do.
Texts = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Section(BaseModel):
    """A mapping of settings. A key with no value, or with null, has its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        known = list(cls.model_fields)
        for key, value in given.items():
            if key not in known:
                close = difflib.get_close_matches(str(key).lower(), known, 1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Use {listing(known, 30)}."
                raise ValueError(f"There is no setting {key!r}. {hint}")
            for item in value if isinstance(value, list) else [value]:
                # Encoding also refuses half of a surrogate pair, which no path can hold.
                raw = item.encode(errors="surrogateescape") if isinstance(item, str) else item
                if isinstance(raw, bytes) and b"\0" in raw:
                    raise ValueError(
                        f"{key} holds a NUL character. In double quotes, \\0 stands for one."
                    )
        return {key: value for key, value in given.items() if value not in (None, "null")}


S = TypeVar("S", bound=Section)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: yaml.SafeLoader.yaml_implicit_resolvers[first] for first in ("", "~", "<")
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _check_nodes(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            # PyYAML lets these out for a value that does not suit its tag, as in `!!int abc`.
            raise _refusal(f"the value is no !!{node.tag.rpartition(':')[2]}", node) from None


def _refusal(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _check_nodes(root: yaml.Node) -> None:
    """Refuse a key given twice, of which YAML keeps the last, and aliases that expand for ever."""
    nodes, characters = [root], 0
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            seen: set[str] = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _refusal("a key must be text, not a list or a mapping", key)
                if key.value in seen:
                    raise _refusal(f"{key.value!r} is given twice", key)
                seen.add(key.value)
                nodes += [key, value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif (characters := characters + len(node.value)) > MOST_BYTES:
            raise yaml.YAMLError(f"its aliases make it larger than {MOST_BYTES >> 20} MiB")
        if len(nodes) > MOST_VALUES:
            raise yaml.YAMLError(f"it holds more than {MOST_VALUES:,} values")


def read_settings(path: Path, model: type[S]) -> S:
    return checked_settings(_parsed(path), model, str(path), is_text=True)


def checked_settings(given: Any, model: type[S], where: str, *, is_text: bool = False) -> S:
    """`is_text` tells the model's validators that the values have yet to get their types."""
    try:
        return model.model_validate(given, context={"is_text": is_text})
    except ValidationError as error:
        problems = " ".join(_problem(found) for found in error.errors()[:MOST_PROBLEMS])
        raise InvalidValueError(f"{where}: {problems}") from None


def _parsed(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise MissingFileError(f"There is no file {path}.") from None
    except OSError as error:
        raise FileAccessError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise InvalidValueError(f"{path} is larger than the {MOST_BYTES >> 20} MiB allowed.")
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        problem = f"{error.problem}.{_unseen(data, str(error.problem))}"
        raise InvalidValueError(f"{path}{line} is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidValueError(f"{path} is not UTF-8 text: {error.reason}.") from None
    except yaml.YAMLError as error:
        raise InvalidValueError(f"{path} cannot be read: {error}.") from None
    except RecursionError:
        raise InvalidValueError(f"{path} is nested too deeply.") from None


def _unseen(data: bytes, problem: str) -> str:
    """A cause that an editor does not show."""
    if "'\\t'" in problem:
        return " Indent with spaces, not tabs."
    before, found, _ = data.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" Line {line} has a no-break space: make it a plain one." if found else ""


def _problem(found: Any) -> str:
    where = ".".join(str(part) for part in found["loc"] if not str(part).startswith("<"))
    if found["type"] == "missing":
        return f"{where} is required."
    if found["type"] == "value_error":
        return f"{where}: {found['ctx']['error']}" if where else str(found["ctx"]["error"])
    wanted = found["msg"].removeprefix("Input ").partition(", unable to")[0]
    if found["type"] in ("model_type", "dict_type"):
        wanted = "should be lines of `key: value`"
    return f"{where or 'The file'} {wanted}, not {found['input']!r:.80}."
