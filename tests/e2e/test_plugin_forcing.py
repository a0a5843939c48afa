"""The logits processor, on vLLM's own interface classes and real tensors."""

import importlib
import sys
from types import SimpleNamespace

import pytest
from plugin_rig import load_vllm_module

pytestmark = pytest.mark.plain_only

PACKAGE = "vllm.v1.worker.gpu.sample.logits_processor"


def asking(**extra):
    return SimpleNamespace(extra_args=extra or None, structured_outputs=None)


def test_each_row_keeps_only_the_token_of_its_slot_and_position(monkeypatch):
    import torch

    interface = load_vllm_module(monkeypatch, f"{PACKAGE}.interface")
    monkeypatch.setitem(sys.modules, PACKAGE, interface)
    copying = SimpleNamespace(async_tensor_h2d=lambda data, dtype, device: torch.tensor(data, dtype=dtype))
    monkeypatch.setitem(sys.modules, "vllm.utils", SimpleNamespace(torch_utils=copying))
    forced = importlib.import_module("tailgate.vllm_plugin.forced")
    states = interface.LogitsProcRequestState("cpu", 4, 10, None, SimpleNamespace(np=[3, 5, 3, 3]), None, None)
    processor = forced.ForcedTokens(SimpleNamespace(model_config=SimpleNamespace(max_model_len=8)), states)

    def left(*rows):
        """For each (slot, position of its input): the one token left, or None if its logits are as they were."""
        slots, positions = (torch.tensor(column, dtype=torch.int32) for column in zip(*rows, strict=True))
        before = torch.randn(len(rows), 10).index_fill(1, torch.tensor([7]), -torch.inf)
        context = interface.LogitsContext(slots, slots.unique(), slots.unique().numpy(), None, None, positions, None)
        after = processor.apply(before.clone(), context)
        return [
            None if torch.equal(a, b) else a.isfinite().nonzero().item() for a, b in zip(after, before, strict=True)
        ]

    assert processor.add_request(0, asking(tailgate_tokens=[7, 0, 9]))
    assert processor.add_request(1, asking(tailgate_tokens=[1, 2, 3, 4, 5, 6, 7, 8], tailgate_start=3))  # resumed
    assert not processor.add_request(2, asking())
    assert processor.add_request(3, asking(tailgate_tokens=[10, 1], tailgate_start=3))
    assert left((1, 4), (0, 2), (2, 2), (3, 2), (3, 3)) == [3, 7, None, None, 1]
    assert left((0, 1), (0, 3), (0, 4), (0, 5)) == [None, 0, 9, None]  # a chunk of its prompt, and drafts

    assert not processor.add_request(0, asking(other=1))
    processor.add_request(3, asking(tailgate_tokens=[1], tailgate_start=500))
    assert left((0, 2), (1, 5), (3, 3)) == [None, 4, None]

    for extra in [{"tailgate_tokens": bad} for bad in ([], [-1], [True], [1.0], [2**31], "1")] + [
        {"tailgate_start": 1}
    ]:
        with pytest.raises(ValueError, match="tailgate_tokens must be"):
            forced.ForcedTokens.validate_params(asking(**extra))
    with pytest.raises(ValueError, match="tailgate_start must be"):
        forced.ForcedTokens.validate_params(asking(tailgate_tokens=[1], tailgate_start=-1))
