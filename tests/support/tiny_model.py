"""Writes a random 0.5 MB llama model in GGUF, so that tests run a real engine with no download."""

import random
import string
import struct

WIDTH, FEED_FORWARD, LAYERS, ALIGNMENT = 64, 128, 2, 32
U32, I32, F32, STRING, ARRAY = 4, 5, 6, 8, 9
BOS, EOS = 1, 2
SPECIAL = [("<unk>", 2), ("<s>", 3), ("</s>", 3)] + [(f"<0x{byte:02X}>", 6) for byte in range(256)]
PIECES = [prefix + letter for prefix in ("", "\u2581") for letter in string.ascii_lowercase + "\u00e9\u4e16"]
FIRST_PIECE = len(SPECIAL)


def encode(kind, value):
    if kind == STRING:
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if kind == ARRAY:
        inner, items = value
        return struct.pack("<IQ", inner, len(items)) + b"".join(encode(inner, item) for item in items)
    return struct.pack({U32: "<I", I32: "<i", F32: "<f"}[kind], value)


def metadata(vocabulary):
    return {
        "general.architecture": (STRING, "llama"),
        "llama.context_length": (U32, 4096),
        "llama.embedding_length": (U32, WIDTH),
        "llama.block_count": (U32, LAYERS),
        "llama.feed_forward_length": (U32, FEED_FORWARD),
        "llama.attention.head_count": (U32, 2),
        "llama.attention.head_count_kv": (U32, 2),
        "llama.attention.layer_norm_rms_epsilon": (F32, 1e-5),
        "llama.rope.dimension_count": (U32, 32),
        "tokenizer.ggml.model": (STRING, "llama"),
        "tokenizer.ggml.tokens": (ARRAY, (STRING, [text for text, _ in vocabulary])),
        "tokenizer.ggml.scores": (ARRAY, (F32, [0.0] * len(vocabulary))),
        "tokenizer.ggml.token_type": (ARRAY, (I32, [kind for _, kind in vocabulary])),
        "tokenizer.ggml.bos_token_id": (U32, BOS),
        "tokenizer.ggml.eos_token_id": (U32, EOS),
    }


def tensors(size, rng):
    def matrix(rows, columns, deviation=0.1):
        return [[rng.gauss(0, deviation) for _ in range(columns)] for _ in range(rows)]

    # The first component is large in every embedding, so a negative first weight silences a token. Stray bytes would
    # make broken UTF-8, which llama-server answers with a 500.
    embedding, output, ones = matrix(size, WIDTH, 1), matrix(size, WIDTH, 0.2), [[1.0] * WIDTH]
    for token in range(size):
        embedding[token][0] = 8
        output[token][0] = -12 if token < FIRST_PIECE and token != EOS else 0
    found = {"token_embd": embedding, "output": output, "output_norm": ones}
    for layer in range(LAYERS):
        block = {name: matrix(WIDTH, WIDTH) for name in ("attn_q", "attn_k", "attn_v", "attn_output")}
        block |= {name: matrix(FEED_FORWARD, WIDTH) for name in ("ffn_gate", "ffn_up")}
        block |= {"ffn_down": matrix(WIDTH, FEED_FORWARD), "attn_norm": ones, "ffn_norm": ones}
        found |= {f"blk.{layer}.{name}": rows for name, rows in block.items()}
    return found


def teach_spelling(weights):
    """Makes the model repeat "a" and a character of three byte tokens, for ever."""
    cycle = [FIRST_PIECE, *(3 + byte for byte in "\u4e16".encode())]
    for place, token in enumerate(cycle):
        weights["token_embd"][token] = [1000.0 * (column == place + 1) for column in range(WIDTH)]
        weights["output"][cycle[(place + 1) % len(cycle)]] = [10.0 * (column == place + 1) for column in range(WIDTH)]


def aligned(data):
    return data + bytes(-len(data) % ALIGNMENT)


def write_model(path, seed, spelling=False):
    vocabulary = SPECIAL + [(piece, 1) for piece in PIECES]
    keys, weights = metadata(vocabulary), tensors(len(vocabulary), random.Random(seed))
    if spelling:
        teach_spelling(weights)
    head, data = b"GGUF" + struct.pack("<IQQ", 3, len(weights), len(keys)), b""
    for key, (kind, value) in keys.items():
        head += encode(STRING, key) + encode(U32, kind) + encode(kind, value)
    for name, rows in weights.items():
        shape = [len(rows[0])] + ([len(rows)] if len(rows) > 1 else [])
        head += encode(STRING, f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(data))
        data += aligned(b"".join(struct.pack(f"<{len(row)}f", *row) for row in rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(aligned(head) + data)
    return path
