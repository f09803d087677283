"""`batchcli completion`, and the answers that its scripts ask for.

click finds the candidates. The scripts are our own, because click's do not quote a name for bash, and cut
one short at a comma for fish.
"""

import re
import shlex
from contextlib import suppress

import click
from click.shell_completion import ShellComplete, split_arg_string

from batchcli.cli.helptext import Command
from batchcli.write.stdout import printing

# A completion script sets this to the shell's name, and passes the line up to the cursor and the line's last word.
VARIABLE = "_BATCHCLI_COMPLETING"
_CURSOR = "\0"

# An answer's first line says what to offer: files, or the words on the other lines.
_SCRIPTS = {
    "bash": r"""
_batchcli() {
    local kind word
    COMPREPLY=()
    {
        read -r kind
        while IFS= read -r word; do COMPREPLY+=("$word"); done
    } < <(_BATCHCLI_COMPLETING=bash batchcli "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
    if [[ $kind == files ]]; then compopt -o default 2>/dev/null; fi
    if [[ ${COMPREPLY[0]} == *= ]]; then compopt -o nospace 2>/dev/null; fi
}
complete -F _batchcli batchcli
""",
    "zsh": r"""
#compdef batchcli
_batchcli() {
    local -a answer
    local typed="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
    answer=("${(@f)$(_BATCHCLI_COMPLETING=zsh batchcli "$typed" '' 2>/dev/null)}")
    compset -P 1 '--[a-z-]##='
    if [[ $answer[1] == files ]]; then
        _files
    else
        compadd -S '' -- ${(M)answer[2,-1]:#*=}
        compadd -- ${answer[2,-1]:#*=}
    fi
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _batchcli "$@"; else compdef _batchcli batchcli; fi
""",
    "fish": r"""
function _batchcli
    set -l typed (commandline -cp | string collect)
    set -l answer (_BATCHCLI_COMPLETING=fish batchcli "$typed" '' 2>/dev/null)
    if test "$answer[1]" = files
        set -l parts (string match -r -- '^(--[a-z-]+=|)(.*)' (commandline -ct))
        string join \n -- "$parts[2]"(__fish_complete_path "$parts[3]")
    else
        string join \n -- $answer[2..]
    end
end
complete --command batchcli --no-files --arguments '(_batchcli)'
""",
}


@click.command(
    cls=Command,
    short_help="Print the script for Tab completion in bash, zsh or fish.",
    epilog="""
eval "$(batchcli completion bash)"
batchcli completion zsh > _batchcli
batchcli completion fish > batchcli.fish
""",
)
@click.argument("shell", metavar="SHELL", type=click.Choice(list(_SCRIPTS)))
def completion(shell: str) -> None:
    """Print the script that completes commands, options, their values and column names.

    SHELL is bash, zsh or fish. Load the script from the shell's start-up file, or save it where the shell
    looks for completions.
    """
    with suppress(BrokenPipeError), printing():
        click.echo(_SCRIPTS[shell].strip().encode())


def complete_line(commands: click.Group, shell: str, line: str, last_word: str) -> str:
    """Return the answer to a completion script.

    `last_word` is what bash will replace: the end of the line, from its last =, : or opening quote.
    """
    _, *arguments, typed = split_arg_string(line + _CURSOR)
    typed = typed.removesuffix(_CURSOR)
    candidates = ShellComplete(commands, {}, "batchcli", VARIABLE).get_completions(arguments, typed)
    if any(candidate.type != "plain" for candidate in candidates):
        return "files\n"
    flag_prefix = ""
    if typed.startswith("-") and "=" in typed:
        flag, _, typed = typed.partition("=")
        flag_prefix = f"{flag}="
    # A name that a terminal would obey is better not offered.
    candidates = [candidate for candidate in candidates if candidate.value.isprintable()]
    if shell == "bash":
        endings = (_escape_for_bash(candidate.value[len(typed) :], line) for candidate in candidates)
        words = [last_word + ending for ending in endings if ending is not None]
    elif shell == "fish":
        words = [
            f"{flag_prefix}{candidate.value}\t{_first_sentence(candidate.help)}" for candidate in candidates
        ]
    else:
        words = [candidate.value for candidate in candidates]
    return "".join(f"{word}\n" for word in ["words", *words])


def _first_sentence(help: str | None) -> str:
    return (help or "").partition(". ")[0]


def _escape_for_bash(text: str, line: str) -> str | None:
    """Escape text that bash will append to the line as it stands. Return None where that can't be made safe."""
    try:
        shlex.split(line)
    except ValueError:
        # A quote is open, or a backslash waits for its character.
        return None if line.endswith("\\") or re.search(r"""['"\\$`!]""", text) else text
    return re.sub(r"[^\w,=./+\-\x80-\U0010ffff]", r"\\\g<0>", text)
