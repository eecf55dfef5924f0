"""What a store holds, and the checks of all that is read from one. docs/store-format.md specifies it.

Stores outlive releases, so any change here needs a new FORMAT.
"""

import hashlib
import json
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from changeover.errors import ChangeoverError, UnsupportedError, VerificationError
from changeover.layout.boxes import Box, counts, show, volume
from changeover.layout.records import Spec, itemsize
from changeover.plan import manifest as planning
from changeover.plan.coverage import prove_used

FORMAT = 1
MAX_RECORD_BYTES = 1 << 16
MAX_LAYOUT_BYTES = 1 << 30
MAX_HEADER_BYTES = 100_000_000
MAX_TILES, MAX_TILE_ELEMENTS, MAX_STEP = 1 << 24, 1 << 21, 1 << 12
MAX_CHAIN = 1000
DTYPES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
}
"""With their names in safetensors."""

RECORDS, DATA = "versions", "data"
RECORD_NAME = re.compile(r"changeover-([0-9]{12})\.json(\.[0-9a-f]{16}\.tmp)?")
DATA_NAME = re.compile(
    r"([0-9]{12})-[0-9a-f]{16}/(layout\.json\.z|index\.bin|full-[0-9]+\.safetensors|delta-[0-9]+\.bin)"
)
Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Sequenced = Annotated[int, Meta(ge=1, lt=10**12)]
Natural = Annotated[int, Meta(ge=0, lt=1 << 62)]
T = TypeVar("T")


class Blob(msgspec.Struct, frozen=True):
    bytes: Annotated[int, Meta(ge=1, le=MAX_LAYOUT_BYTES)]
    sha256: Sha256

    @classmethod
    def of(cls, data: Any) -> "Blob":
        return cls(len(data), hashlib.sha256(data).hexdigest())


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The manifest of one version. It is written last, so the version exists exactly when it does."""

    sequence: Sequenced
    """Its place in the order of publication. Versions are the caller's, and may repeat."""
    id: Id
    version: Natural
    publisher: Id
    time: Annotated[float, Meta(ge=0, lt=1e11)]
    base: Sequenced
    base_id: Id
    """Of the last full version, which may be this one."""
    parent: Id | None
    """The version before, if this one has a delta from it."""
    layout: Blob
    index: Blob
    full_bytes: Natural
    """The size of the weights, whether or not this version holds them."""
    delta_bytes: Natural

    @property
    def full(self) -> bool:
        return self.base == self.sequence

    @property
    def folder(self) -> str:
        return folder_of(self.sequence, self.id)


class _Envelope(msgspec.Struct):
    format: int
    sha256: str = ""
    manifest: msgspec.Raw = msgspec.Raw()


class Tensor(msgspec.Struct, frozen=True):
    name: Annotated[str, Meta(max_length=1024)]
    shape: Annotated[tuple[Natural, ...], Meta(max_length=planning.MAX_DIMENSIONS)]
    dtype: str
    trained: str
    """The trainer's dtype. If it is another, the values have been rounded."""
    alias_of: str | None = None


class Tile(msgspec.Struct, frozen=True, array_like=True, gc=False):
    tensor: Natural
    box: tuple[tuple[Natural, Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1, le=MAX_STEP)]], ...]


