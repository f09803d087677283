"""Training scripts, each written once with the library as a parameter: `training.py RANK RANKS`.

Each script returns the rows of every batch that it trained on, by epoch. `test_frameworks.py` compares them.
"""

import json
import logging
import sys
import warnings
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

import lightning
import torch
import torch.utils.data
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torchdata.stateful_dataloader import StatefulDataLoader

import batchcli
import batchcli.torch

RANK, RANKS = map(int, sys.argv[1:])
ROWS, EPOCHS = 24, 3
# A checkpoint is saved in this epoch, after this many batches.
SAVED_EPOCH, SAVED_BATCHES = 1, 2
LIBRARIES = {"torch": torch.utils.data, "batchcli": batchcli.torch}

UNSEEDED = {
    "shuffle": "DataLoader(data, batch_size=4, shuffle=True)",
    "in order": "DataLoader(data, batch_size=4)",
    "generator": "DataLoader(data, batch_size=4, shuffle=True, generator=generator)",
    "replacement": "DataLoader(data, batch_size=4, sampler=RandomSampler(data, True, 40, generator))",
    "weighted": "DataLoader(data, batch_size=4, sampler=WeightedRandomSampler(torch.ones(len(data)), len(data)))",
    "subset": "DataLoader(data, batch_size=4, sampler=SubsetRandomSampler(range(len(data)), generator))",
    "workers": "DataLoader(data, batch_size=4, shuffle=True, num_workers=1, persistent_workers=True)",
    "dataset with epochs": "DataLoader(Shifted(data), batch_size=4, shuffle=True)",
}
SEEDED = {
    "seed": "DataLoader(data, 4, shuffle=True, seed=7)",
    "seed and collate_fn": "DataLoader(data, batch_size=4, shuffle=True, seed=7, collate_fn=stack)",
    "seeded sampler": "DataLoader(data, batch_size=4, sampler=RandomSampler(data, seed=7))",
    "seeded subset": "DataLoader(data, batch_size=4, sampler=SubsetRandomSampler(range(len(data)), seed=7))",
    "stratified": "DataLoader(data, batch_sampler=StratifiedBatchSampler(torch.arange(len(data)) % 2, 4, seed=7))",
    "packed": "DataLoader(data, batch_sampler=PackedBatchSampler(torch.arange(len(data)) % 4 + 1, 10, seed=7))",
    "shards": "DataLoader(ShardDataset(f'shards-{RANK}'), batch_size=None, shuffle=True, seed=7)",
}
# Fabric keeps a loader, and so its `state_dict`, in several processes only if the loader is sharded already.
SHARDED = {
    "sharded": "DataLoader(data, batch_size=4, sampler=batchcli.DistributedSampler(data, RANKS, RANK, seed=7))",
    "sharded by torch": "DataLoader(data, batch_size=4, sampler=DistributedSampler(data, RANKS, RANK, seed=7))",
    "plain library": "batchcli.DataLoader(data, 4, sampler=batchcli.DistributedSampler(data, RANKS, RANK))",
}


def stack(samples):
    return [torch.stack(column) for column in zip(*samples, strict=True)]


class Shifted(torch.utils.data.Dataset):
    """Its rows show the epoch that it was last given."""

    epoch = 0

    def __init__(self, inner):
        self.inner = inner

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return (self.inner[index][0] + 100 * self.epoch,)


@dataclass
class Job:
    library: str
    call: str
    scenario: str  # one of: whole, break, again, reload, resume, resume after last batch
    sizes: tuple[int, ...] = (ROWS,)  # one loader is made for each
    torch_seed: int = 0

    def start(self, is_resumed=False):
        """Seed everything as a script's first lines would. A resumed run must not depend on that."""
        lightning.seed_everything(self.torch_seed, verbose=False)
        torch.manual_seed(self.torch_seed + is_resumed)
        self.generator = torch.Generator().manual_seed(5 + is_resumed)

    def make_loaders(self, **replacements):
        library = LIBRARIES[self.library]
        names = globals() | vars(library) | {"generator": self.generator} | replacements
        return [
            eval(self.call, names | {"data": library.TensorDataset(torch.arange(size))})
            for size in self.sizes
        ]

    @property
    def saves(self):
        return self.scenario.startswith("resume")

    @property
    def saved_batches(self):
        return ROWS // 4 // RANKS if self.scenario == "resume after last batch" else SAVED_BATCHES

    @property
    def limit(self):
        return 2 if self.scenario == "break" else None


def train_step(batches):
    """Draw from torch's generator, as dropout would, and return each loader's rows."""
    torch.rand(3)
    return [(batch[0] if isinstance(batch, list) else batch).flatten().tolist() for batch in batches]


