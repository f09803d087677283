"""The recipes for a SQL query and a batch API run as the manual has them, also when the other side fails."""

import json
import random
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import ROOT, SAMPLES
from tests.test_docs import environment, needs_a_shell, shell

pytestmark = needs_a_shell


def blocks_of(heading):
    page = (ROOT / "docs" / "recipes.md").read_text("utf-8")
    recipe = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(?:py|sh)\n(.*?)```", recipe, re.DOTALL)


def execute(statement, rows=((),)):
    """Run a statement on the shop's database once for each row of parameters, and commit."""
    with closing(sqlite3.connect("shop.db")) as database, database:
        for parameters in rows:
            database.execute(statement, parameters)


@pytest.mark.slow
def test_a_query_that_fails_halfway_does_not_replace_the_batches():
    script, commands = blocks_of("Batches from a SQL query")
    Path("query.py").write_text(script)
    rows = [(number, ["007", "", None][number % 3], -number) for number in range(1000)]
    execute("CREATE TABLE sales (id INTEGER PRIMARY KEY, code TEXT, amount INTEGER)")
    execute("CREATE VIEW orders AS SELECT id, code, abs(amount) AS amount FROM sales")
    execute("INSERT INTO sales VALUES (?, ?, ?)", rows)
    expected = [{"id": number, "code": code, "amount": -amount} for number, code, amount in rows]

    def run_recipe():
        # Not `shell`, which sets pipefail itself.
        return subprocess.run(["bash", "-c", commands], env=environment(), capture_output=True, text=True)

    def stored():
        return pq.read_table("orders").sort_by("id").to_pylist()

    assert run_recipe().returncode == 0
    assert stored() == expected

    # SQLite's abs() fails on the least integer, after the rows before it have been printed.
    execute("UPDATE sales SET amount = ? WHERE id = 600", [(-(2**63),)])
    failed = run_recipe()
    assert failed.returncode == 1
    assert "integer overflow" in failed.stderr
    assert 0 < pq.read_table("orders-partial").num_rows <= 600
    assert stored() == expected

    execute("DELETE FROM sales WHERE id >= 600")
    assert run_recipe().returncode == 0
    assert stored() == expected[:600]
    shell("batchcli verify orders")


def answer(request):
    """Answer as OpenAI's batch API does, with the prompt in capitals. Every seventh request fails."""
    if int(request["custom_id"]) % 7 == 0:
        return {"custom_id": request["custom_id"], "response": None, "error": {"code": "batch_expired"}}
    message = {"content": request["body"]["messages"][0]["content"].upper()}
    response = {"status_code": 200, "body": {"choices": [{"message": message}]}}
    return {"custom_id": request["custom_id"], "response": response, "error": None}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_each_row_gets_its_own_answer_from_a_batch_api(monkeypatch):
    prepare, join = blocks_of("Files for a batch API")
    shutil.copytree(SAMPLES, "sample_data")
    monkeypatch.setenv("MODEL", "small")
    shell("set -e\n" + prepare.replace("200MB", "10kB"))

    uploads = sorted(Path().glob("upload-*.jsonl"))
    assert len(uploads) > 1
    for number, upload in enumerate(uploads):
        assert upload.stat().st_size <= 10_000
        requests = [json.loads(line) for line in upload.read_text().splitlines()]
        assert {request["body"]["model"] for request in requests} == {"small"}
        random.Random(0).shuffle(requests)
        lines = [json.dumps(answer(request)) + "\n" for request in requests]
        Path(f"result-{number}.jsonl").write_text("".join(lines))

    assert "no label for 29 keys" in shell("set -e\n" + join)
    rows = [json.loads(line) for line in (SAMPLES / "texts.jsonl").read_text().splitlines()]
    assert pq.read_table("answered.parquet").to_pylist() == [
        {"id": number, **row, "answer": row["text"].upper() if number % 7 else None}
        for number, row in enumerate(rows)
    ]

    shutil.copy("result-0.jsonl", "result-again.jsonl")
    Path("answered.parquet").unlink()
    with pytest.raises(AssertionError, match=r"error: .*answers\.jsonl"):
        shell("set -e\n" + join)
