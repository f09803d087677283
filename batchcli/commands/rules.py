"""The table of option rules: every combination of options that is refused, with the reason.

To add a rule, add a `Rule` to the section that fits. `commands/checks.py` applies the sections to a call, and says
how a message is written. A single option's value is checked by its declaration instead (see `core/options.py`).
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from batchcli.commands.checks import Checker, Condition, GivenOptions, Rule, is_inside
from batchcli.core.messages import flag_of, missing_extra
from batchcli.core.paths import is_url
from batchcli.formats import FORMATS
from batchcli.formats.file_names import STDOUT
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions

_CHANGING_RECORDS = (
    "features exclude labels_file rename source_column types dtype encode_labels pad index_column fill scale "
    "categories fit_from concat time_unit embed tokenizer max_length seq_len"
)
_NOT_IN_A_COPY = (*_CHANGING_RECORDS.split(), "window")
_SOURCES_OF_FIELD = {"split": ("splits", "folds", "split_at"), "epoch": ("epochs",)}

# fmt: off


def _needs(option: str, needed: str, why: str = "") -> Rule:
    """Make the rule that `option` can't be given without the option `needed`."""
    message = f"{flag_of(option)} needs {flag_of(needed)}{why}"
    return Rule(needed, lambda call: call.has(option) and not call.has(needed), message)


def _conflict(option: str, other: str, message: str) -> Rule:
    """Make the rule that `option` can't be given beside `other`."""
    return Rule(option, lambda call: call.has(option) and call.has(other), message)


def _each_conflicts(options: str, other: str, message: str) -> Iterator[Rule]:
    """Make that rule for each of several options. In the message, OPTION stands for the option."""
    return (_conflict(option, other, message.replace("OPTION", flag_of(option))) for option in options.split())


def _not_in_a_copy(option: str) -> Rule:
    message = f"LIBSVM output gets each of the input's lines as it is, so {flag_of(option)} can't apply"
    return Rule(option, lambda call: call.copies_lines and call.has(option), message)


def _not_in_a_stream(option: str, typed: str, is_given: Condition) -> Rule:
    message = f"{typed} needs the whole input, and `--stream` makes one pass as rows arrive"
    return Rule(option, lambda call: call.order.stream and is_given(call), message)


def _needs_all_rows(options: str) -> Iterator[Rule]:
    for option in options.split():
        yield _not_in_a_stream(option, flag_of(option), _is_set(option))


def _is_set(option: str) -> Condition:
    return lambda call: call.value_of(option)


def _needs_seed(option: str) -> Rule:
    return Rule("seed", lambda call: call.has(option) and call.order.draws_seed,
                f"{flag_of(option)} needs `--seed`: separate runs must agree on what is random")


def _needs_field(field: str, is_needed: Condition, why: str, other_way: str = "") -> Rule:
    """Make the rule that the name of --output-file must have a field such as {split}."""
    return Rule(f"{field} field", lambda call: field not in call.fields and is_needed(call),
                why + "; {how_to_name} {{" + field + "}} in the name" + other_way,
                follows=["output_file", "output", *_SOURCES_OF_FIELD.get(field, ())])


def _needs_tokenizer(option: str) -> Rule:
    return Rule("tokenizer", lambda call: call.has(option) and call.lacks_tokenizer,
                f"{flag_of(option)} needs `--tokenizer`")


def _is_given_for_token_file(option: str, call: GivenOptions) -> bool:
    return call.order.is_token_file and call.has(option)


def _needs_json_lines(option: str) -> Rule:
    return Rule(option, lambda call: call.makes_table and call.has(option),
                f"with {flag_of(option)}, `--attach` writes only JSON Lines, to stdout or `-O`; "
                "batchcli split converts them to other formats")


