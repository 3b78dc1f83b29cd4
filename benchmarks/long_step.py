"""A GPU's time for a checkpointed step of Llama 8B's layers, as one rank of 8 with no link.

    python -m benchmarks.long_step

Stock checkpointing is split by seqweave too, but has no tiles and runs attention again. The peers
send zeros, on which a GPU is a little faster, so compare the rows with each other only.
"""

import argparse
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist

import seqweave as sw
from benchmarks import memory
from benchmarks.checkpointing import PLAIN, STOCK, without_tiles
from benchmarks.echoes import RANKS
from benchmarks.longest import KEEP, OFFLOAD, RERUN, SHAPES, language_step, one_rank_on_nvlink

ROWS = 65536
CASES = {  # layers, a document's tokens, and what is timed
    "documents": (4, 4096, (PLAIN, STOCK, KEEP, RERUN, OFFLOAD)),
    "long": (1, None, (PLAIN, STOCK, KEEP)),
}


def measure(
    group: dist.ProcessGroup, mode: str, layers: int, document: int | None
) -> tuple[float, int]:
    """Seconds, and the peak beyond the weights and their gradients."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        shape = SHAPES["Llama-8B"]
        model, loss = language_step(shape, layers, ROWS * RANKS, mode == OFFLOAD, document)
    torch.set_default_dtype(torch.float32)
    if mode == PLAIN:
        model.gradient_checkpointing_disable()
    sw.parallelize(model, group, keep_attention=mode not in (STOCK, RERUN))
    with without_tiles() if mode == STOCK else nullcontext():
        loss().backward()
        torch.cuda.synchronize()
        start = time.perf_counter()
        peak = memory.peak_bytes(lambda: loss().backward(), torch.device("cuda"))
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    sw.unparallelize(model).to("meta")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"{ROWS} tokens as one rank of {RANKS} on {torch.cuda.get_device_name()}")
    with one_rank_on_nvlink() as group:
        for name in args.only:
            layers, document, modes = CASES[name]
            for mode in modes:
                seconds, peak = measure(group, mode, layers, document)
                cells = f"{seconds * 1e3:9.0f} ms{peak / 2**30:7.1f} GiB"
                print(f"{f'{name}, {layers} layers':22}{mode:22}{cells}", flush=True)


if __name__ == "__main__":
    main()
