"""Trains under Lightning or Accelerate, and records which rows each step had: `frameworks.py FRAMEWORK RANK RANKS`."""

import json
import sys
from pathlib import Path

import torch
import torch.utils.data as td

import batchcli
import batchcli.torch as bt

ROWS, EPOCHS, BREAK = 48, 3, (1, 2)
FRAMEWORK, RANK, RANKS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
LENGTHS = [1 + it * it % 17 for it in range(ROWS)]


def data():
    return bt.TensorDataset(torch.arange(ROWS), torch.randn(ROWS, 2))


LOADERS = {
    "shuffle": lambda: bt.DataLoader(data(), 4, shuffle=True),
    "seed": lambda: bt.DataLoader(data(), 4, shuffle=True, seed=7),
    "workers": lambda: bt.DataLoader(data(), 4, shuffle=True, num_workers=1, collate_fn=td.default_collate),
    "stratified": lambda: bt.DataLoader(data(), batch_sampler=bt.StratifiedBatchSampler([0, 1, 1] * 16, 4)),
    "subset": lambda: bt.DataLoader(data(), 4, sampler=bt.SubsetRandomSampler(range(ROWS))),
    "packed": lambda: bt.DataLoader(data(), batch_sampler=bt.PackedBatchSampler(LENGTHS, 30, seed=1)),
    "torch": lambda: td.DataLoader(data(), 4, shuffle=True),
}
if FRAMEWORK == "lightning":
    LOADERS["plain sampler"] = lambda: bt.DataLoader(
        it := data(), 4, sampler=batchcli.DistributedSampler(it, RANKS, RANK)
    )
    LOADERS["plain sampler in torch"] = lambda: td.DataLoader(
        it := data(), 4, sampler=batchcli.DistributedSampler(it, RANKS, RANK)
    )
    LOADERS["generator"] = lambda: bt.DataLoader(
        data(), 4, sampler=bt.SubsetRandomSampler(range(ROWS), torch.Generator().manual_seed(1))
    )
    LOADERS["reloaded"] = LOADERS["shuffle"]
    if RANKS == 1:
        LOADERS["plain"] = LOADERS["reloaded plain"] = lambda: batchcli.DataLoader(
            data(), 4, shuffle=True, seed=1
        )


def lightning(name, resumes):
    import lightning as L

    seen = [[] for _ in range(EPOCHS)]

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))

        def train_dataloader(self):
            return LOADERS[name]() if "reloaded" in name or name == "stratified" else loader

        def training_step(self, batch, number):
            seen[self.current_epoch].append(batch[0].tolist())
            return self.layer(batch[1]).sum()

        def predict_step(self, batch):
            return batch[0].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, number):
            if (trainer.current_epoch, number + 1) == BREAK and not resumes:
                trainer.save_checkpoint("mid-epoch")

        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 1 and not resumes:
                trainer.save_checkpoint("between epochs")

    L.seed_everything(0, verbose=False)
    loader = LOADERS[name]()
    trainer = L.Trainer(
        accelerator="cpu", devices=RANKS, strategy="ddp" if RANKS > 1 else "auto", max_epochs=EPOCHS, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False, callbacks=[Saving()],
        reload_dataloaders_every_n_epochs=int("reloaded" in name),
    )  # fmt: skip
    trainer.fit(model := Model(), ckpt_path=resumes)
    if not resumes and name in ("shuffle", "stratified"):
        found[f"{name} predicted"] = trainer.predict(model, loader)
    return seen


def accelerate(name, resumes):
    from accelerate import Accelerator

    seen, accelerator = [[] for _ in range(EPOCHS)], Accelerator(cpu=True, gradient_accumulation_steps=5)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), LOADERS[name]()
    )
    if resumes:
        accelerator.load_state(resumes)
    for epoch in range(BREAK[0] if resumes else 0, EPOCHS):
        loader.set_epoch(epoch)
        is_broken = resumes and epoch == BREAK[0]
        for rows, features in accelerator.skip_first_batches(loader, BREAK[1]) if is_broken else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(features).sum())
                optimizer.step()
                optimizer.zero_grad()
            seen[epoch].append(rows.tolist())
            if (epoch, len(seen[epoch])) == BREAK and not resumes:
                accelerator.save_state("mid-epoch")
                accelerator.wait_for_everyone()
        assert accelerator.sync_gradients, "the epoch's last step was not taken"
    return seen


if __name__ == "__main__":
    if RANKS > 1:
        # Through a file, since torch's TCP store would listen on every interface.
        torch.distributed.init_process_group(
            "gloo", Path("store").absolute().as_uri(), rank=RANK, world_size=RANKS
        )
    found, train = {}, {"lightning": lightning, "accelerate": accelerate}[FRAMEWORK]
    for name in LOADERS:
        found[name] = train(name, None)
        if "torch" not in name:
            for checkpoint in ["mid-epoch", "between epochs"][
                : 1 + (FRAMEWORK == "lightning" and name != "generator")
            ]:
                found[f"{name} from {checkpoint}"] = train(name, checkpoint)
    Path(f"rank-{RANK}.json").write_text(json.dumps(found))
