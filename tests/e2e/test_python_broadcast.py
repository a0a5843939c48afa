"""The Python package: a sync around the trainer's own broadcast."""

import contextlib
import datetime
import itertools
import signal
import threading

import numpy
import pytest
from collective import RefusedError
from harness import COMPLETIONS, PATIENCE, body_for, wait_for
from scripted import EagerSglang, Sglang, Vllm

import tailgate

BUCKETS = [{f"layers.{i}.weight": numpy.zeros((8, 4), "float16")} for i in range(3)]


class RankZero:
    """A communicator on the fabric: each call blocks until all ranks have made it, or it is aborted."""

    def __init__(self, fabric, group, ends):
        self.fabric, self.size, self.steps = fabric, group.world_size, itertools.count(1)
        self.key = (group.master_address, group.master_port)

        def abort():
            ends.append(f"abort {group.kind}")
            fabric.abort(self.key)

        group.attach(self, abort=abort, close=lambda: ends.append(f"close {group.kind}"))
        if group.kind == "vllm":
            self.meet("init")

    def meet(self, step, word=None):
        try:
            self.fabric.meet(self.key, step, [0], self.size, word)
        except RefusedError:
            assert self.key in self.fabric.broken, "nothing aborted a collective that could not end"
            raise

    def broadcast(self, word):
        self.meet(next(self.steps), word)


class Trainer:
    def __init__(self, lab, fabric, engines, timeout=PATIENCE, **settings):
        self.daemon, self.fabric, self.ends = lab.daemon(engines, **settings), fabric, []
        self.client = tailgate.Client(self.daemon.url, timeout=timeout)

    def sync(self, version, buckets=BUCKETS, before=lambda index: None, tolerate=(), **fields):
        with self.client.broadcast(version, buckets, **fields) as sync:
            for group in sync.new_groups:
                RankZero(self.fabric, group, self.ends)
            for index, _ in enumerate(sync):
                if before(index):
                    break
                for group in sync.groups:
                    with contextlib.suppress(*tolerate):
                        group.communicator.broadcast(f"{version}.{index}")
        return sync

    def served(self):
        results = self.client.wave(COMPLETIONS, [{"body": body_for(COMPLETIONS, [i])} for i in range(8)])
        return {(result.version, result.body["choices"][0]["text"]) for result in results}


@pytest.mark.parametrize("given", [list, iter])
def test_two_kinds_of_engine_get_every_bucket(lab, fabric, given):
    engines = [Vllm(lab, fabric, tp=4), Sglang(lab, fabric, tp=2), Vllm(lab, fabric, tp=2)]
    trainer = Trainer(lab, fabric, engines)
    sync = trainer.sync(1, given(BUCKETS))
    assert {group.kind: group.world_size for group in sync.groups} == {"vllm": 7, "sglang": 3}
    assert sync.reply["outcome"] == "committed" and trainer.served() == {("1", "1.0 1.1 1.2")}
    assert sorted(trainer.ends) == ["close sglang", "close vllm"] and not any(engine.groups for engine in engines)
    manifest = engines[0].sent("/update_weights")[2]["update_info"]
    assert (manifest["names"], manifest["dtype_names"]) == (["layers.2.weight"], ["float16"])

    again = trainer.sync(1, given(BUCKETS), before=pytest.fail)
    assert again.reply["outcome"] == "committed" and not again.groups


def test_kept_groups_serve_until_the_fleet_changes_or_they_are_left(lab, fabric):
    engines = [Vllm(lab, fabric), Vllm(lab, fabric)]
    trainer = Trainer(lab, fabric, engines)
    assert [len(trainer.sync(version, keep_groups=True).new_groups) for version in (1, 2)] == [1, 0]
    engines[0].faults["/pause"] = "fail"
    with pytest.raises(tailgate.SyncFailed, match="aborted"):
        trainer.sync(3, keep_groups=True, before=pytest.fail)
    assert not trainer.sync(3, keep_groups=True).new_groups and not trainer.ends

    engines[1].restart()
    trainer.daemon.await_states("ready", "fenced")
    assert trainer.sync(4, keep_groups=True).new_groups and trainer.served() == {("4", "4.0 4.1 4.2")}
    wait_for(lambda: trainer.ends == ["abort vllm"])
    trainer.client.leave_groups()
    assert trainer.ends == ["abort vllm", "close vllm"] and not any(engine.groups for engine in engines)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, tailgate.SyncFailed])
def test_an_exception_or_an_early_end_aborts_the_sync_and_fences_the_engines(lab, fabric, error):
    trainer = Trainer(lab, fabric, [Vllm(lab, fabric)])

    def stumble(index):
        if index == 1 and error is not tailgate.SyncFailed:
            raise error("out of memory")
        return index == 1

    with pytest.raises(error):
        trainer.sync(1, before=stumble)
    trainer.daemon.await_status(sync=None, version="0")
    cause = "before every bucket" if error is tailgate.SyncFailed else f"{error.__name__}: out of memory"
    assert cause in trainer.daemon.status["last_sync"]["error"]["message"] and trainer.daemon.states == ["fenced"]
    assert trainer.ends == ["abort vllm"]