class Contents(msgspec.Struct, frozen=True, dict=True):
    """A store's layout: its tensors, and the tiles that they are cut into, file by file."""

    tensors: Annotated[list[Tensor], Meta(max_length=planning.MAX_TENSORS)]
    tiles: Annotated[list[Tile], Meta(max_length=MAX_TILES)]
    files: Annotated[list[Annotated[int, Meta(ge=1, le=MAX_TILES)]], Meta(max_length=MAX_TILES)]
    """How many tiles each has."""
    documents: dict[str, str] = {}
    """By name, the text of config.json and its like."""

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each tile's bytes."""
        units = [itemsize(tensor.dtype) for tensor in self.tensors]
        return np.array([volume(tile.box) * units[tile.tensor] for tile in self.tiles], dtype=np.int64)

    @cached_property
    def tiles_of(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for number, tile in enumerate(self.tiles):
            found[self.tensors[tile.tensor].name].append(number)
        return dict(found)

    @cached_property
    def file_of(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.files)), self.files)

    @cached_property
    def manifest(self) -> planning.Manifest:
        """As the trainer has them. Its boxes are the tiles, which no rank holds."""
        specs = {tensor.name: Spec(tensor.shape, tensor.trained) for tensor in self.tensors}
        holders: dict[str, dict[Box, list[Any]]] = defaultdict(dict)
        for tile in self.tiles:
            if tile.tensor < len(self.tensors):
                holders[self.tensors[tile.tensor].name][tile.box] = []
        aliases = {t.name: t.alias_of for t in self.tensors if t.alias_of is not None}
        return planning.Manifest(specs, dict(holders), aliases)

    def offsets(self, lengths: np.ndarray) -> np.ndarray:
        """Where each tile's entry starts among those of its file."""
        starts = np.cumsum(lengths) - lengths
        return starts - starts[np.cumsum([0, *self.files])[self.file_of]]


class Index(NamedTuple):
    sums: np.ndarray
    """Each tile's checksum."""
    lengths: np.ndarray
    """Of each tile's entry in the delta: 0 if unchanged, its own size if whole, else a patch's."""
    headers: np.ndarray
    """Where each full file's values start."""

    def encode(self) -> bytes:
        return b"".join(np.asarray(part, kind).tobytes() for part, kind in zip(self, _INDEX, strict=True))


_INDEX = "<u8", "<u4", "<u4"
DOCUMENTS = "config.json", "generation_config.json"


@dataclass(frozen=True)
class Place:
    """An object, for errors."""

    store: object
    path: str

    def damaged(self, why: object) -> VerificationError:
        return VerificationError(
            f"{self.path} in {self.store} is damaged: {why!s:.300}. The next full version won't need it, and "
            "a new Sender starts with one"
        )


def record_path(sequence: int) -> str:
    return f"{RECORDS}/changeover-{sequence:012}.json"


def folder_of(sequence: int, id_: str) -> str:
    return f"{DATA}/{sequence:012}-{id_}"


def layout_path(record: Record) -> str:
    return f"{folder_of(record.base, record.base_id)}/layout.json.z"


def index_path(record: Record) -> str:
    return f"{record.folder}/index.bin"


def file_path(folder: str, number: int, *, full: bool) -> str:
    return f"{folder}/full-{number:05}.safetensors" if full else f"{folder}/delta-{number:05}.bin"


def encode_record(record: Record) -> bytes:
    body = msgspec.json.encode(record)
    return msgspec.json.encode(_Envelope(FORMAT, Blob.of(body).sha256, msgspec.Raw(body))) + b"\n"


def decode_record(data: bytes, sequence: int, place: Place) -> Record:
    if len(data) > MAX_RECORD_BYTES:
        raise place.damaged(f"it is over the limit of {MAX_RECORD_BYTES >> 10} KiB")
    envelope = _parse(data, _Envelope, place)
    if envelope.format != FORMAT:
        raise UnsupportedError(
            f"{place.path} in {place.store} has format {envelope.format!s:.20}, and this release of "
            f"changeover reads format {FORMAT}; install the trainer's release"
        )
    if Blob.of(envelope.manifest).sha256 != envelope.sha256:
        raise place.damaged("its SHA-256 is wrong")
    record = _parse(envelope.manifest, Record, place)
    linked = record.base_id == record.id if record.full else record.parent is not None
    if record.sequence != sequence or not 0 <= sequence - record.base < MAX_CHAIN or not linked:
        raise place.damaged("its place among the versions makes no sense")
    return record


def encode_contents(contents: Contents) -> bytes:
    planning.check_count("tiles to store", len(contents.tiles), MAX_TILES)
    data = zlib.compress(msgspec.json.encode(contents))
    decode_contents(data, Blob.of(data), Place("this process", "the trainer's layout"))
    return data


