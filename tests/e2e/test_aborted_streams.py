"""A stream of several sequences that is aborted while it waits in tailgate."""

import pytest
from harness import SGLANG_GENERATE, receive


@pytest.mark.parametrize("split", ["on", "off"])
@pytest.mark.parametrize(("prompt", "n", "sequences"), [([1, 2], 3, 3), ([[1, 2], [3]], 2, 4)])
def test_every_sequence_gets_its_own_last_frame(lab, split, prompt, n, sequences):
    daemon = lab.daemon(lab.engines(1, dialect="sglang"), split=split)
    daemon.post("/pause_generation", {"mode": "in_place"})
    body = {"input_ids": prompt, "sampling_params": {"n": n, "max_new_tokens": 9}, "stream": True}
    connection = daemon.send("POST", SGLANG_GENERATE, body)
    daemon.await_status(queued=sequences if split == "on" else 1, in_flight=0)
    assert daemon.post("/abort_request", {"abort_all": True}).status == 200
    reply = receive(connection)
    endings = sorted((frame["index"], frame["meta_info"]["finish_reason"]["type"]) for frame in reply.frames)
    assert reply.complete and endings == [(index, "abort") for index in range(sequences)]
