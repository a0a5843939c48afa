/*
 * vLLM refuses an NCCL library that lacks any of these calls, though a weight transfer makes none of them. Each aborts
 * the process. They have a file to themselves because nccl.h declares them with parameters, and not in every release.
 */
#include <stdio.h>
#include <stdlib.h>

#define UNUSED_CALL(name)                                               \
    void name(void);                                                    \
    void name(void)                                                     \
    {                                                                   \
        fputs("stand-in NCCL: " #name " is not implemented\n", stderr); \
        abort();                                                        \
    }

UNUSED_CALL(ncclAllGather)
UNUSED_CALL(ncclCommResume)
UNUSED_CALL(ncclCommSuspend)
UNUSED_CALL(ncclCommWindowDeregister)
UNUSED_CALL(ncclCommWindowRegister)
UNUSED_CALL(ncclGroupEnd)
UNUSED_CALL(ncclGroupStart)
UNUSED_CALL(ncclRecv)
UNUSED_CALL(ncclReduce)
UNUSED_CALL(ncclReduceScatter)
UNUSED_CALL(ncclSend)
