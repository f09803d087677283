"""`keyword_types.py` is made from the options' declarations. UPDATE_DOCS=1 makes it again."""

import inspect
from typing import get_args

import pytest

import batchcli
from batchcli.core.options import Takes
from batchcli.formats.input_options import TABLE_READING, InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.write.run.options import CommandOptions
from tests.support import ROOT
from tests.test_docs import assert_current

OPTIONS = {
    name: option
    for group in (InputOptions, OrderOptions, OutputOptions, RunOptions, CommandOptions)
    for name, option in group.declared().items()
}
TABLE = """fill scale categories fit_from dtype encode_labels pad dedupe dedupe_by time series
    tokenizer tokenize completion eos special_tokens missing_text max_length oversize seq_len length
    window horizon stride step
    not_in match near overlap max_per_class stratify stratify_bins seed
    num_workers memory_limit temp_dir quiet"""
HOLDOUT = "splits folds fold group split_at gap split_order rng"
CHECK = "match near overlap group time output_file overwrite num_workers memory_limit temp_dir quiet"
# Each class has its base's keywords too.
CLASSES = [
    (
        "TableKeywords",
        "TypedDict",
        [*(name for name in InputOptions.declared() if name not in ("label", "features")), *TABLE.split()],
    ),
    ("HoldoutKeywords", "TableKeywords", HOLDOUT.split()),
    ("SplitKeywords", "HoldoutKeywords", [name for name in OPTIONS if name not in CommandOptions.declared()]),
    ("CheckKeywords", "TypedDict", [*TABLE_READING, *CHECK.split()]),
    ("RunKeywords", "SplitKeywords", list(OPTIONS)),
]


def annotation(name):
    field, option = OPTIONS[name]
    kinds, takes = get_args(field.type) or [field.type], option.takes
    if str not in kinds:
        return "bool" if bool in kinds else "int"
    others = {
        Takes.INTEGER: "int",
        Takes.NUMBER: "float",
        Takes.BOOLEAN: "bool",
        Takes.TIME: "date | timedelta",
    }
    item = " | ".join(
        [
            "Location" if option.is_path else "str",
            *(type_name for own, type_name in others.items() if own in takes),
        ]
    )
    item = "Any" if Takes.TYPE in takes else item
    types = [item]
    types += [f"Iterable[{item}]"] if field.type == tuple[str, ...] or Takes.LIST in takes else []
    types += ["Mapping[str, Any]"] if Takes.MAPPING in takes or name == "fit_from" else []
    return "Any" if item == "Any" else " | ".join(types)


def test_the_types_are_those_of_the_options():
    page = ROOT / "batchcli" / "api" / "keyword_types.py"
    keywords_of = {"TypedDict": set()}
    text = page.read_text("utf-8").split("\n\nclass ")[0]
    for name, base, names in CLASSES:
        text += f"\n\nclass {name}({base}, total=False):\n"
        own = [keyword for keyword in names if keyword not in keywords_of[base]]
        text += "".join(f"    {keyword}: {annotation(keyword)} | None\n" for keyword in own)
        keywords_of[name] = keywords_of[base].union(names)
    assert_current(page, text)


@pytest.mark.parametrize("name", ["split", "batches", "run", "TableDataset"])
def test_help_shows_each_keyword(name):
    parameters = inspect.signature(getattr(batchcli, name)).parameters
    assert parameters["delimiter"].annotation == str | None
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