STREAM = [
    *_needs_all_rows(
        "num_batches partition_by weights stratify stratify_bins group replacement num_samples mix dedupe dedupe_by "
        "splits folds time split_at gap not_in near max_per_class "
        "start_epoch seq_len labels_file scale categories encode_labels dry_run"),
    _not_in_a_stream("epochs", "`--epochs`", lambda call: (call.order.epochs or 1) > 1),
    _not_in_a_stream("sampler", "`--sampler {order.sampler}`", lambda call: (
        call.order.sampler not in (None, "sequential", "random"))),
    Rule("max_tokens", lambda call: call.order.stream and "length" in call.order.cutting_keys,
         "without `--max-tokens`, `--length` sorts the rows into buckets, which needs the whole input, "
         "and `--stream` makes one pass as rows arrive", follows=["sampler"]),
    _not_in_a_stream("oversize", "`--oversize split`", lambda call: call.order.oversize == "split"),
    _not_in_a_stream("rng", "`--rng {order.rng}`", lambda call: call.has("rng")),
    _not_in_a_stream("uneven", "`--uneven {order.uneven}`", lambda call: call.order.uneven in ("spread", "pad")),
    _not_in_a_stream("fill", "`--fill {fill_statistic}`", lambda call: call.fill_statistic),
    _conflict("cluster", "stream", "`--stream` runs on one machine, so leave out `--cluster`"),
]

HOLDOUTS = [
    *_each_conflicts("splits split_at", "folds", "OPTION and `--folds` are two kinds of holdout; use one"),
    Rule("fold", lambda call: call.has("folds") != call.has("fold") and not call.writes_all_folds,
         "`--folds K` and `--fold I` go together: fold I is the validation split. With {{fold}} in the name of `-O`, "
         "every fold is written", follows=["output_file"]),
    Rule("fold", lambda call: call.order.folds and (call.order.fold or 0) >= call.order.folds,
         "`--fold` counts from 0, so it must be below `--folds {order.folds}`, not {order.fold}"),
    Rule("splits", lambda call: call.has("split_at") and len(call.order.split_names) != call.periods,
         "`--split-at` makes {periods} splits; give `--splits` a name for each, as in A,B,C"),
    Rule("splits", lambda call: call.has("only") and not call.order.split_names,
         "`--only` needs `--splits` or `--folds`"),
    Rule("only", lambda call: call.has("only") and call.order.only not in call.order.split_names,
         "`--only` must be one of {split_list}, not {order.only!q}", follows=["splits", "folds", "split_at"]),
    Rule("stratify", lambda call: call.order.is_hashed and call.holdout_ignores("stratify"),
         "`--split-order hash` promises that no row changes its split as the table grows, but exact shares for "
         "`--stratify` would move old rows as new ones come; without it, each class gets its share on average"),
    Rule("stratify", lambda call: call.holdout_ignores("stratify"),
         "{holdout_flag} cuts {order.holdout_rule.how}, so it can't also `--stratify`"),
    Rule("group", lambda call: call.holdout_ignores("group"),
         "`--time` cuts in time order, so it can't also `--group`; to hold out the latest rows of each group, "
         "use `--series` instead, with a row count as in `--splits train=rest,test=1`"),
    Rule("stratify", lambda call: (
        call.has("stratify_bins") and not (call.has("stratify") or call.order.uses_classes)),
         "`--stratify-bins` needs `--stratify COL`", follows=["sampler"]),
    _needs("split_at", "time", " to name the column of times"),
    _needs("gap", "time", " to name the column of times"),
    _conflict("split_order", "time", "`--time` cuts in its own order, so leave out `--split-order`"),
    Rule("split_order", lambda call: (
        call.order.is_hashed and any(isinstance(split.size, int) for split in call.order.split_sizes)),
         "`--split-order hash` can't meet a row count, since no row's split depends on the others; "
         "give shares such as .8"),
    Rule("splits", lambda call: call.has("gap") and not call.order.split_names,
         "`--gap` needs a cut: `--splits`, `--split-at` or `--folds`"),
    Rule("splits", lambda call: call.split_before_training,
         "`--time` fills the splits from the oldest rows on, so {training_split!q} would hold the future of "
         "{split_before_training!q}; put {training_split!q} first in `--splits`"),
]

TIME_SERIES = [
    _needs("series", "time", " to name the column of times"),
    _needs("window", "time", " to name the column of times"),
    *(_needs(option, "window") for option in ("horizon", "stride", "step")),
    *_each_conflicts("tokenizer seq_len", "window", "`--window` and OPTION each decide what a sample is; use one"),
    *_each_conflicts("length max_tokens max_length", "window",
                     "all samples of `--window` have one length, so leave out OPTION"),
    Rule("splits", lambda call: (
        call.order.cuts_each_series and sum(not isinstance(size, int) for _, size in call.order.split_sizes) > 1),
         "with `--series`, row counts cut each series by itself and shares cut all at one time, so `--splits` "
         "can't mix them; give counts and one NAME=rest, or only shares"),
]

