"""The journal of `batchcli run`: which batches are run again, and which changes are refused."""

import os
import random
import re
import sys
import textwrap
import time
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

import pytest

import batchcli as library
from tests.support import batchcli, ids, save, wait_for
from tests.write.support import DOUBLED, LOGGED, RUN_MARKS, begun, records, run, started

pytestmark = RUN_MARKS


class TestJournal:
    def test_only_what_changed_is_run_again(self):
        options, script = ["-b", 2, "--journal", "j"], LOGGED + "cat"
        assert (
            "would start 5 batches; the journal holds 0"
            in run(ids(10), *options, "--dry-run", script=script).stderr
        )
        assert not Path("j").exists()
        assert (run(ids(10), *options, script=script).stdout, started()) == (records(10), [0, 1, 2, 3, 4])
        edited = ids(11).replace("\n5\n", "\n55\n")
        assert (
            "would start 2 batches; the journal holds 4"
            in run(edited, *options, "--dry-run", script=script).stderr
        )
        again = run(edited, *options, script=script)
        assert (again.stdout, started()) == (records(11).replace(b":5}", b":55}"), [2, 5])
        assert "ran 2 batches, took 4 from the journal" in again.stderr
        run(edited, *options, script=script + " ")
        assert len(started()) == 6

    def test_equal_batches_each_get_their_command(self):
        first = run("v\n1\n1\n1\n", "-b", 1, "--journal", "j", script=LOGGED + "echo $BATCHCLI_BATCH")
        again = run("v\n1\n1\n1\n", "-b", 1, "--journal", "j", script=LOGGED + "echo $BATCHCLI_BATCH")
        assert (first.stdout, again.stdout, started()) == (b"0\n1\n2\n", b"0\n1\n2\n", [0, 1, 2])

    def test_an_entry_serves_only_its_own_batch_number_and_split(self):
        os.mkdir("up")
        again = partial(run, script="cat > up/$BATCHCLI_SPLIT$BATCHCLI_BATCH")
        again("id\n1\n2\n", "-b", 1, "--journal", "j")
        again("id\n0\n1\n2\n", "-b", 1, "--journal", "j")
        assert b"".join(Path(f"up/{number}").read_bytes() for number in range(3)) == records(3)
        for splits in ("a=1,b=1", "b=1,a=1"):
            again(ids(2), "--splits", splits, "--split-order", "source", "--journal", "j")
        assert Path("up/b0").read_bytes() == records(1)

    @pytest.mark.parametrize(
        ("command", "edited", "words"),
        [
            ([sys.executable, "s.py"], "s.py", "the script 's.py' has changed"),
            ([sys.executable, "-m", "s"], "helper.py", "the script 'helper.py' has changed"),
            (
                ["sh", "-c", f"'{sys.executable}' s.py | cat"],
                "prompt.txt",
                "the file 'prompt.txt' has changed",
            ),
            (["sh", "-c", "cat <'my prompt'"], "my prompt", "the file 'my prompt' has changed"),
            (["./s.sh"], "s.sh", "'s.sh' has changed"),
        ],
    )
    def test_an_edited_script_is_an_error_with_two_ways_out(self, command, edited, words):
        save("import helper\nprint(open('prompt.txt').read())\n", "s.py")
        for name in ("helper.py", "prompt.txt", "my prompt", "s.sh"):
            os.chmod(save("# first\n", name), 0o755)
        again = partial(batchcli, "run", save(ids(1)), "--journal", "j", "--", *command)
        first = again()
        os.utime(edited)
        assert "took 1 from the journal" in again().stderr
        save(Path(edited).read_text() + "# second\n", edited)
        refused = again()
        refused.fails(1, words, "to start again")
        os.remove(re.search("run only the rest, delete (.*?);", refused.stderr)[1])
        kept = again()
        assert (kept.stdout, "took 1 from the journal" in kept.stderr) == (first.stdout, True)
        save("# third\n", edited)
        again().fails(1, words)

    @pytest.mark.parametrize("exists", [False, True])
    def test_a_log_that_the_command_appends_to_is_no_change(self, exists):
        if exists:
            save("old\n", "log")
        for rows in (1, 2, 2, 3):
            result = batchcli("run", save(ids(rows)), "-b", 1, "--journal", "j", "--", "tee", "-a", "log")
            assert result.stdout == records(rows)
        assert Path("log").read_bytes() == b"old\n" * exists + records(3)

    def test_a_changed_environment_variable_is_an_error_but_a_new_credential_is_not(self, monkeypatch):
        again = partial(run, ids(1), "--journal", "j", script="echo $MODEL; : $API_KEY")
        monkeypatch.setenv("MODEL", "small")
        for key in ("first", "second"):
            monkeypatch.setenv("API_KEY", key)
            assert again().stdout == b"small\n"
        monkeypatch.setenv("MODEL", "large")
        again().fails(1, "the environment variable MODEL has changed")

    def test_a_damaged_entry_is_done_again(self):
        again = partial(run, ids(12), "-b", 2, "--journal", "j", script=LOGGED + "cat")
        again()
        started()
        torn, flipped, emptied, swapped, other, _ = Path("j").glob("?" * 32)
        torn.write_bytes(torn.read_bytes()[:-1])
        flipped.write_bytes(flipped.read_bytes().replace(b"id", b"ie", 1))
        emptied.write_bytes(b"")
        swapped.write_bytes(other.read_bytes())
        assert (again().stdout, len(started())) == (records(12), 4)
        assert (again().stdout, started()) == (records(12), [])

    def test_it_keeps_the_seed(self):
        again = partial(run, ids(50), "-b", 5, "--shuffle", "--journal", "j", script=LOGGED + "cat")
        assert again().stdout == again().stdout != records(50)
        assert len(started()) == 10

    def test_a_run_that_does_nothing_leaves_the_seed(self):
        again = partial(run, ids(50), "-b", 5, "--shuffle", "--journal", "j")
        first = again()
        again("--seed", 3, "--weights", "nope").fails(2, "nope")
        assert again().stdout == first.stdout

    def test_an_epoch_keeps_its_own_output(self):
        again = partial(run, ids(1), "--epochs", 2, "--journal", "j", script="echo $BATCHCLI_EPOCH")
        assert (again().stdout, again("--start-epoch", 1).stdout) == (b"0\n1\n", b"1\n")

    def test_two_runs_cannot_share_it(self):
        with begun(
            save(ids(1)), "--journal", "j", script="touch up; until [ -e go ]; do sleep .01; done"
        ) as first:
            wait_for("up")
            second = batchcli("run", "data.csv", "--journal", "j", "--", "cat")
            Path("go").touch()
        second.fails(1, "another batchcli run is using this journal")
        assert first.returncode == 0

    @pytest.mark.slow
    @pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
    def test_kills_cost_at_most_the_batches_in_flight(self, output):
        draws, script, jobs = random.Random(0), LOGGED + "touch up; sleep .02; " + DOUBLED, 3
        options = [save(ids(400)), "-b", 4, "--shuffle", "--seed", 0, "--attach", "-j", jobs]
        for _ in range(3):
            Path("up").unlink(missing_ok=True)
            with begun(*options, "--journal", "j", "-O", output, script=script, stderr=DEVNULL) as running:
                wait_for("up")
                time.sleep(draws.uniform(0, 0.12))
                running.kill()
            assert not Path(output).exists()
        assert batchcli("run", *options, "--journal", "j", "-O", output, "--", "sh", "-c", script).code == 0
        assert 100 <= len(started()) <= 100 + 3 * jobs
        assert batchcli("run", *options, "-O", f"whole-{output}", "--", "sh", "-c", DOUBLED).code == 0
        assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()


