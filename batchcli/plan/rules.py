"""The combinations of Order options that have no meaning, each with the reason."""

from typing import TYPE_CHECKING

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, flag_of, quoted
from batchcli.core.options import check_choice, check_range, items, refuse
from batchcli.core.split_roles import is_evaluation_name, training_split
from batchcli.plan.holdouts.splits import parse_gap, parse_splits, parse_weights
from batchcli.plan.samplers import SAMPLERS, samplers_with

if TYPE_CHECKING:
    from batchcli.plan.options import OrderOptions

MOST_PARTITION_COLUMNS = 8


def check_order(options: "OrderOptions") -> None:
    _check_ranges(options)
    if options.stream:
        options.check_streamable()
    _check_sampler(options)
    _check_cuts(options)
    _check_holdout(options)
    _check_time(options)
    _check_mix(options)
    _check_packing(options)
    _check_rng(options)
    if options.seed is None and options.is_random and not options.is_hashed:
        for name in ("rank", "only", "fold", "start_epoch", "start_batch", "start_sample"):
            refuse(
                getattr(options, name) is not None,
                f"{flag_of(name)} needs {flag('--seed')}: separate runs must agree on what is random",
            )


def _check_holdout(options: "OrderOptions") -> None:
    refuse(
        options.splits is not None and options.folds is not None,
        f"{flag('--splits')} and {flag('--folds')} are two kinds of holdout; use one",
    )
    refuse(
        (options.folds is None) != (options.fold is None),
        f"{flag('--folds K')} and {flag('--fold I')} go together: fold I is the validation split",
    )
    check_range(flag("--fold"), options.fold, 0, (options.folds or 1) - 1)
    names = options.split_names
    refuse(
        options.only is not None and not names,
        f"{flag('--only')} needs {flag('--splits')} or {flag('--folds')}",
    )
    check_choice(flag("--only"), options.only, names)
    rule = options.holdout_rule
    asked_by = flag("--split-order", options.split_order) if options.time is None else flag("--time")
    for key in ("stratify", "group") if names else ():
        refuse(
            key in options.keys and key not in (*rule.heeds, options.sampler_kind.key),
            f"{asked_by} cuts {rule.how}, so it can't also {flag_of(key)}",
        )
    refuse(
        options.stratify_bins and options.stratify is None and options.sampler_kind.key != "stratify",
        f"{flag('--stratify-bins')} needs {flag('--stratify COL')}",
    )
    if options.is_hashed and options.splits is not None and options.time is None:
        refuse(
            any(isinstance(it.size, int) for it in parse_splits(options.splits)),
            f"{asked_by} can't meet a row count, since no row's split depends on the others; give shares such as .8",
        )


def _check_time(options: "OrderOptions") -> None:
    for name in filter(options.is_given, ("split_at", "gap")):
        refuse(options.time is None, f"{flag_of(name)} needs {flag('--time COL')}")
    refuse(
        options.time is not None and options.is_given("split_order"),
        f"{flag('--time')} cuts in its own order, so leave out {flag('--split-order')}",
    )
    refuse(
        options.split_at is not None and options.folds,
        f"{flag('--split-at')} and {flag('--folds')} are two kinds of holdout; use one",
    )
    if options.gap is not None:
        parse_gap(options.gap)
        refuse(
            not options.split_names,
            f"{flag('--gap')} needs a cut: {flag('--splits')}, {flag('--split-at')} or {flag('--folds')}",
        )


def refuse_training_on_the_future(options: "OrderOptions") -> None:
    """Refuse a cut in time that holds out rows from before the training rows.

    This is no rule of `check_order`, because a folder that an older release wrote that way must still open.
    """
    names = options.split_names
    training = training_split(names)
    if options.time is None or training is None or training == names[0]:
        return
    earlier = names[: names.index(training)]
    held_out = earlier if training == names[-1] else list(filter(is_evaluation_name, earlier))
    if held_out:
        raise OptionError(
            f"{flag('--time')} fills the splits from the oldest rows on, so {quoted(training)} would hold "
            f"the future of {quoted(held_out[0])}",
            f"put {quoted(training)} first in {flag('--splits')}",
        )


def _check_mix(options: "OrderOptions") -> None:
    if options.mix is None:
        return
    parse_weights(options.mix)
    mix, name = flag("--mix"), options.sampler_name
    refuse(
        not options.sampler_kind.mixes, f"{mix} and the {name} sampler each choose an epoch's rows; use one"
    )
    refuse(
        options.replacement,
        f"{mix} repeats no row until its input has used them all, so it takes no {flag('--replacement')}",
    )


def _check_packing(options: "OrderOptions") -> None:
    if options.sampler_name != "packed":
        return
    packed = flag("--sampler packed")
    refuse(options.max_tokens is None, f"{packed} needs {flag('--max-tokens N')}, the size of a pack")
    refuse(
        options.budget == "padded",
        f"{packed} joins unlike lengths, which would be mostly padding; "
        f"{flag('--budget padded')} suits {flag('--sampler bucketed')}",
    )
    refuse(
        options.max_bytes is not None,
        f"{packed} fills batches by tokens, so it takes no {flag('--max-bytes')}",
    )


