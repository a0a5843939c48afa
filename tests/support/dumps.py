"""Makes trace files and runs `tailgate trace` on them, for the tests of the dump formats and the report."""

import json
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgpack
from harness import BUILD

Record = dict[str, Any]

SAMPLE_V1 = Path(__file__).parent.parent / "fixtures" / "traces-v1.msgpack"
ODD_VALUES: list[Any] = [None, "=text", -1, 0, 1e300, float("nan"), True, b"\xff", [], [None, 1, {}], {}, {"a": [1]}]


def make_trace(folder: Path, options: str = "") -> Path:
    path = folder / "made.msgpack"
    subprocess.run([BUILD / "tests" / "make_trace", "--output", path, *options.split()], check=True)
    return path


def write_records(folder: Path, records: Iterable[Record]) -> Path:
    path = folder / "written.msgpack"
    packer = msgpack.Packer(unicode_errors="surrogateescape")
    path.write_bytes(b"".join(packer.pack({"format": 1, **record}) for record in records))
    return path


def read_records(path: Path, kind: str | None = None) -> list[Record]:
    with path.open("rb") as file:
        return [record for record in msgpack.Unpacker(file) if kind in (None, record["kind"])]


def dump(path: Path, form: str, *filters: str) -> bytes:
    command = [str(BUILD / "tailgate"), "trace", "--input", str(path), "--format", form, *filters]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def strict_json(text: str | bytes) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def page_data(page: bytes) -> Any:
    return strict_json(page.partition(b'type="application/json">')[2].partition(b"</script")[0])


def spoiled(value: Any) -> Iterator[Any]:
    """Copies of a map or list, each with one member, at any depth, left out or replaced by an odd value."""
    if isinstance(value, list) and value:
        yield from ([first, *value[1:]] for first in [*ODD_VALUES, *spoiled(value[0])])
    elif isinstance(value, dict):
        for key in [key for key in value if key != "format"]:
            yield {name: member for name, member in value.items() if name != key}
            yield from ({**value, key: odd} for odd in [*ODD_VALUES, *spoiled(value[key])])


def spoiled_records() -> list[Record]:
    one_of_each = {record["kind"]: record for record in read_records(SAMPLE_V1)}
    records = [copy for record in one_of_each.values() for copy in spoiled(record)]
    for serial, record in enumerate(records):  # or a dump would take the wave records for revisions of one wave
        if record.get("kind") == "wave":
            record |= {"wave_serial": serial} if record.get("wave_serial") == 2 else {"instance": str(serial)}
    return records