LEAKS = [
    _needs("match", "not_in", ", the table to compare with; `--dedupe-by` compares the input's own rows"),
    _needs("overlap", "not_in", ", the table whose passages to look for"),
    Rule("near", lambda call: call.has("near") and not (
        call.has("dedupe") or call.has("not_in") or call.order.split_names),
         "`--near` says which texts count as equal, so it needs `--dedupe`, `--not-in` or a holdout",
         follows=["splits", "folds", "split_at"]),
    Rule("near", lambda call: call.groups_similar_rows and call.has("time"),
         "`--time` cuts in time order, so it can't keep similar rows in one split; `--dedupe` keeps the earliest"),
    Rule("near", lambda call: call.groups_similar_rows and call.order.is_hashed,
         "`--split-order hash` promises that no row changes its split, but with `--near` a new row could join two "
         "groups from different splits; add `--dedupe`"),
]

CHECK_COMMAND = [
    Rule("output_file", lambda call: call.has("output_file") and (call.uses_stdout or call.fields),
         "check writes one file beside its report, so `--output-file` takes a plain name; `--json` is for programs"),
]

# The options that decide whether a key column such as --group asks for a cutter.
_USERS_OF_KEYS = ["sampler", "splits", "folds", "split_at", "max_tokens"]

DRAWING = [
    Rule("sampler", lambda call: call.order.sampler == "sequential" and call.reordering_option,
         "{reordering_option} conflicts with `--sampler sequential`, which gives each row once, in file order; "
         "leave one out", follows=_USERS_OF_KEYS),
    Rule("weights", lambda call: call.order.sampler == "weighted" and not call.has("weights"),
         "`--sampler weighted` needs `--weights COL`"),
    Rule("weights", lambda call: call.order.sampler == "balanced" and call.has("weights"),
         "`--weights` and `--sampler balanced` each say how often a row is drawn; use one"),
    Rule("mix", lambda call: call.order.sampler == "balanced" and call.has("mix"),
         "`--mix` gives each input its share of an epoch, and `--sampler balanced` each class; use one"),
]

CUTTING = [
    _conflict("max_per_class", "window", "`--max-per-class` would leave holes in the series that `--window` cuts"),
    Rule("sampler", lambda call: len(call.regrouping_options) > 1,
         "{regrouping_options[0]} and {regrouping_options[1]} each decide which rows share a batch; use one",
         follows=_USERS_OF_KEYS),
    Rule("group", lambda call: call.order.sampler == "grouped" and not call.has("group"),
         "`--sampler grouped` needs `--group COL`"),
    Rule("length", lambda call: call.order.sampler in ("bucketed", "packed") and call.lacks_lengths,
         "`--sampler {order.sampler}` needs `--length COL`"),
    Rule("length", lambda call: call.has("max_tokens") and call.lacks_lengths,
         "`--max-tokens` needs `--length` to name the column that holds each row's tokens, or `--tokenizer`"),
    Rule("max_tokens", lambda call: call.order.sampler == "packed" and not call.has("max_tokens"),
         "`--sampler packed` needs `--max-tokens N`, the size of a pack"),
    Rule("budget", lambda call: call.order.sampler == "packed" and call.order.budget == "padded",
         "`--sampler packed` joins unlike lengths, which would be mostly padding; "
         "`--budget padded` suits `--sampler bucketed`"),
    Rule("max_bytes", lambda call: call.order.sampler == "packed" and call.has("max_bytes"),
         "`--sampler packed` fills batches by tokens, so it takes no `--max-bytes`"),
    *_each_conflicts("batch_size max_tokens max_bytes", "num_batches",
                     "`--num-batches` sets the size of each batch, so it conflicts with OPTION"),
    Rule("stratify", lambda call: call.order.cutter_name == "stratified" and call.cap_option,
         "{cap_option} ends a batch wherever it is full, so the batch can't be given the class mix; "
         "use `--batch-size` or `--num-batches`", follows=_USERS_OF_KEYS),
    Rule("num_batches", lambda call: call.has("num_batches") and call.order.keeps_groups_whole,
         "whole groups can't make the equal batches of `--num-batches`; `--folds` keeps groups whole",
         follows=_USERS_OF_KEYS),
    Rule("drop_last", lambda call: call.has("drop_last") and call.size_option,
         "`--drop-last` has no meaning with {size_option}, where batches have no fixed size; "
         "to even out ranks, use `--uneven drop`", follows=["batch_size"]),
]

