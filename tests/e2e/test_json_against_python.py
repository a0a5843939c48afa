"""The JSON scanner accepts what Python's `json` accepts, and reads the same values out of it."""

import json
import random
import struct
import subprocess

import msgpack
import pytest
from harness import BUILD

SCALARS = [
    None,
    True,
    False,
    0,
    -7,
    2**40,
    0.5,
    -1e-7,
    1e300,
    float("inf"),
    float("nan"),
    "",
    'a"\\/\n',
    "\u4e16\U0001f600",
]
DAMAGE = [*(bytes([byte]) for byte in b'{}[]",:\\ 0-+.eEu\n\x00\x1f\x7f\xc3\xed\xff'), b"", b"00", b"NaN", b"  "]


def value(rng, depth):
    shape = rng.randrange(5 if depth else 2)
    if shape == 0:
        return rng.choice(SCALARS)
    if shape == 1:
        return [rng.randrange(10 ** rng.randrange(1, 7)) for _ in range(rng.randrange(60))]
    if shape == 2:
        return "".join(rng.choice('ab \\"[]{},\u00e9') for _ in range(rng.randrange(90)))
    items = [value(rng, depth - 1) for _ in range(rng.randrange(5))]
    return items if shape == 3 else {f"k{index}\t": item for index, item in enumerate(items)}


def document(rng):
    style = rng.choice([{}, {"separators": (",", ":")}, {"indent": 1}])
    text = json.dumps(value(rng, 3), ensure_ascii=rng.random() < 0.5, **style).encode()
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(DAMAGE) + text[at + rng.randrange(2) :]
    return text


def whole_number(digits):
    return int(digits) if -(2**63) <= int(digits) < 2**64 else float(digits)


def verdict(text):
    """As text, so that NaN equals itself. A lone surrogate is read as U+FFFD."""
    try:
        parsed = [json.loads(text.decode(), parse_int=whole_number)]
    except ValueError:
        parsed = []
    return json.dumps(parsed, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@pytest.mark.parametrize("loops", ["vectors", "plain"])
def test_generated_and_damaged_documents(loops):
    rng = random.Random(1)
    documents = [document(rng) for _ in range(8000)]
    framed = b"".join(struct.pack("=I", len(text)) + text for text in documents)
    answers = msgpack.Unpacker()
    answers.feed(
        subprocess.run([BUILD / "tests/json_verdicts", loops], input=framed, capture_output=True, check=True).stdout
    )
    accepted = 0
    for text, answer in zip(documents, answers, strict=True):
        assert json.dumps(answer, ensure_ascii=False) == verdict(text), text
        accepted += len(answer)
    assert 3000 < accepted < 6000
