"""`tailgate sim`, as a user runs it."""

import json
import random

import pytest
from simulator import save, sim, table

HEADER = "wave,group,sample,prompt_tokens,output_tokens"
PLAIN = f"{HEADER}\n0,a,0,1500,1234\n0,a,1,1500,80\n0,b,0,90,12000\n1,a,0,1500,700\n"
UNEVEN = "3xqwen3-8b,qwen3-8b:slowdown=2"


def modes(path, *flags):
    """The rows by mode, with drain without look-ahead as `baseline`."""
    done = sim(path, "--table", "jsonl", "--orders", "1", *flags)
    assert done.returncode == 0, done.stderr
    return {row["mode"] if row["look_ahead"] else "baseline": row for row in map(json.loads, done.stdout.splitlines())}


@pytest.fixture
def waves(tmp_path):
    rng = random.Random(1)
    levels = [rng.lognormvariate(8, 0.7) for _ in range(32)]
    rows = [
        f"{wave},{group},{sample},200,{int(level * rng.lognormvariate(0, 0.3))}"
        for wave in range(4)
        for group, level in enumerate(levels)
        for sample in range(8)
    ]
    return save(tmp_path, "\n".join([HEADER, *rows]))


def test_a_lone_request_takes_what_the_constants_say(tmp_path):
    fleet = "qwen3-8b:step_ms=10:sequence_us=1000:context_ns=2000:prefill_us=100"
    rows = table(save(tmp_path, "prompt_tokens,output_tokens\n500,1001\n"), "--fleet", fleet, "--round-trip", "0s")
    expected = 500 * 100e-6 + 1001 * (0.011 + 2e-6 * 1000)
    assert len(rows) == 10
    assert [row["seconds"] for row in rows.values()] == pytest.approx([expected] * 10)


def test_auto_beats_the_baseline_and_nothing_beats_the_bound(waves):
    rows = table(waves, "--fleet", UNEVEN)
    assert rows["least_in_flight"]["vs_least_in_flight"] == 1
    assert rows["auto_true_lengths"]["vs_least_in_flight"] > rows["auto"]["vs_least_in_flight"] > 1.3
    assert all(row["over_bound"] >= 1 for row in rows.values())
    assert rows["auto"]["calls"] > rows["fcfs"]["calls"] == 1024
    assert table(waves, "--fleet", UNEVEN, "--policies", "auto", "--cutting", "off")["auto"]["calls"] == 1024


def test_the_text_table_names_every_row_and_says_that_it_is_simulated(tmp_path):
    text = sim("--orders=2", save(tmp_path, PLAIN)).stdout
    assert text.startswith("Simulated: 4 requests in 2 waves on 8 replicas.")
    for name in ("auto", "least_in_flight", "pinned_groups", "auto_true_lengths", "lower_bound", "predicted_lfs"):
        assert f"\n{name} " in text


def test_turns_follow_one_another(tmp_path):
    path = save(tmp_path, f"{HEADER},turn\n0,0,0,900,100,1\n0,0,0,300,100,0\n0,0,0,1500,100,2\n")
    quick, slow = (table(path, "--policies", "auto", "--tool-time", time)["auto"] for time in ("0s", "10s"))
    assert slow["seconds"] - quick["seconds"] == pytest.approx(20, abs=0.01)
    assert quick["prefilled_tokens"] == 300 + 500 + 500


@pytest.mark.parametrize("suffix", ["jsonl", "msgpack"])
def test_a_trace_gives_back_its_lengths_and_its_fleet(waves, tmp_path, suffix):
    dump = tmp_path / f"trace.{suffix}"
    flags = ("--policies", "auto,least_in_flight")
    original = table(waves, "--fleet", UNEVEN, "--report", dump, *flags)["least_in_flight"]
    assert table(dump, "--fleet", UNEVEN, *flags)["least_in_flight"] == original
    assert table(dump, *flags)["least_in_flight"]["seconds"] == pytest.approx(original["seconds"], rel=0.05)