def test_a_bad_manifest_is_refused_before_any_engine_is_touched(lab, fabric):
    engine = Vllm(lab, fabric)
    with pytest.raises(tailgate.TailgateError, match="dtype") as refusal:
        Trainer(lab, fabric, [engine]).sync(1, {"names": numpy.array(["text"])})
    assert refusal.value.status == 400 and not engine.calls


@pytest.mark.parametrize("given", [list, iter])
def test_a_failed_engine_unblocks_the_trainer_and_the_other_group_goes_on(lab, fabric, given):
    engines = [Vllm(lab, fabric), Vllm(lab, fabric), Sglang(lab, fabric)]
    engines[0].faults["/update_weights"] = "fail"
    trainer = Trainer(lab, fabric, engines)
    with pytest.raises(tailgate.SyncFailed) as failure:
        trainer.sync(1, given(BUCKETS), tolerate=[RefusedError])
    assert failure.value.outcome == "partially_committed" and trainer.served() == {("1", "1.0 1.1 1.2")}
    assert sorted(trainer.ends) == ["abort vllm", "close sglang"]


@pytest.mark.parametrize("stuck", ["/init_weight_transfer_engine", "/update_weights"])
def test_a_hung_engine_unblocks_the_trainer_when_its_phase_times_out(lab, fabric, stuck):
    engine = Vllm(lab, fabric)
    engine.faults[stuck] = "hang"
    trainer = Trainer(lab, fabric, [engine], sync_timeout="1s")
    with pytest.raises((RefusedError, tailgate.SyncFailed)):
        trainer.sync(1)
    assert trainer.ends == ["abort vllm"] and trainer.daemon.status["sync"] is None


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_daemon_unblocks_the_trainer(lab, fabric, blow):
    engine = Vllm(lab, fabric)
    engine.faults["/update_weights"] = "hang"
    trainer = Trainer(lab, fabric, [engine], timeout=2)
    with pytest.raises(tailgate.SyncFailed) as failure:
        trainer.sync(1, before=lambda _: trainer.daemon.process.popen.send_signal(blow), tolerate=[RefusedError])
    assert failure.value.outcome == "unknown" and trainer.ends == ["abort vllm"]
    trainer.daemon.process.kill()


@pytest.mark.plain_only
def test_a_torch_state_dict_arrives_through_a_real_tcpstore_and_gloo(lab, fabric, monkeypatch):
    import torch
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    patience = datetime.timedelta(seconds=PATIENCE)

    def join(address, port, rank, world_size):
        store = dist.TCPStore(address, port, world_size, is_master=rank == 0, timeout=patience)
        return dist.ProcessGroupGloo(store, rank, world_size, patience)

    class GlooEngine(Vllm):
        def join(self, _name, key, ranks, world_size):
            self.gloo, self.weights = join(*key, *ranks, world_size), {}

        def on_update_weights(self, body):
            info = body["update_info"]
            for name, dtype, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
                self.weights[name] = torch.empty(shape, dtype=getattr(torch, dtype))
                self.gloo.broadcast(self.weights[name], 0).wait()

    engines, closed = [GlooEngine(lab, fabric) for _ in range(3)], threading.Event()
    client = tailgate.Client(lab.daemon(engines).url)
    for version in (1, 2):
        state = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32)).bfloat16().state_dict()
        with client.broadcast(version, state, keep_groups=version == 1) as sync:
            for group in sync.new_groups:
                group.attach(join(group.master_address, group.master_port, 0, group.world_size), close=closed.set)
            for bucket in sync:
                for group, tensor in itertools.product(sync.groups, bucket.values()):
                    group.communicator.broadcast(tensor, 0).wait()
        assert closed.is_set() == (version == 2) and client.status()["version"] == str(version)
        for engine in engines:
            torch.testing.assert_close(engine.weights, dict(state), rtol=0, atol=0)


def test_an_sglang_that_answers_early_is_committed_only_after_the_last_broadcast(lab, fabric):
    engine = EagerSglang(lab, fabric)
    daemon = lab.daemon([engine])
    with tailgate.Client(daemon.url).broadcast("1", BUCKETS) as sync:
        for index, _ in enumerate(sync):
            wait_for(lambda index=index: f"yet to finish bucket {index}" in (daemon.status["waiting_for"] or ""))
            assert "/end_weight_update" not in engine.calls
    assert sync.reply["outcome"] == "committed"


def test_a_trainer_whose_nccl_differs_from_sglangs_is_told_before_any_pause(lab, fabric, monkeypatch):
    engine = Sglang(lab, fabric, info={"enable_symm_mem": True})
    trainer = Trainer(lab, fabric, [engine])
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    with pytest.raises(tailgate.TailgateError, match="NCCL_CUMEM_ENABLE=1"):
        trainer.sync("1")
    assert not engine.calls
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "1")
    assert trainer.sync("1").reply["outcome"] == "committed"
