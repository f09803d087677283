"""The ids equal transformers' for published tokenisers, and transformers trains on what is written.

The published tokenisers come from the Hugging Face Hub, so those tests run only with BATCHCLI_TEST_HUB=1.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import COMMAND, SAMPLES, batchcli
from tests.tokens.tiny import EOS, columns, encode, save_records, save_tokenizer, sentences, tokenize, train

pytest.importorskip("tokenizers")
needs_the_hub = pytest.mark.skipif(not os.environ.get("BATCHCLI_TEST_HUB"), reason="set BATCHCLI_TEST_HUB=1")

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [
    "openai-community/gpt2",
    "distilbert/distilbert-base-uncased",
    "google-t5/t5-small",
    CHAT_MODEL,
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
]
TEXTS = [
    *("", " ", "\n", "  two  blanks  ", "a\tb", "one\r\ntwo\r\n", "\u00a0no\u200bbreak"),
    *("😀 👩‍👩‍👧 emoji", "中文，没有空格。", "Café cafe\u0301 ÅNGSTRÖM ﬁn", "don't 12345 3.14", "x" * 300),
    *sentences(10, most=40),
]


def reference(model):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(model)


def run(model, records, *options):
    """Return the columns that the model's tokeniser gives.

    BATCHCLI_TEST_TOKENIZERS names a folder with another version of tokenizers, which transformers could not import.
    """
    arguments = ["split", save_records(records), "--tokenizer", model, "--orient", "columns", "-b", "1000"]
    folders = filter(None, map(os.environ.get, ("BATCHCLI_TEST_TOKENIZERS", "PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run([*COMMAND, *arguments, *options], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)["features"]


@needs_the_hub
@pytest.mark.parametrize("model", MODELS)
def test_texts_and_pairs(model):
    tokenizer = reference(model)
    assert run(model, TEXTS) == {"input_ids": [tokenizer(text)["input_ids"] for text in TEXTS]}

    cap = ["--max-length", "16", "--oversize", "truncate"]
    records = [{"a": first, "b": second} for first, second in zip(TEXTS, reversed(TEXTS), strict=True)]
    wanted = tokenizer(TEXTS, TEXTS[::-1], truncation=True, max_length=16)
    found = run(model, records, "--tokenize", "a,b", *cap)
    assert found["input_ids"] == wanted["input_ids"]
    if "distilbert" not in model:
        assert found.get("token_type_ids") == wanted.get("token_type_ids")

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padded = tokenizer(TEXTS, truncation=True, max_length=16, padding=True, return_token_type_ids=False)
    assert run(model, TEXTS, *cap, "--pad", "auto") == dict(padded)


@needs_the_hub
@pytest.mark.parametrize("rule", ["keep", "text"])
@pytest.mark.parametrize("model", MODELS[:2])
def test_spelled_special_tokens(model, rule):
    texts = ["a <|endoftext|> b [SEP] c"]
    wanted = reference(model)(texts, split_special_tokens=rule == "text")["input_ids"]
    assert run(model, texts, "--special-tokens", rule)["input_ids"] == wanted


@needs_the_hub
def test_conversations():
    tokenizer = reference(CHAT_MODEL)
    turns = [
        ("system", "Be brief."),
        ("user", "Say 你好"),
        ("assistant", "你好 😀"),
        ("user", "You said:\nassistant\n你好 😀"),
        ("assistant", "Yes.\r\nI did. "),
    ]
    conversations = [[{"role": role, "content": text} for role, text in own] for own in (turns, turns[1:3])]
    found = run(CHAT_MODEL, [{"messages": messages} for messages in conversations], "--eos")
    for messages, ids, labels in zip(conversations, found["input_ids"], found["labels"], strict=True):
        assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        assert tokenizer.decode([id for id in labels if id != -100]) == "".join(
            f"{text}<|im_end|>" for text in answers
        )
        assert all(label in (-100, id) for id, label in zip(ids, labels, strict=True))


@needs_the_hub
def test_a_cached_model_works_offline_and_an_unknown_one_gets_one_line(monkeypatch):
    online = run(MODELS[0], TEXTS)
    unknown = subprocess.run(
        [*COMMAND, "split", "data.jsonl", "--tokenizer", "no/such-model"], capture_output=True
    )
    assert (unknown.returncode, len(unknown.stderr.splitlines())) == (1, 1)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert run(MODELS[0], TEXTS) == online


def test_a_hub_that_cannot_be_reached_gets_one_line(tmp_path):
    pytest.importorskip("huggingface_hub")
    settings = {"HF_ENDPOINT": "http://127.0.0.1:1", "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    arguments = [*COMMAND, "split", save_records(["a"]), "--tokenizer", "some/model"]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | settings)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "some/model is not in the cache, and the Hugging Face Hub can't be reached" in done.stderr


def make_model(transformers):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(train()[0]), use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def train_on(transformers, model, files, batch_size):
    """Return the loss of each of some steps under Trainer."""
    data = pytest.importorskip("datasets").Dataset.from_parquet(files, cache_dir="cache")
    settings = {"per_device_train_batch_size": batch_size, "learning_rate": 0.02, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        "run", max_steps=20, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True, **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow
def test_packs_train_and_give_each_text_its_own_logits():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    chats = [
        {"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": text}]}
        for text in sentences(40)
    ]
    packing = ["--max-tokens", 200, "--sampler", "packed", "--concat", "--pad", "auto"]
    model = make_model(transformers)
    pack = {name: values[0] for name, values in columns(tokenize(chats, *packing)).items()}
    with torch.no_grad():
        inputs = {name: torch.tensor([pack[name]]) for name in ("input_ids", "position_ids")}
        lengths = pack["seq_lengths"]
        assert len(lengths) > 1
        together = model(**inputs).logits[0, : sum(lengths)].split(lengths)
        for ids, logits in zip(inputs["input_ids"][0, : sum(lengths)].split(lengths), together, strict=True):
            assert torch.allclose(model(ids[None]).logits[0], logits, atol=1e-5)

    assert tokenize(chats, *packing, "-O", "sft.parquet").code == 0
    losses = train_on(transformers, model, "sft.parquet", batch_size=2)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.slow
def test_a_classifier_trains_on_padded_shards():
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    records = [
        {"text": " ".join([word] * (row % 5 + 1)), "label": word}
        for row, word in enumerate(["cat", "dog"] * 32)
    ]
    options = ["-l", "label", "--encode-labels", "--pad", "auto", "-b", 64, "-o", "shards", "-f", "parquet"]
    assert (
        batchcli("split", save_records(records), "--tokenizer", save_tokenizer(framed=True), *options).code
        == 0
    )
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=len(train()[0]), dim=16, hidden_dim=16, n_layers=1, n_heads=2
    )
    model = transformers.DistilBertForSequenceClassification(config)
    losses = train_on(
        transformers, model, [str(path) for path in Path("shards").glob("*.parquet")], batch_size=16
    )
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("extra_tokens", [0, 66_000])
def test_megatron_reads_the_pair(extra_tokens):
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    save_tokenizer(extra_tokens=extra_tokens)
    texts = sentences(20)
    assert tokenize(texts, "-O", "a.bin", "-f", "megatron").code == 0
    data = megatron.IndexedDataset("a")
    assert [data[row].tolist() for row in range(len(data))] == [[*encode(text), EOS] for text in texts]
    assert data.document_indices.tolist() == list(range(21))


@needs_the_hub
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_trl_keeps_the_borders_and_the_labels_of_packs():
    trl = pytest.importorskip("trl")
    transformers = pytest.importorskip("transformers")
    packing = ["--tokenizer", CHAT_MODEL, "--max-tokens", 256, "--sampler", "packed", "--concat"]
    assert batchcli("split", SAMPLES / "chats.jsonl", *packing, "-O", "sft.parquet").code == 0
    data = pytest.importorskip("datasets").Dataset.from_parquet("sft.parquet", cache_dir="cache")
    arguments = trl.SFTConfig(
        "run", packing=False, padding_free=True, max_length=None, use_cpu=True, bf16=False
    )
    trainer = trl.SFTTrainer(
        make_model(transformers), arguments, train_dataset=data, processing_class=reference(CHAT_MODEL)
    )
    batch = trainer.data_collator([trainer._remove_unused_columns(trainer.train_dataset)[0]])
    for name in ("input_ids", "labels", "position_ids"):
        assert batch[name].tolist() == [data[0][name]]
    assert "attention_mask" not in batch
