"""torch.distributed's `nccl` backend for tensors on the CPU, over the library that STAND_IN_NCCL names.

torch's own ProcessGroupNCCL is compiled code that needs a GPU. This class takes its place, and meets the other ranks as
it does: at the first collective, through the store's key "0". The store and its prefixes remain those that torch made.
"""

import ctypes
import os

import torch
from torch.distributed import distributed_c10d as c10d

UINT8 = 1


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class ProcessGroupNccl(c10d.ProcessGroup):
    Options = c10d.ProcessGroupNCCL.Options

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.store, self.name, self.communicator = store, options.group_name, ctypes.c_void_p()
        self.nccl = ctypes.CDLL(os.environ["STAND_IN_NCCL"])
        self.nccl.ncclGetLastError.restype = ctypes.c_char_p

    def check(self, result):
        if result:
            raise RuntimeError(f"NCCL error {result}: {self.nccl.ncclGetLastError(None).decode()}")

    def connect(self):
        if self.rank() == 0:
            self.check(self.nccl.ncclGetUniqueId(ctypes.byref(unique_id := UniqueId())))
            self.store.set("0", bytes(unique_id))
        else:
            unique_id = UniqueId.from_buffer_copy(self.store.get("0"))
        self.check(self.nccl.ncclCommInitRank(ctypes.byref(self.communicator), self.size(), unique_id, self.rank()))

    def broadcast(self, tensors, options):
        [tensor] = tensors
        assert tensor.is_contiguous()
        if not self.communicator:
            self.connect()
        memory, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        self.check(self.nccl.ncclBroadcast(memory, memory, size, UINT8, options.rootRank, self.communicator, None))
        (done := torch.futures.Future()).set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)

    def shutdown(self):
        if self.communicator:
            self.check(self.nccl.ncclCommDestroy(self.communicator))
            self.communicator = ctypes.c_void_p()

    def getGroupName(self):
        return self.name

    def setGroupName(self, name):
        self.name = name

    def setGroupDesc(self, description):
        """The base class would pass this on to its backends, and has none."""

    def _set_sequence_number_for_group(self):
        """The number only serves torch's debugging."""


def register():
    c10d.ProcessGroupNCCL = ProcessGroupNccl
