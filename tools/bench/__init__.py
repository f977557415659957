"""warmfs beside its peers on a simulated cloud link: python -m tools.bench

docs/performance.md has the method in outline. In detail:

- The origin states S3's ETags and CRC64NVME, and takes a CRC32C of every upload. A handshake costs CPU but no
  delay. On the stalling link, exactly one request in twenty waits 2 s more, and the worst round is judged.
- Imports, making the client and one tiny read are not timed. Every client's bytes are verified, and streamed
  reads take their CRC32C inside the timed loop.
- The ceiling stores the bytes and takes their CRC32C, but for `torch.load` it only downloads. A share of the
  ceiling above 100% means that both are limited by the cores.
- A second thread's CPU time is not counted as the client's.
- The memory section's writer passes the same `bytes` again and again. Large `bytes` are sent without a copy,
  so a program that makes new ones also holds those in flight.

A run of all sections takes over an hour. Each prints its own tables, and fails if it misses a target.

peers        The main comparison. `rows` has the targets.
minio        The same rows on MinIO behind the link. warmfs must lead wherever it must lead in `peers`.
costs        Requests and round trips of cold reads.
memory       Growth of the process while 4 GiB pass through a small cache, and of eight forked workers.
slow_link    Transfers at 100 ms and 10 MB/s in total, with no retry and at most 5% of requests hedged.
sharing      Eight processes read one cold object through a disk cache, and fetch at most 1.1 times its bytes.
disk         A cold read through the disk cache takes at most twice as long as without it, and a warm one has
             0.8 times the speed of a local file.
disk_scale   A hit is no slower than in fsspec's caches. Opening and evicting cost at most a quarter more
             with 100,000 cached objects as with 10,000.
eviction     Hit rates in training's loops.
datasets     Epochs over 20,000 small files. A cold one has 3 times the speed of s3torchconnector's datasets,
             which are timed on 200 of them, and a warm one 0.8 times that of local files.
scale        A job of ten times the size takes at most 15 times as long, in bounded memory.
checkpoints  distilgpt2 with its Adam state. It needs Linux and 12 GB of memory. `--rows` chooses among:
             bucket       Saving and restoring at twice the best peer's speed.
             folder       The same beside Orbax, from the page cache. Both sync each file of arrays before
                          they commit. Only warmfs syncs the commit itself, and checksums the arrays.
             stall        A background save holds up training no longer than any peer does.
             memory       A larger state needs at most 512 MiB beyond itself.
             fine_tuning  From the third save on, a mostly frozen model uploads at most 5% of itself.
gpu          On request: a save stalls a CUDA GPU no longer than any peer's, and a load needs at most 2 GiB of
             host memory.
models       A cold load of a safetensors model at 1.2 times the speed of Run:ai Model Streamer.
command      `cp -r` and `sync` at the speed of s5cmd, with the start of each process, and in memory that
             grows by at most a quarter at ten times the files. `--rows` chooses among small, large and
             memory, or tuning, which times all the settings that were tried for s5cmd.
settings     On request: all the settings that were tried for the peers. `model_settings` has the streamer's.
sweep        On request: warmfs's block sizes and concurrency.
"""
