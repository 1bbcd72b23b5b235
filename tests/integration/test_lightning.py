"""Lightning runs forward, then `zero_grad`, then backward, inside `optimizer.step(closure)`."""

import copy
import pickle

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from tests.integration.common import TiedModel, assert_trains_like_eager, batches, loss_of, with_aten

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class LossInStep(lightning.LightningModule):
    """It has no `forward`, as is usual."""

    def __init__(self):
        super().__init__()
        self.model = TiedModel(dropout=0.1)

    def loss(self, tokens, targets):
        return loss_of(self.model(tokens), targets)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class LossInModel(LossInStep):
    def loss(self, tokens, targets):
        return self.model(tokens, targets)[0]


class Manual(LossInStep):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(), self.loss(*batch)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log("loss", loss, on_epoch=True)


def fit(module, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    if module.automatic_optimization:
        settings |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=1, **quiet, **settings)
    trainer.fit(module, DataLoader(batches(6), batch_size=None), DataLoader(batches(1, seed=1), batch_size=None))
    return trainer


def results_of(module, **settings):
    figures = fit(module, **settings).callback_metrics
    log = torch.stack([figures[name] for name in ("loss_step", "loss_epoch", "validation_loss")])
    return {"log": log, **module.state_dict()}, lambda: fit(module, **settings)


@pytest.mark.parametrize(
    ("build", "precision"), [(LossInStep, "32-true"), (LossInStep, "bf16-mixed"), (Manual, "32-true")]
)
def test_applied_to_the_lightning_module(build, precision):
    peaks = assert_trains_like_eager(build, lambda module, prepare: results_of(prepare(module), precision=precision))
    assert peaks.share < 1 / 3


def test_applied_to_an_inner_model_that_returns_its_loss():
    def train(module, prepare):
        module.model = prepare(module.model)
        return results_of(module)

    # The peak is validation's, which holds the returned logits.
    assert assert_trains_like_eager(LossInModel, train).share < 1 / 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_its_own_weights(duplicate):
    """Lightning pickles the module to spawn processes, and copies it to average weights."""
    module = with_aten(LossInStep())
    before, twin = copy.deepcopy(module.state_dict()), duplicate(module)
    fit(twin, limit_val_batches=0)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not any(torch.equal(weight, before[name]) for name, weight in twin.state_dict().items())
