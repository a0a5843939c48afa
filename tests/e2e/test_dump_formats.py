"""The csv and perfetto formats, and the stored sample of format version 1 in every format."""

import csv
import io
from collections import Counter, defaultdict
from pathlib import Path

import msgpack
import pytest
from dumps import (
    SAMPLE_V1,
    Record,
    dump,
    make_trace,
    page_data,
    read_records,
    spoiled_records,
    strict_json,
    write_records,
)

SAMPLE_COUNTS = {"request": 12, "step": 44, "wave": 2, "sync": 2, "decision": 2}


@pytest.fixture(scope="module")
def trace(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Long enough to be dumped in several pieces."""
    return make_trace(tmp_path_factory.mktemp("trace"), "--hostile on --starts 2 --decision-every 10 --kv-tokens 60000")


def table(path: Path, *filters: str) -> list[dict[str, str]]:
    header, *rows = csv.reader(io.StringIO(dump(path, "csv", *filters).decode(), newline=""), strict=True)
    assert len(set(header)) == len(header)
    return [dict(zip(header, row, strict=True)) for row in rows]


def flatten(record: Record) -> Record:
    flat = {key: value for key, value in record.items() if not isinstance(value, dict)}
    for key in record.keys() - flat.keys():
        flat |= {f"{key}.{inner}": value for inner, value in record[key].items()}
    return flat


def timeline(path: Path) -> tuple[list[Record], list[Record]]:
    """Slices and other events, read as a viewer does: sorted by time, with async events nested by process and id."""
    events = strict_json(dump(path, "perfetto"))["traceEvents"]
    tracks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    stacks: dict[tuple[int, str, str], list[Record]] = defaultdict(list)
    slices, others = [], []
    for event in sorted((event for event in events if event["ph"] != "M"), key=lambda event: event["ts"]):
        event["track"] = tracks[event["pid"]]
        assert isinstance(event["ts"], int) and event["ts"] >= 0 and event["name"]
        if event["ph"] not in "be":
            others.append(event)
            continue
        stack = stacks[event["pid"], event["cat"], event["id2"]["local"]]
        if event["ph"] == "b":
            stack.append(event)
        else:
            assert stack[-1]["name"] == event["name"]
            slices.append({**stack.pop(), "end": event["ts"], "depth": len(stack)})
    assert not any(stacks.values())
    return slices, others


def micros(time: float) -> int:
    return int(time * 1e6 + 0.5)


@pytest.mark.parametrize("kind", SAMPLE_COUNTS)
def test_csv_has_a_column_for_each_field_and_no_other(trace: Path, kind: str) -> None:
    fields = {field for record in read_records(trace, kind) for field in flatten(record)}
    if kind == "step":  # only the plugin's records have these
        fields |= {"exact", "step", "seconds", "preempted", "finished", "slots", "kv_tokens"}
        fields |= {f"{phase}_{what}" for phase in ("prefill", "decode") for what in ("requests", "tokens", "context")}
        fields.add("evaluation_waves")  # Only steps during an evaluation have this.
    assert set(table(trace, "--kind", kind)[0]) == fields | {"model", "other"}, "edit `columns` in trace/export/csv.c"


def test_csv_holds_the_same_values_as_jsonl(trace: Path) -> None:
    records = [flatten(strict_json(line)) for line in dump(trace, "jsonl").splitlines()]
    assert len(records) > 5000
    for row, record in zip(table(trace), records, strict=True):
        cells = {
            key: cell.removeprefix("'") if isinstance(record.get(key), str) else strict_json(cell)
            for key, cell in row.items()
            if cell
        }
        assert cells == {key: value for key, value in record.items() if value is not None}


def test_csv_keeps_formulas_as_text(tmp_path: Path) -> None:
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1", "'quoted"]
    plain = ["a=1", "a;=1", 'a,"b"\r\nc', "\u6ce2"]
    path = write_records(tmp_path, [{"kind": "request", "group": name, "serial": -1} for name in risky + plain])
    rows = table(path)
    assert [row["group"] for row in rows] == [f"'{name}" for name in risky] + plain
    assert {row["serial"] for row in rows} == {"-1"}
    assert b',"a;=1",' in dump(path, "csv")


def test_csv_repairs_broken_text_and_keeps_what_it_does_not_know(tmp_path: Path) -> None:
    record = {"kind": "newer", "wave": "a\udcffb", "group": "a\0b", "new": [1], "straggler": {"serial": 4, "age": 2}}
    (row,) = table(write_records(tmp_path, [record]))
    assert (row["kind"], row["wave"], row["group"], row["straggler.serial"]) == ("newer", r"a\xffb", r"a\x00b", "4")
    assert strict_json(row["other"]) == {"new": [1], "straggler.age": 2}


def test_an_empty_store_gives_valid_files(tmp_path: Path) -> None:
    path = write_records(tmp_path, [])
    assert dump(path, "csv").startswith(b"format,kind,time,") and dump(path, "csv").endswith(b",other\r\n")
    assert table(path) == []
    assert timeline(path) == ([], [])


def test_perfetto_has_each_placement_on_its_replica(trace: Path) -> None:
    requests = read_records(trace, "request")
    expected = Counter(
        (call["replica"], micros(call["sent"]), micros(call["ended"]), request["group"], call["output_tokens"])
        for request in requests
        for call in request["placements"]
    )
    assert expected.total() > len(requests)
    slices = [one for one in timeline(trace)[0] if one["cat"] == "request"]
    assert expected == Counter(
        (one["track"], one["ts"], one["end"], one["args"]["group"], one["args"]["output_tokens"]) for one in slices
    )


def test_perfetto_counters_follow_the_steps(tmp_path: Path) -> None:
    step = {"kind": "step", "replica": "a", "running": 3, "waiting": 0, "context_sum": 90, "kv_usage": 0.5}
    steps = [
        {**step, "time": 1, "held": 7},
        {**step, "time": 2, "context_sum": 95},
        {**step, "time": 3, "context_sum": 95, "running": 2, "measured": ["running"]},
    ]
    _, counters = timeline(write_records(tmp_path, steps))
    assert [(event["ts"], event["track"], event["name"], event["args"]) for event in counters] == [
        (1_000_000, "a", "estimated running", {"requests": 3}),
        (1_000_000, "a", "estimated waiting", {"requests": 0}),
        (1_000_000, "a", "estimated context", {"tokens": 90}),
        (1_000_000, "a", "estimated KV", {"percent": 50}),
        (1_000_000, "Waves", "held", {"requests": 7}),
        (2_000_000, "a", "estimated context", {"tokens": 95}),
        (3_000_000, "a", "running", {"requests": 2}),
    ]


def test_replicas_past_the_limit_share_a_track(tmp_path: Path) -> None:
    steps = [{"kind": "step", "time": 1, "replica": f"r{n}", "running": n} for n in range(5000)]
    path = write_records(tmp_path, steps)
    assert Counter(event["track"] for event in timeline(path)[1]).most_common(1) == [("(all others)", 904)]
    assert page_data(dump(path, "html"))["replicas"][-2:] == ["r1023", "(all others)"]


def test_missing_and_wrongly_typed_fields_spoil_no_format(tmp_path: Path) -> None:
    records = spoiled_records()
    path = write_records(tmp_path, records)
    assert len(table(path)) == len(records)
    assert {one["cat"] for one in timeline(path)[0]} == {"request", "wave", "sync"}
    assert page_data(dump(path, "html"))["records"] == len(records)


@pytest.mark.parametrize("form", ["jsonl", "msgpack"])
def test_sample_v1_as_records(form: str) -> None:
    output = dump(SAMPLE_V1, form)
    records = list(map(strict_json, output.splitlines()) if form == "jsonl" else msgpack.Unpacker(io.BytesIO(output)))
    assert Counter(record["kind"] for record in records) == SAMPLE_COUNTS
    last = {record["kind"]: record for record in records}
    assert [last["request"][key] for key in ("id", "output_tokens", "predicted_tokens")] == ["req-7", 6428, 3553]
    assert last["step"]["generated_tokens"] == 23926
    assert last["wave"]["wall_seconds"] == pytest.approx(45.134805)
    assert last["sync"]["phases"][1]["name"] == "verify"
    assert last["decision"]["candidates"][1]["expected_tokens"] == 7684


def test_sample_v1_as_csv() -> None:
    rows = table(SAMPLE_V1)
    assert Counter(row["kind"] for row in rows) == SAMPLE_COUNTS
    assert not any(row["other"] for row in rows)
    keys = ("wave", "wall_seconds", "bound_by", "straggler.replica")
    assert [rows[-1][key] for key in keys] == ["step-1", "45.134805", "work", "http://engine-1"]


def test_sample_v1_as_perfetto() -> None:
    slices, others = timeline(SAMPLE_V1)
    assert Counter(one["cat"] for one in slices if one["depth"] == 0) == {"request": 12, "wave": 2, "sync": 2}
    assert [event["args"]["serial"] for event in others if event["name"] == "decision"] == [5, 10]
    assert [(one["track"], one["name"], one["ts"], one["end"]) for one in slices if one["depth"]][-3:] == [
        ("Waves", "step-1", 1767225635079012, 1767225680213817),
        ("Syncs", "transfer", 1767225691000000, 1767225694541246),
        ("Syncs", "verify", 1767225694541246, 1767225694741246),
    ]


def test_sample_v1_as_html() -> None:
    data = page_data(dump(SAMPLE_V1, "html"))
    assert data["records"] == 62
    assert [(wave["name"], len(wave["rows"])) for wave in data["waves"]] == [("step-0", 6), ("step-1", 6)]
    assert data["waves"][1]["output_tokens"] == data["waves"][1]["summary"]["output_tokens"] == 26717
    assert [sync["version"] for sync in data["syncs"]] == ["1", "2"]