def _check_ranges(options: "OrderOptions") -> None:
    if options.rng == "sklearn":
        check_range(flag("--seed"), options.seed, 0, 2**32 - 1)
    refuse(
        not options.epoch_range,
        f"{flag('--start-epoch')} must be below {flag('--epochs', options.epochs)}, which counts from epoch 0",
    )
    refuse(
        options.rank is not None and options.world_size is None,
        f"{flag('--rank')} needs {flag('--world-size')}",
    )
    refuse(
        options.start_batch is not None and options.start_sample is not None,
        f"{flag('--start-batch')} and {flag('--start-sample')} both say where to resume; use one",
    )
    check_range(flag("--rank"), options.rank, 0, (options.world_size or 1) - 1)


def _check_sampler(options: "OrderOptions") -> None:
    name, kind, max_tokens = options.sampler_name, options.sampler_kind, flag("--max-tokens")
    refuse(
        options.shuffle and name == "sequential",
        f"{flag('--shuffle')} conflicts with {flag('--sampler sequential')}; leave one out",
    )
    for key in options.spare_keys():
        users = " or ".join(samplers_with(key))
        refuse(
            kind.key != key,
            f"{flag_of(key)} is for the {users} sampler, and can't be combined with the {name} one",
        )
    # The classes default to the label.
    if kind.key and kind.key != "stratify":
        refuse(kind.key not in options.keys, f"{flag('--sampler', name)} needs {flag_of(kind.key, 'COL')}")
    if (options.replacement or options.num_samples) and not (kind.resamples or options.mix):
        *others, last = (name for name, it in SAMPLERS.items() if it.resamples)
        raise OptionError(
            f"{flag('--replacement')} and {flag('--num-samples')} are for {', '.join(others)} and {last}: "
            f"{name} gives each row once"
        )
    if options.max_tokens is not None:
        refuse(
            options.length is None, f"{max_tokens} needs {flag('--length COL')}, to count each row's tokens"
        )
        refuse(
            kind.key == "stratify",
            f"{max_tokens} varies the batch size, so it can't keep a {name} class mix",
        )
        refuse(
            options.drop_last,
            f"{flag('--drop-last')} has no meaning with {max_tokens}, where no size is the full one; "
            f"for ranks, use {flag('--uneven drop')}",
        )


def _check_rng(options: "OrderOptions") -> None:
    if options.rng != "native":
        refuse(
            not options.sampler_kind.has_foreign_order
            or options.mix
            or (options.resamples and options.rng != "torch"),
            f"{flag('--rng', options.rng)} has no order for this sampling to reproduce; leave it out",
        )
    if options.deals_rows:
        rule = f"{flag('--rng torch')} with {flag('--world-size')} follows DistributedSampler, which"
        refuse(options.resamples, f"{rule} neither weights nor resamples")
        refuse(
            options.max_tokens,
            f"{rule} deals rows, so {flag('--max-tokens')} would give ranks unequal batch counts",
        )
        refuse(options.uneven in ("spread", "keep"), f"{rule} knows only {flag('--uneven pad')} and drop")


def _check_cuts(options: "OrderOptions") -> None:
    name, kind, count = options.sampler_name, options.sampler_kind, flag("--num-batches")
    refuse(options.byte_cap == 0, f"{flag('--max-bytes')} must be at least 1")
    refuse(
        len(items(options.partition_by)) > MOST_PARTITION_COLUMNS,
        f"{flag('--partition-by')} takes at most {MOST_PARTITION_COLUMNS} columns",
    )
    for cut in filter(options.is_given, ("num_batches", "max_bytes", "partition_by")):
        refuse(
            options.deals_rows,
            f"{flag('--rng torch')} deals rows to the ranks in batches of one size, so it can't take {flag_of(cut)}",
        )
        refuse(
            kind.key == "stratify" and cut != "num_batches",
            f"{flag_of(cut)} decides where a batch ends, so it can't keep a {name} class mix",
        )
        refuse(
            options.drop_last and (cut != "partition_by" or not options.batch_size),
            f"{flag('--drop-last')} has no meaning with {flag_of(cut)}, where no size is the full one",
        )
    if options.num_batches:
        for other in filter(options.is_given, ("batch_size", "max_tokens", "max_bytes", "partition_by")):
            raise OptionError(f"{count} sets the size of each batch, so it conflicts with {flag_of(other)}")
        refuse(
            kind.key == "group",
            f"whole groups can't make the equal batches of {count}; {flag('--folds')} keeps groups whole",
        )
        refuse(
            options.num_batches % (options.world_size or 1) and not options.uneven,
            f"{count} does not divide among {options.world_size} ranks; take a multiple, or {flag('--uneven keep')}",
        )