RANKS_AND_RESUMING = [
    _needs("rank", "world_size"),
    Rule("rank", lambda call: call.has("rank") and (call.order.rank or 0) >= (call.order.world_size or 1),
         "`--rank` counts from 0, so it must be below `--world-size {order.world_size}`, not {order.rank}"),
    Rule("start_epoch", lambda call: not call.order.epoch_range,
         "`--start-epoch` counts from 0, so it must be below `--epochs {order.epochs}`"),
    _conflict("start_sample", "start_batch", "`--start-batch` and `--start-sample` both say where to resume; use one"),
    Rule("uneven", lambda call: (call.order.num_batches or 0) % (call.order.world_size or 1) and not call.has("uneven"),
         "`--num-batches` does not divide among {order.world_size} ranks; take a multiple, or `--uneven keep`"),
    *map(_needs_seed, ["rank", "only", "fold", "start_epoch", "start_batch", "start_sample"]),
]

_AS_TORCH = "`--rng torch` with `--world-size` follows DistributedSampler, which "

OTHER_LIBRARIES = [
    Rule("seed", lambda call: call.order.rng == "sklearn" and (call.order.seed or 0) >= 2**32,
         "with `--rng sklearn`, `--seed` must be at most 4294967295, not {order.seed}"),
    Rule("rng", lambda call: call.has("rng") and (
        not call.order.has_one_row_order or call.has("mix")
        or (call.order.resamples and call.order.rng != "torch")),
         "`--rng {order.rng}` has no order for this sampling to reproduce; leave it out", follows=_USERS_OF_KEYS),
    Rule("rng", lambda call: call.order.deals_rows and call.order.resamples,
         _AS_TORCH + "neither weights nor resamples"),
    Rule("rng", lambda call: call.order.deals_rows and call.order.has_other_cut,
         _AS_TORCH + "deals rows to the ranks in batches of one size, so it can't take {cut_option}"),
    Rule("uneven", lambda call: call.order.deals_rows and call.order.uneven in ("spread", "keep"),
         _AS_TORCH + "knows only `--uneven pad` and drop"),
]

READING = [
    Rule("inputs", lambda call: not call.source.inputs,
         "give an input: a file, a folder, a glob, or - for standard input"),
    Rule("inputs", lambda call: [*call.source.inputs, call.source.labels_file].count("-") > 1,
         "standard input (-) can be read only once"),
    _needs("on", "labels_file", ": it names the key by which the two tables are matched"),
    _needs("keep_key", "on"),
    _needs("labels_header", "labels_file"),
]

COLUMNS = [
    Rule("mix", lambda call: call.has("mix") and len(call.order.mix_shares) != len(call.source.inputs),
         "`--mix` has {weight_count} for {input_count}; a folder or a quoted glob is one input"),
    Rule("on", lambda call: call.has("unmatched") and not call.may_have_unmatched_rows,
         "`--unmatched` needs `--on` or `--fit-from`{or_label_classes}; `--unmatched drop` needs only a label, "
         "without `--window`"),
    *_each_conflicts("fill scale categories", "fit_from",
                     "`--fit-from` takes the earlier run's figures, so leave out OPTION"),
    *_each_conflicts("concat pad verbatim", "window",
                     "`--window` makes each sample from a fixed number of rows, so OPTION can't apply"),
    Rule("label", lambda call: call.order.horizon and not any(map(call.has, ("label", "labels_file", "fit_from"))),
         "`--horizon` needs `--label` to name the column to forecast"),
    Rule("time", lambda call: call.output.has_rule("fill", "previous") and not call.has("time"),
         "`--fill previous` needs `--time` to know which row is earlier"),
    Rule("series", lambda call: call.output.has_rule("scale", "series") and not call.has("series"),
         "`--scale series` needs `--series` to name the columns that tell the series apart"),
    Rule("categories", lambda call: call.output.rules("categories").general == "calendar",
         "the rule calendar is for a column of dates; name it, as in `--categories COL=calendar`"),
    Rule("fit_from", lambda call: call.has("fit_from") and call.label_classes is not None,
         "`--fit-from` has its own label codes, so leave out label_classes"),
    _needs("position_ids", "concat"),
    Rule("length", lambda call: call.has("concat") and call.lacks_lengths,
         "`--concat` needs `--length` to know which lists to join"),
    *_each_conflicts("concat pad", "max_bytes",
                     "with OPTION, a row's size depends on its batch; use `--max-tokens`, not `--max-bytes`"),
    *_each_conflicts(_CHANGING_RECORDS, "verbatim", "`--verbatim` leaves each record as it is, so OPTION can't apply"),
    *map(_not_in_a_copy, _NOT_IN_A_COPY),
]