class TestJournalOfAFunction:
    def test_the_journal_tells_functions_apart(self):
        calls = []

        def times(rows, factor):
            calls.append(factor)
            return [row["id"] * factor for row in rows]

        functions = [partial(times, factor=factor) for factor in (2, 2, 3)] + [
            lambda _: [1, 1],
            lambda _: [2, 2],
        ]
        found = [library.run(save(ids(2)), function, journal="j") for function in functions]
        assert found == [[b"0\n2\n"], [b"0\n2\n"], [b"0\n3\n"], [b"1\n1\n"], [b"2\n2\n"]]
        assert calls == [2, 3]

        class Model:
            def __init__(self, name):
                self.name = name

            def __call__(self, rows):
                return self.name

        def logged(function):
            return lambda rows: function(rows)

        functions = [Model("a"), Model("b"), Model("c").__call__, Model("d").__call__]
        functions += [logged(lambda _: "e"), logged(lambda _: "f")]
        assert (
            b"".join(library.run("data.csv", function, journal="j")[0] for function in functions) == b"abcdef"
        )

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ("FACTOR = 3", "the variable 'FACTOR'"),
            ("PROMPT = 'b'", "the variable 'PROMPT'"),
            ("SETTINGS['stop'][0] = '!'", "the variable 'SETTINGS'"),
            ("model.temperature = 0.7", "the variable 'model.temperature'"),
            ("Model.top_k = 9", "the variable 'model.top_k'"),
            ("work = make(6)", "the variable 'offset'"),
            ("def helper(number): return number", "the code of helper()"),
            ("open('notes.txt', 'w').close()", "the file 'notes.txt'"),
        ],
    )
    def test_a_changed_value_that_a_function_reads_is_an_error(self, change, words):
        source = """
            FACTOR, PROMPT, SETTINGS, UNUSED, calls, cache = 2, "a", {"stop": ["."]}, 1, 0, {}
            class Model:
                top_k = 5
                def __init__(self): self.temperature, self.tokens = 0.5, 0
                def ask(self):
                    self.tokens += 1
                    return [self.temperature, self.top_k]
            model = Model()
            def helper(number): return number * FACTOR
            def make(offset):
                def work(rows):
                    global calls
                    calls += 1
                    cache[calls] = rows
                    with open("notes.txt") as notes:
                        return [helper(offset), PROMPT, SETTINGS, model.ask(), notes.read()]
                return work
            work = make(5)
        """
        save("note", "notes.txt")
        program = {}
        exec(textwrap.dedent(source), program)
        first = library.run(save(ids(2)), program["work"], batch_size=1, journal="j")
        program["UNUSED"] = 2
        assert library.run("data.csv", program["work"], batch_size=1, journal="j") == first
        assert program["calls"] == 2
        exec(change, program)
        with pytest.raises(library.CommandError, match=re.escape(f"{words} has changed")):
            library.run("data.csv", program["work"], batch_size=1, journal="j")
