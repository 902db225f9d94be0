"""Peak memory, and how it and time grow with the tokens, the layers and the parameters. Linux with glibc.

Each model is measured in a process of its own.
usage: python scripts/dev.py bench scaling [NAME ...]
"""

import ctypes
import gc
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import torch
import transformers
from zoo import print_table, quietly

import stillsame

BART = "facebook/bart-large-cnn"


def distilgpt2(**settings):
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings)


def stack(layers, **settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=layers, n_embd=384, n_head=6, vocab_size=1024)
    return transformers.AutoModelForCausalLM.from_config(config, **settings)


def bart(**settings):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(BART, **settings)


def narrow_bart(**settings):
    torch.manual_seed(0)
    sizes = {"d_model": 272, "encoder_ffn_dim": 1088, "decoder_ffn_dim": 1088}
    config = transformers.AutoConfig.from_pretrained(BART, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config, **settings)


# Each with its number of tokens, and whether `check` is measured too.
MODELS = {
    "distilgpt2, 100 tokens": (distilgpt2, 100, True),
    "distilgpt2, 1,000 tokens": (distilgpt2, 1000, False),
    "Narrow GPT-2, 4 layers": (partial(stack, 4), 128, False),
    "Narrow GPT-2, 40 layers": (partial(stack, 40), 128, False),
    "BART with a tenth of the parameters": (narrow_bart, 64, False),
    "bart-large-cnn": (bart, 64, True),
}


def cost(work):
    """CPU seconds, and the process's peak resident bytes while it ran."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = time.process_time()
    work()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.process_time() - start, 1024 * int(peak[1])


class HeapUse(ctypes.Structure):
    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]


def most_allocated(work):
    """Bytes beyond those at the start. Resident memory would also count heap that is free again."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = HeapUse

    def allocated():
        use = ask()
        return use.field4 + use.field7  # in mappings, and in the heap

    gc.collect()
    start = peak = allocated()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        while not wait([done], 0.02).done:
            peak = max(peak, allocated())
        done.result()
    return peak - start


def measured(name):
    quietly()
    build, length, with_check = MODELS[name]
    a, b = (build(attn_implementation=kind).eval() for kind in ("eager", "sdpa"))
    tokens = torch.randint(5, 1000, (1, length), generator=torch.Generator().manual_seed(0))
    both = torch.no_grad()(lambda: (a(tokens), b(tokens)))
    stillsame.compare(a, b, tokens[:, :4])  # imports, and weights that are mapped from a file
    seconds, held = min(cost(both) for _ in range(3))
    cells = []

    def add(verdict):
        reports = []
        spent, peak = cost(lambda: reports.append(stillsame.compare(a, b, tokens)))
        assert reports[0].verdict == verdict, reports[0]
        cells.extend([f"{2 * spent / seconds:.1f}", f"{peak / held:.2f}"])

    add("same")
    matrices = [p for path, p in b.named_parameters() if re.search(r"fc1?\.weight", path)]
    matrices[len(matrices) // 2].data.mul_(1.001)
    add("differs")
    weights = sum(parameter.nbytes for parameter in a.parameters())
    copies = f"{most_allocated(lambda: stillsame.check(a, tokens)) / weights:.1f}" if with_check else ""
    return [name, f"{weights / 4e6:.0f}M", *cells, copies]


def rows(names):
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(measured, name).result()


if __name__ == "__main__":
    head = ["Model", "Parameters", "Rewrite: time", "memory", "Change: time", "memory", "`check`: copies"]
    print_table(head, rows(sys.argv[1:] or MODELS))
