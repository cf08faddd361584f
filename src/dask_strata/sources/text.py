"""From a text file to stretches of whole lines.

Offsets count the bytes of the file once it is decompressed and in UTF-8.
"""

import io
import pkgutil
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import repeat, takewhile
from typing import Any

import pyarrow as pa
from fsspec.utils import infer_compression

from dask_strata.errors import InvalidValueError, listing
from dask_strata.sources.copies import copy_of
from dask_strata.sources.files import File
from dask_strata.sources.kinds import may_be_data
from dask_strata.urls import without_query

CHUNK, _SMALLEST_CHUNK = 2**20, 2**16
LONGEST_RECORD = 64 * 2**20
_BEFORE_A_LINE = re.compile(rb"[\r\n](?=[^\r\n])")
#: By name, since Python may be built without them.
_DECODERS = {"bz2": "bz2:BZ2Decompressor"} | dict.fromkeys(("xz", "lzma"), "lzma:LZMADecompressor")


@dataclass(frozen=True)
class TextOptions:
    encoding: str = "utf-8"
    compression: str | None = "infer"


def is_seekable(file: File, options: TextOptions) -> bool:
    return options.encoding == "utf-8" and _compression(file, options) is None


def _compression(file: File, options: TextOptions) -> str | None:
    if options.compression != "infer":
        return options.compression
    name = re.sub(r"\.gzip$", ".gz", without_query(file.path).lower())
    return "zstd" if name.endswith((".zst", ".zstd")) else infer_compression(name)


@contextmanager
def _opened(file: File, options: TextOptions) -> Iterator[Any]:
    compression = _compression(file, options)
    # Python has no zstd of its own before 3.14, and fsspec reads only the first file of a zip.
    by_fsspec = None if compression in ("zstd", "zip", *_DECODERS) else compression
    with ExitStack() as stack:
        stream = stack.enter_context(file.fs.open(file.path, compression=by_fsspec))
        if compression == "zstd":
            stream = stack.enter_context(pa.CompressedInputStream(stream, "zstd"))
        elif compression in _DECODERS:
            stream = io.BufferedReader(_Joined(stream, _DECODERS[compression]))
        elif compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            stream = stack.enter_context(archive.open(_only_member(file, archive)))
        if options.encoding != "utf-8":
            stream = pa.transcoding_input_stream(
                pa.PythonFile(stream, "r"), options.encoding, "utf-8"
            )
        yield stream


class _Joined(io.RawIOBase):
    """Compressed streams that lie end to end, as pbzip2 writes them, with any zeros between.

    Python's own readers take a later stream that is damaged for the end of the file.
    """

    def __init__(self, stream: Any, decoder: str) -> None:
        self._read, self._new = stream.read, pkgutil.resolve_name(decoder)
        self._decoder: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text:
            data = self._decoder.unused_data if self._decoder else b""
            if not self._decoder or self._decoder.eof:
                while not (data := data.lstrip(b"\0") if self._decoder else data):
                    if not (data := self._read(_SMALLEST_CHUNK)):
                        return 0
                self._decoder = self._new()
            elif self._decoder.needs_input and not (data := self._read(_SMALLEST_CHUNK)):
                raise EOFError("It ends inside a compressed stream")
            text = self._decoder.decompress(data, len(buffer))
        buffer[: len(text)] = text
        return len(text)


def _only_member(file: File, archive: zipfile.ZipFile) -> str:
    names = [item.filename for item in archive.infolist() if not item.is_dir()]
    tables = names if len(names) == 1 else list(filter(may_be_data, names))
    if len(tables) != 1:
        raise InvalidValueError(
            f"{file.name} must hold one table, but it holds {listing(names) or 'nothing'}. "
            f"Unpack it, or choose its files with a URL such as 'zip://*.csv::{file.name}'."
        )
    return tables[0]


def chunks(file: File, options: TextOptions, start: int, sizes: Iterable[int]) -> Iterator[bytes]:
    """The text from `start` on in parts of these sizes, as far as it goes."""
    with _opened(file, options) as stream:
        if is_seekable(file, options):
            stream.seek(start)
        else:
            for left in range(start, 0, -CHUNK):
                stream.read(min(left, CHUNK))
        yield from takewhile(bool, map(stream.read, sizes))


def copied_chunks(
    file: File, options: TextOptions, start: int, sizes: Iterable[int]
) -> Iterator[bytes]:
    """As `chunks`, from this process's copy of the text."""
    settings = (options.compression, options.encoding)
    copy = copy_of(file, settings, enumerate(chunks(file, options, 0, repeat(CHUNK))))
    for size in sizes:
        parts = range(start // CHUNK, (start + size) // CHUNK + 1)
        yield b"".join(data for part in parts for data in copy.read(part))[start % CHUNK :][:size]
        start += size


def stretches(
    file: File, options: TextOptions, start: int, size: int, too_long: Callable[[int], Exception]
) -> Iterator[bytes]:
    """The text from `start` on, in lines of `size` bytes or a few more, less its last line ends.

    `too_long` gives the error for the offset of a line of over `LONGEST_RECORD` bytes.
    """
    held: list[Any] = []
    try:
        for chunk in chunks(file, options, start, repeat(min(max(size, _SMALLEST_CHUNK), CHUNK))):
            rest, n_held = memoryview(chunk), sum(map(len, held))
            while found := _BEFORE_A_LINE.search(rest, max(size - n_held - 1, 0)):
                yield _as_utf8(data := b"".join([*held, rest[: found.end()]]))
                start, rest, held, n_held = start + len(data), rest[found.end() :], [], 0
            held.append(rest)
            if n_held + len(rest) > size + LONGEST_RECORD:
                raise too_long(start + b"".join(held).rfind(b"\n", 0, size) + 1)
        if last := b"".join(held).rstrip(b"\r\n"):
            yield _as_utf8(last)
    except UnicodeError as error:
        cause = str(error)
        if options.encoding == "utf-8" and isinstance(error, UnicodeDecodeError):
            cause = f"{error.reason} in {line_at(file, options, start + error.start)}"
        raise not_decodable(file, options, cause) from None


def _as_utf8(data: bytes) -> bytes:
    if not data.isascii():
        data.decode()
    return data


def line_at(file: File, options: TextOptions, offset: int) -> str:
    """The number of the line at `offset`, and the text there. Only a refusal pays for counting."""
    feeds = returns = 0
    shown = b""
    for chunk in chunks(file, options, 0, repeat(_SMALLEST_CHUNK)):
        feeds += chunk.count(b"\n", 0, offset)
        returns += chunk.count(b"\r", 0, offset)
        shown, offset = shown + chunk[offset : offset + 80], max(offset - len(chunk), 0)
        if len(shown) >= 80:
            break
    shown = re.split(rb"[\r\n]", shown[:80])[0]
    return f"line {max(feeds, returns) + 1:,}, starting {shown.decode(errors='replace')!r}"


def not_decodable(file: File, options: TextOptions, cause: str) -> InvalidValueError:
    return InvalidValueError(
        f"{file.name} is not {options.encoding.upper()} text ({cause}). Set encoding, such as "
        "encoding='cp1252' or 'utf-16', or else format or compression."
    )