def run_loop(job, wrap, resumes, **replacements):
    """A hand-written loop, which saves and loads the states of its loaders."""
    seen = [[] for _ in range(EPOCHS)]
    loaders = job.make_loaders(**replacements)
    wrapped = wrap(loaders)
    if resumes:
        for loader, state in zip(loaders, job.states, strict=True):
            loader.load_state_dict(state)
    for epoch in range(SAVED_EPOCH if resumes else 0, EPOCHS):
        if job.scenario == "reload" and epoch:
            wrapped = wrap(job.make_loaders(**replacements))
        for batches in islice(zip(*wrapped, strict=False), job.limit):
            seen[epoch].append(train_step(batches))
            is_saved_here = (epoch, len(seen[epoch])) == (SAVED_EPOCH, job.saved_batches)
            if job.saves and is_saved_here and not resumes and hasattr(loaders[0], "state_dict"):
                job.states = [loader.state_dict() for loader in loaders]
    return seen


def plain(job, resumes):
    return run_loop(job, list, resumes)


def torchdata(job, resumes):
    return run_loop(job, list, resumes, DataLoader=StatefulDataLoader)


def fabric(job, resumes):
    fabric = lightning.Fabric(accelerator="cpu", devices=RANKS, strategy="ddp" if RANKS > 1 else "auto")
    fabric.launch()
    return run_loop(job, lambda loaders: list(map(fabric.setup_dataloaders, loaders)), resumes)


def accelerate(job, resumes):
    seen = [[] for _ in range(EPOCHS)]
    accelerator = Accelerator(cpu=True)
    loaders = list(map(accelerator.prepare, job.make_loaders()))
    if resumes:
        accelerator.load_state("accelerate")
    for epoch in range(SAVED_EPOCH if resumes else 0, EPOCHS):
        if job.scenario == "reload" and epoch:
            loaders = list(map(accelerator.prepare, job.make_loaders()))
        for loader in loaders if job.saves else ():
            loader.set_epoch(epoch)
        remaining = loaders
        if resumes and epoch == SAVED_EPOCH:
            remaining = [accelerator.skip_first_batches(loader, job.saved_batches) for loader in loaders]
        for batches in islice(zip(*remaining, strict=False), job.limit):
            seen[epoch].append(train_step(batches))
            if job.saves and (epoch, len(seen[epoch])) == (SAVED_EPOCH, job.saved_batches) and not resumes:
                accelerator.save_state("accelerate")
                accelerator.wait_for_everyone()
    GradientState._reset_state()
    return seen


