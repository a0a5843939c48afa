"""A scripted SGLang that ends its calls in the order of a chosen release. The prompt [N] has N output tokens."""

import base64
import threading

from harness import PATIENCE

from .sglang import Sglang

END, FIRST_WORD, ROW_BYTES = 2, 1000, 8


def tokens_of(length):
    return [FIRST_WORD + number for number in range(1, length)] + [END]


def text_of(tokens):
    return "".join(f" w{token}" for token in tokens if token != END)


def rows_of(positions):
    return base64.b64encode(b"".join(position.to_bytes(ROW_BYTES, "big") for position in positions)).decode()


class EndingSglang(Sglang):
    """A call waits for its abort before the step that draws token number `waits_at`, once."""

    def __init__(self, lab, release, limit_first=False, waits_at=None, skips_rows=True, **info):
        self.limit_first, self.waits_at, self.skips_rows = limit_first, waits_at, skips_rows
        self.aborted, self.asked = threading.Event(), []
        super().__init__(lab, info={"version": release} | info)

    def on_abort_request(self, _):
        self.aborted.set()

    def on_detokenize(self, body):
        return {"text": text_of(body["tokens"]).removeprefix(" ")}  # As SentencePiece does, it drops the first space.

    def on_generate(self, body):
        self.asked.append(body)
        (length, *held), limit = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        whole, made, finish = tokens_of(length) + tokens_of(10), [], None  # Made to go on, it ends again later.
        while not finish:
            number = len(held) + len(made) + 1
            made.append(whole[number - 1])
            if number == self.waits_at:
                self.waits_at = None
                assert self.aborted.wait(PATIENCE)
                finish = {"type": "abort", "message": "Aborted", "status_code": None}
            elif len(made) == limit and (self.limit_first or made[-1] != END):
                finish = {"type": "length", "length": limit}
            elif made[-1] == END:
                finish = {"type": "stop", "matched": END}
        meta = {"finish_reason": finish, "prompt_tokens": 1 + len(held), "completion_tokens": len(made)}
        meta["output_token_logprobs"] = [[-0.5, token, None] for token in made]
        if body.get("return_routed_experts"):
            start = body.get("routed_experts_start_len", 0) if self.skips_rows else 0
            meta["routed_experts"] = rows_of(range(start, len(held) + len(made)))
        return {"text": text_of(made), "output_ids": made, "meta_info": meta}
