# The sender loads into trainers, so it links neither jemalloc nor the daemon.
