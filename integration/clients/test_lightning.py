import csv
import io
import threading

import pytest

from tests.helpers import WAIT
from tools import fault_proxy as faults

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]

LOSSES = [5.0, 1.0, 4.0, 2.0, 0.5, 3.0]  # By epoch.
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def model_class():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(4))
            self.epochs_run = []

        def training_step(self, batch):
            self.epochs_run.append(self.current_epoch)
            self.log("loss", LOSSES[self.current_epoch])
            return (self.weight * batch).square().sum()

        def train_dataloader(self):
            return torch.utils.data.DataLoader([torch.ones(4)])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    return Model


def fit(model, url, epochs, resume=None, logger=False, **how):
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    best = ModelCheckpoint(url, "{epoch}", monitor="loss", save_top_k=2, save_last=True)
    trainer = Trainer(max_epochs=epochs, callbacks=[best], logger=logger, log_every_n_steps=1, **QUIET, **how)
    trainer.fit(model, ckpt_path=resume)
    return best


def test_the_best_are_kept_and_training_resumes(folder, model_class):
    with folder.served():
        best = fit(model_class(0.2), folder.url, epochs=4)
    assert folder.names() == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    with folder.served():
        assert model_class.load_from_checkpoint(best.best_model_path).hparams.rate == 0.2
    resumed, unbroken = model_class(0.2), model_class(0.2)
    with folder.served():
        fit(resumed, folder.url, epochs=5, resume=f"{folder.url}/last.ckpt")
    assert folder.names() == ["epoch=1.ckpt", "epoch=4.ckpt", "last.ckpt"]
    assert folder.bucket.pending_uploads(folder.path.partition("/")[2]) == []
    fit(unbroken, "local", epochs=5)
    assert resumed.epochs_run == [4]
    assert resumed.weight.equal(unbroken.weight)


def test_a_refused_save_ends_the_fit_and_keeps_the_old_checkpoints(warm_folder, model_class, caplog):
    """Lightning would swallow a PermissionError, and delete the checkpoint that the new one beats."""

    class Refused(model_class):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                old.update({name: folder.get(name) for name in folder.names()})
                folder.proxy.spoil(faults.error(403, "AccessDenied"), method="PUT")

    folder, old = warm_folder, {}
    with pytest.raises(OSError, match=r"The checkpoint was not saved.*epoch=2"):
        fit(Refused(), folder.url, epochs=3)
    assert list(old) == ["epoch=0.ckpt", "epoch=1.ckpt", "last.ckpt"]
    assert {name: folder.get(name) for name in folder.names()} == old
    assert f"Nothing was written to 's3://{folder.path}/epoch=2.ckpt'" in caplog.text
    assert folder.bucket.pending_uploads(folder.path.partition("/")[2]) == []


def test_the_csv_logger_numbers_its_runs_and_appends(folder, model_class):
    from lightning.pytorch.loggers import CSVLogger

    for version in ("version_0", "version_1"):
        with folder.served():
            fit(model_class(), None, epochs=2, logger=CSVLogger(folder.url, flush_logs_every_n_steps=1))
        rows = csv.DictReader(io.StringIO(folder.get(f"lightning_logs/{version}/metrics.csv").decode()))
        assert [float(row["loss"]) for row in rows] == LOSSES[:2]
        assert folder.get(f"lightning_logs/{version}/hparams.yaml") == b"rate: 0.1\n"
        assert f"lightning_logs/{version}/checkpoints/last.ckpt" in folder.names()


def test_logging_goes_on_during_a_save_in_the_background(warm_folder, model_class):
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    saving, trained = threading.Event(), threading.Event()

    def hold_back(request, forward):
        saving.set()
        trained.wait(WAIT)
        return forward(request)

    class Overlapping(model_class):
        def on_train_epoch_start(self):
            assert self.current_epoch == 0 or saving.wait(WAIT)

        def on_train_end(self):
            trained.set()

    warm_folder.proxy.spoil(hold_back, method="PUT", when=lambda request: request.path.endswith(".ckpt"))
    logger = CSVLogger(warm_folder.url, flush_logs_every_n_steps=1)
    fit(Overlapping(), warm_folder.url, epochs=3, logger=logger, plugins=[AsyncCheckpointIO()])
    assert warm_folder.get("lightning_logs/version_0/metrics.csv").count(b"\n") == 1 + 3
    assert "last.ckpt" in warm_folder.names()


def test_the_recipe_starts_afresh_and_then_resumes(recipe, warm_folder, model_class):
    first, second = model_class(), model_class()
    recipe("PyTorch Lightning", model=first, epochs=2)
    recipe("PyTorch Lightning", model=second, epochs=5)
    assert (first.epochs_run, second.epochs_run) == ([0, 1], [2, 3, 4])
    assert len([key for key in warm_folder.names() if key.endswith(".ckpt")]) == 3


def test_the_callback_of_the_guide_resumes(recipe, warm_folder, model_class):
    from warmfs.checkpoint.lightning import WarmCheckpointIO

    first, second = model_class(0.2), model_class(0.2)
    recipe("Train with Lightning", model=first, epochs=2)
    names = recipe("Train with Lightning", model=second, epochs=4)
    assert (first.epochs_run, second.epochs_run, names["best_model"].hparams.rate) == ([0, 1], [2, 3], 0.2)
    assert WarmCheckpointIO().latest(warm_folder.url) == f"{warm_folder.url}/lightning-run/last.ckpt"