# These are applied again if --fit-from turns out to bring no tokeniser.
NEEDING_A_TOKENIZER = [
    *map(_needs_tokenizer, ["tokenize", "completion", "eos", "special_tokens", "missing_text"]),
    Rule("tokenizer", lambda call: "auto" in call.output.pad and call.lacks_tokenizer,
         "`--pad auto` needs `--tokenizer`; for ready lists, give the id to pad with, as in `--pad 0`"),
    Rule("length", lambda call: call.lacks_lengths and (
        call.has("max_tokens") or call.has("concat") or call.order.sampler in ("bucketed", "packed")),
         "these options need `--length` to name the column that holds each row's tokens, or `--tokenizer`"),
]

TOKENS = [
    *NEEDING_A_TOKENIZER,
    _needs("mix_by", "mix"),
    Rule("num_samples", lambda call: call.has("mix") and call.order.mixes_by_tokens and call.has("num_samples"),
         "`--num-samples` counts rows, but here `--mix` counts tokens; pass `--mix-by rows`, or use `--max-batches`"),
    Rule("oversize", lambda call: call.order.oversize == "truncate" and not (
        call.has("max_length") or (call.has("max_tokens") and (call.has("concat") or not call.lacks_tokenizer))),
         "`--oversize truncate` needs `--max-length`, or `--concat` and `--max-tokens`"),
    Rule("oversize", lambda call: call.order.oversize == "split" and not call.order.row_token_cap,
         "`--oversize split` needs `--max-length` or `--max-tokens`"),
    Rule("oversize", lambda call: call.order.oversize == "alone" and call.has("max_length"),
         "`--oversize alone` would let a row exceed `--max-length`; use truncate, drop or split"),
    *_each_conflicts("concat max_tokens partition_by", "seq_len",
                     "`--seq-len` joins all rows into samples of one length, so it can't take OPTION"),
    Rule("sampler", lambda call: call.has("seq_len") and call.regrouping_options,
         "{regrouping_options[0]} decides which rows share a batch, but `--seq-len` makes batches of samples, "
         "not of rows", follows=_USERS_OF_KEYS),
    Rule("dtype", lambda call: (
        call.order.is_token_file and call.order.stream and call.lacks_tokenizer and not call.has("dtype")),
         "a stream's highest id is not known at its start, so a token file needs `--dtype uint16` or a wider type"),
    *(Rule(option, partial(_is_given_for_token_file, option),
           f"a token file holds only the ids, end to end, so it can't take {flag_of(option)}")
      for option in ("label", "concat", "pad")),
]