def decode_contents(data: bytes, blob: Blob, place: Place) -> Contents:
    _match(data, blob, place)
    try:
        text = zlib.decompressobj().decompress(data, MAX_LAYOUT_BYTES + 1)
    except zlib.error as error:
        raise place.damaged(error) from None
    if len(text) > MAX_LAYOUT_BYTES:
        raise place.damaged(f"it unpacks to over {MAX_LAYOUT_BYTES >> 30} GiB")
    contents = _parse(text, Contents, place)
    try:
        _check(contents)
    except (ChangeoverError, ValueError) as error:
        raise place.damaged(str(error).partition(";")[0]) from None
    return contents


def decode_index(data: bytes, record: Record, contents: Contents, place: Place) -> Index:
    _match(data, record.index, place)
    tiles = len(contents.tiles)
    if len(data) != index_bytes(contents):
        raise place.damaged("its length doesn't suit the layout")
    parts = data[: 8 * tiles], data[8 * tiles : 12 * tiles], data[12 * tiles :]
    sums, lengths, headers = (np.frombuffer(part, kind) for part, kind in zip(parts, _INDEX, strict=True))
    if (lengths > contents.sizes).any() or (headers > MAX_HEADER_BYTES).any():
        raise place.damaged("it has an entry that is too long")
    return Index(sums, lengths.astype(np.int64), headers.astype(np.int64))


def index_bytes(contents: Contents) -> int:
    return 12 * len(contents.tiles) + 4 * len(contents.files)


def safetensors_header(entries: Sequence[tuple[str, Box, str]]) -> bytes:
    """For tiles, each as (tensor, box, dtype), whose values follow in this order."""
    header, start = dict[str, object](), 0
    for name, box, dtype in entries:
        end = start + volume(box) * itemsize(dtype)
        header[name + show(box)] = {
            "dtype": DTYPES[dtype],
            "shape": counts(box),
            "data_offsets": [start, end],
        }
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text


def _parse(data: bytes | msgspec.Raw, kind: type[T], place: Place) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise place.damaged(repr(str(error))) from None


def _match(data: bytes, blob: Blob, place: Place) -> None:
    if Blob.of(data) != blob:
        raise place.damaged("it is truncated" if len(data) < blob.bytes else "its SHA-256 is wrong")


def _check(contents: Contents) -> None:
    tensors, manifest = contents.tensors, contents.manifest
    named = {tensor.name: tensor for tensor in tensors}
    if len(named) < len(tensors) or not all(name.isprintable() for name in named):
        raise ValueError("its tensors' names repeat, or aren't printable")
    if sum(contents.files) != len(contents.tiles) or not contents.documents.keys() <= set(DOCUMENTS):
        raise ValueError("its list of files is wrong")
    for tensor in tensors:
        if not {tensor.dtype, tensor.trained} <= DTYPES.keys():
            raise ValueError(f"{tensor.name} has an unknown dtype")
        first = tensor if tensor.alias_of is None else named.get(tensor.alias_of)
        if first != msgspec.structs.replace(tensor, name=first.name if first else "", alias_of=None):
            raise ValueError(f"{tensor.name} is tied to no tensor like it")
    boxes: dict[str, list[Box]] = defaultdict(list)
    for tile in contents.tiles:
        if tile.tensor >= len(tensors) or tensors[tile.tensor].alias_of is not None:
            raise ValueError("a tile belongs to no tensor")
        if len(tile.box) > planning.MAX_DIMENSIONS or volume(tile.box) > MAX_TILE_ELEMENTS:
            raise ValueError(f"a tile has over {MAX_TILE_ELEMENTS:,} elements")
        boxes[tensors[tile.tensor].name].append(tile.box)
    manifest.check()
    try:
        for name, spec in manifest.tensors.items():
            if name not in manifest.aliases and sum(map(volume, boxes[name])) != np.prod(spec.shape):
                raise ChangeoverError(tensors=[name])
        prove_used(manifest, [boxes])
    except ChangeoverError as error:
        raise ValueError(f"the tiles of {error.tensors[0]} don't hold each of its elements once") from None