class Recorder(lightning.LightningModule):
    def __init__(self, job, resumes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.job = job
        self.saves = job.saves and not resumes
        self.seen = [[] for _ in range(EPOCHS)]

    def train_dataloader(self):
        return dict(enumerate(self.job.make_loaders()))

    def training_step(self, batches):
        self.seen[self.current_epoch].append(train_step(batches.values()))
        return self.weight * 2

    def predict_step(self, batch):
        return train_step([batch])

    def on_train_batch_end(self, outputs, batch, number):
        if self.saves and (self.current_epoch, number + 1) == (SAVED_EPOCH, self.job.saved_batches):
            self.trainer.save_checkpoint("lightning.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(**options):
    return lightning.Trainer(
        accelerator="cpu", devices=RANKS, strategy="ddp" if RANKS > 1 else "auto", max_epochs=EPOCHS, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False, **options,
    )  # fmt: skip


def trainer(job, resumes):
    """Lightning's Trainer. It rebuilds loaders in another way if they are made in `train_dataloader`."""
    model = Recorder(job, resumes)
    reloads = job.scenario == "reload" or (job.scenario == "resume" and len(job.sizes) == 1)
    loaders = None if reloads else dict(enumerate(job.make_loaders()))
    if job.scenario == "predict":
        return [make_trainer().predict(model, loaders[0])]
    for _ in range(3 if job.scenario == "again" else 1):
        fitter = make_trainer(limit_train_batches=job.limit, reload_dataloaders_every_n_epochs=int(reloads))
        fitter.fit(model, loaders, ckpt_path="lightning.ckpt" if resumes else None)
    return model.seen


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, rows):
        self.seen.append(train_step([rows]))
        return {"loss": self.weight * 2}


def hugging_face(job, resumes):
    """transformers' Trainer, with a loader of its own over a dataset of dicts, or with the job's loader."""

    class SetEpoch(transformers.TrainerCallback):
        """As the manual says, since in several processes a resumed Trainer's own call reaches no sampler."""

        def on_epoch_begin(self, args, state, control, train_dataloader, **_):
            train_dataloader.set_epoch(int(state.epoch))

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            if job.call is None:
                return super().get_train_dataloader()
            (loader,) = job.make_loaders()
            return self.accelerator.prepare(loader)

        def compute_loss(self, model, inputs, **_):
            return model(inputs["rows"] if job.call is None else inputs[0])["loss"]

        def floating_point_ops(self, inputs):
            return 0

        def _get_num_items_in_batch(self, batches, device):
            return None

    dataset = [{"rows": row} for row in range(ROWS)]
    if job.library == "batchcli":
        dataset = batchcli.torch.TableDataset({"rows": range(ROWS)}, as_dict=True)
    saved_step = ROWS // 4 // RANKS * SAVED_EPOCH + SAVED_BATCHES
    arguments = transformers.TrainingArguments(
        "transformers", use_cpu=True, num_train_epochs=EPOCHS, per_device_train_batch_size=4, report_to=[],
        save_strategy="steps" if job.saves and not resumes else "no", save_steps=saved_step, disable_tqdm=True,
        logging_strategy="no", dataloader_pin_memory=False, seed=job.torch_seed,
        # Accelerate's own seeded sampler would replace both libraries'.
        accelerator_config={"use_seedable_sampler": job.call is None},
    )  # fmt: skip
    model = Regressor()
    Trainer(model, arguments, train_dataset=dataset, callbacks=[SetEpoch()]).train(
        resumes and f"transformers/checkpoint-{saved_step}"
    )
    AcceleratorState._reset_state()
    steps = ROWS // 4 // RANKS
    batches = [None] * (EPOCHS * steps - len(model.seen)) + model.seen
    return [list(filter(None, batches[start : start + steps])) for start in range(0, EPOCHS * steps, steps)]


def run(script, job):
    """Return what the job trained on, where it left the generators, and what it trained on when resumed."""
    job.start()
    result = {"epochs": script(job, False)}
    result["next draws"] = [torch.rand(()).item(), torch.rand((), generator=job.generator).item()]
    keeps_states = script in (plain, fabric, torchdata)
    if job.saves and (hasattr(job, "states") or not keeps_states):
        # Accelerate and transformers don't save a generator that a sampler was given.
        job.start(is_resumed=script not in (accelerate, hugging_face))
        result["resumed"] = script(job, True)
    return result


def list_unseeded_cases():
    """Yield the script, the loader's name, the scenario and the loaders' sizes of each comparison with torch."""
    pair, unequal = (ROWS, ROWS), (ROWS, ROWS // 3)
    for script in [fabric, trainer, accelerate] + [plain] * (RANKS == 1):
        scenarios = ["whole", "break", "reload", "resume"] + ["again"] * (script is trainer)
        for scenario, sizes in product(scenarios, [(ROWS,), pair]):
            yield script, "shuffle", scenario, sizes
        for name, scenario in product(list(UNSEEDED)[1:], ["break", "resume"]):
            yield script, name, scenario, pair
        for name in ("shuffle", "in order"):
            yield script, name, "resume after last batch", (ROWS,)
    yield trainer, "shuffle", "resume", unequal
    yield trainer, "shuffle", "predict", (ROWS,)
    for name in ("weighted", "subset", "replacement") if RANKS == 1 else ():
        yield torchdata, name, "break", pair
        yield torchdata, name, "resume", (ROWS,)
    yield hugging_face, "its own", "resume", (ROWS,)
    yield hugging_face, "shuffle", "resume", (ROWS,)


def list_seeded_cases():
    for script, name in product([fabric, trainer, accelerate] + [plain] * (RANKS == 1), SEEDED):
        yield script, name, "whole" if script is fabric and RANKS > 1 else "resume", (ROWS,)
    for script, name in product([fabric, trainer], SHARDED):
        if (script, name) != (fabric, "plain library"):
            yield script, name, "resume", (ROWS,)
    for name in ("seed", "stratified", "shards"):
        yield trainer, name, "predict", (ROWS,)
    yield trainer, "seed", "resume", (ROWS, ROWS // 3)
    yield trainer, "seed", "resume after last batch", (ROWS,)
    for scenario in ("resume", "resume after last batch") if RANKS == 1 else ():
        yield torchdata, "seeded sampler", scenario, (ROWS,)
        yield torchdata, "stratified", scenario, (ROWS,)
    yield hugging_face, "seed", "resume", (ROWS,)


def describe_case(script, name, scenario, sizes):
    return {"script": script.__name__, "loader": name, "scenario": scenario, "sizes": sizes}


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if RANKS > 1:
        # The ranks meet through a file, since torch's TCP store would listen on every interface.
        torch.distributed.init_process_group(
            "gloo", Path("store").absolute().as_uri(), rank=RANK, world_size=RANKS
        )
    batchcli.split({"row": range(ROWS)}, batch_size=4, output=f"shards-{RANK}", quiet=True)
    results = {"unseeded": [], "seeded": []}
    for case in list_unseeded_cases():
        script, name, scenario, sizes = case
        print(describe_case(*case), flush=True)
        runs = {
            library: run(script, Job(library, UNSEEDED.get(name), scenario, sizes)) for library in LIBRARIES
        }
        results["unseeded"].append(describe_case(*case) | runs)
    for case in list_seeded_cases():
        script, name, scenario, sizes = case
        print(describe_case(*case), flush=True)
        call = (SEEDED | SHARDED)[name]
        runs = {
            "batchcli": run(script, Job("batchcli", call, scenario, sizes)),
            "other torch seed": run(
                script, Job("batchcli", call, scenario.replace("resume", "whole"), sizes, 3)
            ),
        }
        results["seeded"].append(describe_case(*case) | runs)
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