# These are applied again once the input is open, since the output's format may be the input's.
FORMAT = [
    Rule("output_file", lambda call: call.file_suffix and not call.output.choose_format(),
         "`--output-file`: batchcli writes no {file_suffix!q} files; "
         "use .csv, .tsv, .jsonl, .txt, .svm, .parquet, .arrow, .npz, .tar or .bin, or pass `--format`"),
    Rule("compression", lambda call: call.format and call.file_codec and not call.format.is_text,
         "`--output-file`: its name says {file_codec}, which does not fit {format.name}"),
    Rule("compression", lambda call: call.file_codec and call.output.compression not in (None, call.file_codec),
         "`--output-file`: its name says {file_codec}, which does not fit `--compression {output.compression}`"),
    Rule("compression", lambda call: call.format and call.output.compression not in (None, *call.format.codecs),
         "`--compression` for {format.name} shards must be one of {codec_list}, not {output.compression!q}"),
    Rule("concat", lambda call: call.has("concat") and call.format and call.format.is_one_text_column,
         "lines of text can't hold the lists of `--concat`; use `--format parquet` or jsonl"),
    Rule("window", lambda call: call.has("window") and call.format and call.format.is_one_text_column,
         "lines of text can't hold the lists of `--window`; use `--format parquet` or npz"),
    Rule("pad", lambda call: call.has("concat") and call.format and call.format.is_one_array and not call.has("pad"),
         "the packs of `--concat` differ in length, and an array has one width; pass `--pad VALUE`"),
    Rule("format", lambda call: call.format and call.format.is_one_array and call.uses_stdout,
         "an {format.name} file can't be written in pieces; name one with `-O`, or a folder with `-o DIR`"),
    Rule("format", lambda call: call.output.copies_files and not (call.output.file or "").endswith(("/", os.sep)),
         "`--format files` copies each row's files, so it needs `-O DIR/`, with the slash"),
    Rule("output_file", lambda call: call.output.copies_files and is_url(call.output.file or ""),
         "files are copied only to a local folder; `-O URL/NAME.tar` or `-o URL` writes them to a store"),
    Rule("stream", lambda call: call.output.copies_files and call.order.stream,
         "a folder of copies appears only once it is whole, so leave out `--stream`"),
    Rule("link", lambda call: call.has("link") and not call.output.copies_files,
         "`--link` needs `-O DIR/`, with the slash, to name the folder for the links"),
    Rule("format", lambda call: call.format and not call.format.decoder and call.has("output"),
         "a shard folder can't hold {format.name} files; "
         "`-O 'NAME-{{batch}}{format.extension}'` writes one for each batch"),
    Rule("format", lambda call: call.format and call.format.companion_suffix and (
        not call.has("output") and call.file_suffix != ".bin"),
         "`--format {format.name}` writes NAME.bin and NAME.idx, so it needs `-O NAME.bin`"),
    Rule("verbatim", lambda call: call.output.is_only_copied and call.input_format and not call.can_copy_records,
         "a {format.name} file is written only from the lines of another, and the input is {input_format}"),
    Rule("verbatim", lambda call: call.has("verbatim") and call.input_format and not call.can_copy_records,
         "`--verbatim` copies JSON Lines, plain text or LIBSVM to their own format, "
         "not {input_format} to {format.name}"),
]

PLACES = [
    _conflict("output_file", "output", "`-o` writes a folder and `-O` plain files; use one"),
    _conflict("manifest", "output", "the folder of `-o` has its own manifest, so leave out `--manifest`"),
    Rule("output_file", lambda call: call.writes_one_file_twice,
         "`--output-file`, `--manifest` and `--rejects` each need a file of their own"),
    Rule("output", lambda call: call.folder_named_like_a_file,
         "`-o` writes a folder of shards, but {folder_named_like_a_file} is named like a file; "
         "`-O {folder_named_like_a_file}` writes one file, and `-o {folder_named_like_a_file}/` the folder"),
    Rule("temp_dir", lambda call: is_inside(call.run.temp_dir, call.output.output),
         "`--temp-dir` can't be inside the output folder, which holds only shards"),
    Rule("splits", lambda call: "split" in call.fields and not call.order.split_names,
         "{{split}} in `--output-file` needs `--splits` or `--folds`"),
    Rule("folds", lambda call: "fold" in call.fields and not call.has("folds"),
         "{{fold}} in `--output-file` needs `--folds`"),
    Rule("inputs", lambda call: call.writes_all_folds and "-" in (*call.source.inputs, call.source.labels_file),
         "each fold reads the input anew, but standard input can be read only once; save it to a file first"),
    Rule("manifest", lambda call: call.writes_all_folds and "{fold}" not in (call.output.manifest or "{fold}"),
         "each fold has a manifest of its own, so put {{fold}} in the name of `--manifest`"),
    Rule("rejects", lambda call: call.writes_all_folds and call.has("rejects") and not call.has("overwrite"),
         "each fold writes the file of `--rejects` anew, so pass `--overwrite`"),
    Rule("world_size", lambda call: "rank" in call.fields and not call.has("world_size"),
         "{{rank}} in `--output-file` needs `--world-size`"),
    Rule("partition_by", lambda call: "partition" in call.fields and not call.has("partition_by"),
         "{{partition}} in `--output-file` needs `--partition-by`"),
    _needs_field("split", lambda call: call.must_keep_apart and call.has_several_splits,
                 "the splits would be mixed in one file", ", or pick one with `--only`"),
    _needs_field("rank", lambda call: call.must_keep_apart and call.has_several_ranks,
                 "the ranks would be mixed in one file", ", or pick one with `--rank`"),
    _needs_field("epoch", lambda call: "batch" in call.fields and call.order.epoch_range[1:],
                 "each epoch numbers its batches from 0"),
]

