"""The calls with which a trainer pauses and updates what it takes for one vLLM."""

from collective import Rank0

KEEP = "/pause?mode=keep&clear_cache=false"
BUCKET = {"update_info": {"names": ["w"], "dtype_names": ["bfloat16"], "shapes": [[2]]}}
RELOAD = {"method": "reload_weights", "kwargs": {"weights_path": "/new"}}


def succeed(daemon, *calls):
    for call in calls:
        reply = daemon.post(*call) if isinstance(call, tuple) else daemon.post(call, None)
        assert reply.status == 200 and "Content-Length" in reply.headers, (call, reply.body)


def init_info(world_size):
    info = {"master_address": "trainer", "master_port": 29500, "rank_offset": 1, "world_size": world_size}
    return {"init_info": info}


def form_group(daemon, fabric):
    rank0 = Rank0(fabric, daemon.get("/get_world_size").json["world_size"] + 1)
    assert rank0.join(lambda: daemon.post("/init_weight_transfer_engine", init_info(rank0.world_size))).status == 200
    return rank0


def send(daemon, rank0, word):
    """The statuses of start, update and finish, none of which stops the next."""
    start = daemon.post("/start_weight_update")
    update = rank0.broadcast(word, lambda: daemon.post("/update_weights", BUCKET))
    return [start.status, update.status, daemon.post("/finish_weight_update", None).status]
