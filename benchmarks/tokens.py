"""JSON Lines to a shuffled .bin of GPT-2 tokens, beside the scripts that do the same.

The text is the Python source of the installed packages, in pieces of 4,000 characters. A peer runs as
`python -m benchmarks.tokens FUNCTION OUTPUT INPUT`, and imports only its own libraries.
"""

import json
import os
import subprocess
import sys
import sysconfig
from itertools import cycle
from pathlib import Path

MODEL = "openai-community/gpt2"
END_OF_TEXT = 50256
_BYTES = 200_000_000
_PIECE = 4000


def race(bench):
    from huggingface_hub import snapshot_download

    from benchmarks.race import HEADING, print_runs
    from benchmarks.running import python, split

    # All tools get a local folder, so that none is timed on the network.
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json"])
    os.environ.update(BENCHMARK_TOKENIZER=f"{folder}/tokenizer.json", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    source = bench.tables / "source-code.jsonl"
    if not source.exists():
        _write_text(source, _BYTES * bench.scale)
    output = bench.output / "train.bin"
    commands = {"batchcli": split(source, "--tokenizer", folder, "--shuffle", "-O", output)}
    peers = {"a bare `encode_batch`": "encode_only", "`datasets.map`": "nanogpt", "datatrove": "datatrove"}
    version = subprocess.check_output(python("benchmarks.tokens", "print_version"), text=True).strip()
    if not version.startswith("0."):
        # It calls methods that version 1 does not have.
        del peers["datatrove"]
    commands |= {name: python("benchmarks.tokens", script, output, source) for name, script in peers.items()}
    for name in commands.keys() - {"a bare `encode_batch`"}:
        bench.measure(
            commands[name], True, check=python("benchmarks.tokens", "has_all_texts", output, source)
        )
    print(HEADING)
    job = f"{source.stat().st_size / 1e6:,.0f} MB, tokenizers {version}"
    print_runs(job, list(commands), bench.in_turns(list(commands.values()), True))


def _write_text(path, size):
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    with path.open("w") as lines:
        for file in cycle(files):
            text = file.read_text(errors="replace").replace("<|endoftext|>", "")
            for start in range(0, len(text), _PIECE):
                lines.write(json.dumps({"text": text[start : start + _PIECE]}) + "\n")
            if lines.tell() >= size:
                return


def print_version():
    import tokenizers

    print(tokenizers.__version__)


def _load_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(os.environ["BENCHMARK_TOKENIZER"])
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode_only(output, path):
    """Read and tokenise, but neither shuffle nor write."""
    from itertools import islice

    tokenizer = _load_tokenizer()
    with open(path) as lines:
        while texts := [json.loads(line)["text"] for line in islice(lines, 1000)]:
            tokenizer.encode_batch(texts)


def nanogpt(output, path):
    """Do what nanoGPT's prepare.py does, with batched calls."""
    import numpy as np
    from datasets import Dataset

    tokenizer = _load_tokenizer()

    def process(batch):
        ids = [[*encoding.ids, END_OF_TEXT] for encoding in tokenizer.encode_batch(batch["text"])]
        return {"ids": ids, "len": list(map(len, ids))}

    data = Dataset.from_json(path, cache_dir=f"{output}.cache").shuffle(seed=0)
    data = data.map(process, batched=True, remove_columns=["text"], num_proc=os.cpu_count())
    file = np.memmap(output, np.uint16, "w+", shape=(int(np.sum(data["len"])),))
    start = 0
    for batch in data.with_format("numpy").iter(1024):
        ids = np.concatenate(batch["ids"])
        file[start : start + len(ids)] = ids
        start += len(ids)
    file.flush()


def datatrove(output, path):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    folder = Path(output).parent
    steps = [
        JsonlReader(os.path.dirname(path), glob_pattern=os.path.basename(path)),
        DocumentTokenizer(str(folder), os.environ["BENCHMARK_TOKENIZER"], eos_token="<|endoftext|>", seed=0),
    ]
    with open(os.devnull, "w") as silence:
        os.dup2(silence.fileno(), 2)
    LocalPipelineExecutor(steps, logging_dir=str(folder / "logs")).run()
    next(folder.glob("*.ds")).rename(output)


def has_all_texts(output, path):
    import numpy as np

    with open(path) as lines:
        return bool(
            np.count_nonzero(np.memmap(output, np.uint16, "r") == END_OF_TEXT) == sum(1 for _ in lines)
        )


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]) is False)