SPLIT_COMMAND = [
    _not_in_a_stream("resume", "`--resume`", lambda call: call.has("resume") and not call.uses_stdout),
    Rule("cluster", lambda call: call.has("cluster") and call.uses_stdout,
         "`--cluster` needs `-o DIR` or `-O PATH`: its workers write the files, and no row comes back here"),
    Rule("batches_per_shard", lambda call: (
        call.has("max_bytes") and call.has("output") and call.has("batches_per_shard")),
         "`--max-bytes` caps a batch, so `--batches-per-shard` would make larger files"),
    # Where cutting the rows is the whole job, the cuts must show in the output.
    _needs_field("partition", lambda call: (
        call.writes_plain_rows and call.has("partition_by") and "batch" not in call.fields),
                 "the partitions of `--partition-by` would be mixed in one file"),
    _needs_field("batch", lambda call: call.writes_plain_rows and call.has("num_batches"),
                 "`--num-batches` cuts batches, which would be joined again in one file"),
    _needs_field("batch", lambda call: call.writes_plain_rows and call.has("max_bytes"),
                 "`--max-bytes` cuts batches, which would be joined again in one file"),
]

RUN_COMMAND = [
    Rule("output_file", lambda call: "fold" in call.fields, "only split writes every fold; here, pass `--fold I`"),
    Rule("output_file", lambda call: call.output.copies_files,
         "`-O DIR/` copies files, which only batchcli split does; name a file for the commands' output"),
    Rule("cluster", lambda call: call.has("cluster"), "commands run on this machine, so leave out `--cluster`"),
    Rule("resume", lambda call: call.has("resume"), "`--journal DIR` keeps finished batches, so leave out `--resume`"),
    Rule("temp_dir", lambda call: is_url(call.run.temp_dir or ""),
         "commands read and write local files, so `--temp-dir` can't be a URL"),
    Rule("journal", lambda call: is_inside(call.command.journal, call.output.output),
         "`--journal` can't be inside the output folder, which holds only shards"),
    Rule("attach", lambda call: not call.has("attach") and call.asks_for_table,
         "the commands' output is written as it is, end to end; `--attach` makes a table of it, "
         "and `--batch-format` says what they are given"),
    Rule("compression", lambda call: (
        not call.makes_table and call.output.compression not in (None, *FORMATS["jsonl"].codecs)),
         f"`--compression` for this output must be one of {', '.join(FORMATS['jsonl'].codecs)}, "
         "not {output.compression!q}", follows=["attach"]),
    Rule("attach", lambda call: not call.makes_table and (call.has("batches_per_shard") or call.has("escape_formulas")),
         "`--batches-per-shard` and `--escape-formulas` are for the shards and tables of `--attach`"),
    Rule("format", lambda call: call.has("attach") and call.format and call.format.is_one_text_column,
         "lines of text hold one column, and `--attach` adds another; without it, the output is the command's own"),
    Rule("format", lambda call: call.has("attach") and (call.output.is_only_copied or call.copies_lines),
         "LIBSVM output holds only the input's lines, so it has no place for the results of `--attach`"),
    Rule("verbatim", lambda call: (
        call.has("attach") and call.has("verbatim") and (call.makes_table or call.has("batch_format"))),
         "with `--attach`, `--verbatim` is for JSON Lines in and out"),
    *map(_needs_json_lines, ["stream", "pad", "concat"]),
]

SPLIT_FUNCTION = [
    Rule("output", lambda call: call.uses_stdout,
         "split() needs `--output FOLDER` or `--output-file PATH`; batches() yields the batches instead"),
]

BATCHES_FUNCTION = [
    Rule("output", lambda call: call.has("output"),
         "batches() writes nothing, so it takes no output; split() writes shards"),
    Rule("output_file", lambda call: not (call.output.writes_lines or call.has("output")),
         "batches() yields dicts, so it takes no output_file, format or verbatim; split() writes files"),
]

RUN_FUNCTION = [
    Rule("format", lambda call: call.uses_stdout and (
        call.output.output_file == STDOUT or call.has("format") or call.has("compression")),
         "run() returns the output unless output or output_file names a place, so it takes no format or compression"),
]