def test_a_dump_that_powershell_redirected_reads_the_same(tmp_path):
    dump = tmp_path / "trace.jsonl"
    table(save(tmp_path, PLAIN), "--policies", "auto", "--report", dump)
    assert table(save(tmp_path, dump.read_text().replace("\n", "\r\n").encode("utf-16"), "wide.jsonl")) == table(dump)


def test_the_wave_record_reports_calibration(waves, tmp_path):
    table(waves, "--policies", "auto", "--report", tmp_path / "trace.jsonl")
    records = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    last = [record for record in records if record["kind"] == "wave"][-1]
    assert [point["quantile"] for point in last["calibration"]] == [0.5, 0.9, 0.99]
    assert [point["within"] for point in last["calibration"]] == pytest.approx([0.5, 0.9, 0.99], abs=0.1)


def test_the_report_is_html(waves, tmp_path):
    table(waves, "--policies", "auto", "--report", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().lower().startswith("<!doctype html")


def test_each_mode_takes_what_the_constants_say(tmp_path):
    """A lone sample takes 1 s to prefill and 100 s to generate."""
    path = save(tmp_path, "prompt_tokens,output_tokens\n1000,10000\n")
    fleet = "qwen3-8b:step_ms=10:sequence_us=0:context_ns=0:prefill_us=1000"
    flags = ("--train-time", "30s", "--transfer-time", "4s", "--round-trip", "0s")
    rows = modes(path, "--fleet", fleet, "--modes", "drain,rolling", *flags)
    periods = {mode: 3600 / row["waves_per_hour"] for mode, row in rows.items()}
    assert periods == pytest.approx({"baseline": 101 + 30 + 4, "drain": 101 + 4, "rolling": 101 + 4})
    assert rows["baseline"]["idle_share"] == pytest.approx(34 / 135, abs=1e-4)
    assert rows["drain"]["vs_no_look_ahead"] == pytest.approx(135 / 105, abs=1e-4)
    assert [row["mean_staleness"] for row in rows.values()] == [0, 1, 1]

    # With a second replica two waves run side by side, and each is followed by a transfer and a training step.
    rolling = modes(path, "--fleet", f"2x{fleet}", "--modes", "rolling", *flags)["rolling"]
    assert 3600 / rolling["waves_per_hour"] == pytest.approx((4 + 101 + 4 + 30) / 2)


@pytest.mark.parametrize("flags", [[], ["--cutting", "chunk"], ["--cutting", "off"], ["--policies", "fcfs"]])
def test_rolling_gains_on_drain_and_mixes_no_versions(waves, flags):
    rows = modes(waves, "--fleet", "4xqwen3-8b", "--train-time", "10s", "--steps", "4", *flags)
    assert list(rows) == ["baseline", "drain", "rolling", "carry", "keep"]
    assert rows["rolling"]["vs_no_look_ahead"] > rows["drain"]["vs_no_look_ahead"] > 1
    for mode in ("drain", "rolling"):
        assert (rows[mode]["mixed_share"], rows[mode]["mean_staleness"], rows[mode]["worst_staleness"]) == (0, 1, 1)
    assert rows["keep"]["mixed_share"] > 0


def test_carry_and_keep_mix_versions_and_pay_for_their_context(waves):
    rows = modes(waves, "--train-time", "10s", "--steps", "4", "--policies", "fcfs")
    for mode in ("carry", "keep"):
        assert 0 < rows[mode]["mixed_share"] < 1
        assert 0 < rows[mode]["mean_staleness"] < rows[mode]["worst_staleness"] == 1
        assert rows[mode]["prefilled_tokens_per_sample"] > 2 * rows["drain"]["prefilled_tokens_per_sample"]


def test_staleness_follows_the_look_ahead(tmp_path):
    rows = modes(save(tmp_path, PLAIN), "--look-ahead", "3")
    assert [(row["look_ahead"], row["worst_staleness"]) for row in rows.values()] == [(0, 0)] + [(3, 3)] * 4


def test_a_conversation_spans_versions_even_under_drain(tmp_path):
    path = save(tmp_path, f"{HEADER},turn\n0,0,0,300,5000,0\n0,0,0,6000,5000,1\n")
    rows = modes(path, "--modes", "drain", "--train-time", "1s")
    assert rows["drain"]["mixed_share"] > rows["baseline"]["mixed_share"] == 0


def test_the_table_of_modes_states_its_trainer(tmp_path):
    path = save(tmp_path, PLAIN)
    lines = sim(path, "--modes", "rolling").stdout.splitlines()
    assert lines[0] == "Simulated: 12 steps on 8 replicas under auto. Training takes 60 s, and a transfer 5 s."
    assert [line.split()[:2] for line in lines[2:6]] == [["mode", "ahead"], ["drain", "0"], ["rolling", "1"], []]
    for flags, cause in (["--report", tmp_path / "r.html"], "--report"), (["--policies", "lower_bound"], "has no run"):
        done = sim(path, "--steps", "2", *flags)
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        ("\ufeff" + PLAIN.replace(",a,", ",世😀,").replace(",b,", ",世😁,")).encode("utf-16-be"),
        PLAIN.replace(",a,", ",\ud83d,").replace(",b,", ",\ud83e,").encode("utf-16", "surrogatepass") + b"\n",
        ('{"run": 7}\n' + PLAIN).encode("utf-16"),
        PLAIN.replace(",a,", ",é,").replace(",b,", ",è,").encode("cp1252"),
        "Lengths, by wave\n\n" + PLAIN.replace(",", ";").replace("1234", "1.234").replace("12000", "12 000") + ";;;;\n",
        PLAIN.replace("1234", '"1,234"').replace("1500", "1500.0").replace("12000", "1.2E+04"),
        PLAIN.replace("output_tokens", ' "Output Tokens"'),
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(PLAIN.splitlines())),
        PLAIN.replace("1,a", f"{HEADER}\n1,a"),
    ],
    ids=[
        "windows",
        "utf-16",
        "utf-16-be",
        "broken-utf-16",
        "utf-16-under-json",
        "cp1252",
        "european",
        "spelled-numbers",
        "spelled-header",
        "pandas-index",
        "joined",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, content):
    assert table(save(tmp_path, content, "variant.csv")) == table(save(tmp_path, PLAIN))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLAIN.replace("12000", "12.000"), 'line 4: output_tokens "12.000" could hold a decimal point'),
        (PLAIN.replace("1234", "1,234"), "line 2 has 6 cells and the header has 5"),
        (PLAIN.replace("1234", "12.5"), "is not a whole number"),
        (PLAIN.replace("1234", "-3"), "is not a number from 0"),
        (PLAIN.replace("1234", "NaN"), "has no value"),
        (PLAIN.replace("1234", '"1234'), "a quote is never closed"),
        (PLAIN.replace("0,a,1", "0,a,0"), "lines 2 and 3 are the same sample"),
        (PLAIN + "Total,,,4590,14014\n", "line 6: `group` has no value"),
        (PLAIN.replace("1,a", "#REF!,a"), 'line 5: wave "#REF!" follows wave "0"'),
        (PLAIN.replace("output_tokens", "length"), "no row names an `output_tokens` column"),
        (PLAIN.replace("1234", "１２").encode("utf-16"), 'line 2: output_tokens "１２" is not a number'),  # noqa: RUF001
        (HEADER, "no request with any output"),
        ('{"kind": "request", "format": 99}', "format"),
        ('{"kind": "step"}\n{"kind', "line 2"),
    ],
)
def test_input_that_cannot_be_trusted_is_refused_with_its_cause(tmp_path, content, cause):
    done = sim(save(tmp_path, content))
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "LENGTHS is missing"),
        (["x.csv", "--fleet", "2xh100"], "is none of qwen3-8b"),
        (["x.csv", "--fleet", "qwen3-8b:slots=0"], "needs slots"),
        (["x.csv", "--policies", "auto,best"], "pinned_groups"),
        (["x.csv", "--modes", "drain,roll"], "rolling"),
        (["x.csv", "--look-ahead", "17"], "at most 16"),
    ],
)
def test_bad_usage_says_what_is_accepted(flags, cause):
    done = sim(*flags)
    assert done.returncode == 2
    assert cause in done.stderr