PLOT = [
    Rule("plot format", lambda call: call.plot is not None and call.plot_format not in ("png", "svg", "pdf"),
         "`--plot` needs a file that ends in .png, .svg or .pdf, not {plot!q}"),
    Rule("plot folder", lambda call: call.missing_plot_folder, "`--plot`: there is no folder {missing_plot_folder!q}"),
    Rule("plot library", lambda call: call.plot is not None and not find_spec("matplotlib"),
         missing_extra("`--plot`", "matplotlib", "plot")),
    Rule("label", lambda call: call.plots_bare_table, "`--plot` draws a table's class mix, so it needs `--label`"),
]

# fmt: on

ORDER = [*STREAM, *HOLDOUTS, *LEAKS, *TIME_SERIES, *DRAWING, *CUTTING, *RANKS_AND_RESUMING, *OTHER_LIBRARIES]
TABLE = [*READING, *ORDER, *COLUMNS, *TOKENS]
SPLIT = [*TABLE, *FORMAT, *PLACES, *SPLIT_COMMAND]
RUN = [*RUN_COMMAND, *TABLE, *PLACES]


def check_order(order: OrderOptions) -> OrderOptions:
    """Return a sampler's options, or raise OptionError for their faults."""
    Checker(GivenOptions(order=order)).apply(ORDER).raise_faults()
    return order


def check_inspect(call: GivenOptions) -> None:
    """Raise OptionError for the faults of a call of `inspect`."""
    Checker(call).apply([*READING, *NEEDING_A_TOKENIZER, *PLOT]).raise_faults()


def check_leak_search(call: GivenOptions) -> None:
    """Raise OptionError for the faults of a call of `check`."""
    Checker(call).apply([*READING, *CHECK_COMMAND, *FORMAT]).raise_faults()


def check_recorded(source: InputOptions, order: OrderOptions, output: OutputOptions) -> None:
    """Raise OptionError for the faults of the options in a manifest."""
    Checker(GivenOptions(source, order, output)).apply([*READING, *ORDER]).raise_faults()


def check_table(call: GivenOptions) -> None:
    """Raise OptionError for the faults of a call that makes a table, whatever its output is."""
    Checker(call).apply(TABLE).raise_faults()


def check_split(call: GivenOptions, own_rules: Sequence[Rule] = ()) -> None:
    """Raise OptionError for the faults of a call of `split`. A Python function adds its `own_rules`."""
    Checker(call).apply([*own_rules, *SPLIT]).raise_faults()
    _check_rejects(call, may_be_rerun=call.run.resume and not call.uses_stdout)


def check_run(call: GivenOptions, own_rules: Sequence[Rule] = ()) -> None:
    """Raise OptionError for the faults of a call of `run`. The Python function adds its `own_rules`."""
    checker = Checker(replace(call, is_run=True)).apply([*own_rules, *RUN])
    # Without --attach, the output is the command's own bytes, in a file of any name.
    if checker.call.has("attach"):
        checker.apply(FORMAT)
    batch_output = checker.call.command.batch_output(checker.call.output)
    checker.apply(FORMAT, replace(checker.call, output=batch_output)).raise_faults()
    _check_rejects(call, may_be_rerun=call.has("journal"))


def check_format(order: OrderOptions, output: OutputOptions, input_format: str) -> None:
    """Raise OptionError if the options do not fit the output's format, now that the input's is known."""
    Checker(GivenOptions(order=order, output=output, input_format=input_format)).apply(FORMAT).raise_faults()


def find_option_against_copying(
    source: InputOptions, order: OrderOptions, output: OutputOptions
) -> str | None:
    """Return the flag of an option with which the input's lines can't be copied by default, if one is given.

    A stream is among those, since its format is not known before it is read.
    """
    return GivenOptions(source, order, output).first_flag([*_NOT_IN_A_COPY, "stream"])


def check_without_tokenizer(order: OrderOptions, output: OutputOptions) -> None:
    """Raise OptionError for options that need a tokeniser, once it is known that the call has none."""
    Checker(GivenOptions(order=order, output=replace(output, fit_from=None))).apply(
        NEEDING_A_TOKENIZER
    ).raise_faults()


def _check_rejects(call: GivenOptions, may_be_rerun: bool) -> None:
    if call.has("rejects") and not call.run.overwrite:
        from batchcli.read.rejects import check_rejects_replaceable

        check_rejects_replaceable(call.source, may_be_rerun)
