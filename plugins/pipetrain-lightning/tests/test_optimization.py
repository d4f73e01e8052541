"""Each way that a module may be optimised gives Lightning's weights, and resumes exactly."""

import pytest
import torch
from lightning_kit import Classifier, Splits, assert_same_weights, lightning_trainer, loader
from pipeline_kit import in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from torch import nn
from torch.optim import lr_scheduler
from training_kit import assert_same_run

from pipetrain import InputError
from pipetrain.testing import simulated_gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")


class Adversarial(Classifier):
    """Accumulates the critic's gradients over two batches, which may lie in two epochs."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(1, 4), nn.Linear(4, 1)
        self.batches = 0

    def training_step(self, batch):
        (generator_optimizer, critic_optimizer), noise = self.optimizers(), batch[0][:, :1]
        self.toggle_optimizer(generator_optimizer)
        generator_optimizer.zero_grad()
        self.manual_backward(-self.critic(self.generator(noise)).tanh().mean())
        self.clip_gradients(
            generator_optimizer, gradient_clip_val=0.1, gradient_clip_algorithm="value"
        )
        generator_optimizer.step()
        self.untoggle_optimizer(generator_optimizer)
        fake, real = self.critic(self.generator(noise).detach()), self.critic(batch[0])
        self.manual_backward((fake.tanh() - real.tanh()).mean())
        self.batches += 1
        if self.batches % 2 == 0:
            critic_optimizer.step()
            critic_optimizer.zero_grad()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [
            torch.optim.Adam(network.parameters(), 0.1) for network in (self.generator, self.critic)
        ]
        return optimizers, [lr_scheduler.StepLR(optimizers[1], 1, 0.5)]


class WarmingUp(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * (self.global_step + 1)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 2:
            optimizer.zero_grad()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.5 / (self.current_epoch + 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 0 else self.loss(batch)


class LineSearch(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class ManualClosure(LineSearch):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure=closure)


class OneCycle(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Unfreezing(Classifier):
    def on_train_start(self):
        self.layers[:2].requires_grad_(False).eval()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.layers.requires_grad_(True).train()


CASES = {
    "unfreezing": (Unfreezing, {}, {}),
    "several optimizers": (Adversarial, {}, {}),
    "optimizer_step": (WarmingUp, {}, {}),
    "skipped batches": (Skipping, {}, {}),
    "automatic closure": (LineSearch, {}, {}),
    "manual closure": (ManualClosure, {}, {}),
    "accumulation": (OneCycle, {"accumulate_grad_batches": 3}, {"step.accumulate_grad_batches": 3}),
    "bf16": (Adversarial, {"precision": "bf16-mixed"}, {"run.precision": "bf16"}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options", "overrides"), CASES.values(), ids=CASES)
def test_the_weights_are_lightnings_with_and_without_a_resume(kind, options, overrides):
    def train(out, **fit_options):
        settings = {"run.length": "3 epochs", **overrides}
        return (module := kind()), fit(module, Splits(), out=out, overrides=settings, **fit_options)

    theirs, trainer = kind(), lightning_trainer(max_epochs=3, **options)
    trainer.fit(theirs, Splits())
    ours, whole = train("whole")
    assert_same_weights(ours, theirs)
    assert (len(whole.train), ours.global_step) == (15, trainer.global_step)
    train("run", until="7 steps")
    resumed, run = train("run", resume=True)
    assert_same_weights(resumed, theirs)
    assert_same_run(run, whole)


@pytest.mark.parametrize("every", [1, 2])
def test_micro_batches_give_lightnings_weights_for_the_whole_batch(every):
    theirs, ours = Classifier(), Classifier()
    theirs.layers[1], ours.layers[1] = nn.Identity(), nn.Identity()  # BatchNorm sees only a part.
    options = {"accumulate_grad_batches": every, "gradient_clip_val": 0.5}
    lightning_trainer(max_epochs=2, **options).fit(theirs, Splits())
    sizes = []
    ours.on_train_batch_start = lambda batch, index: sizes.append(len(batch[0]))
    overrides = {"run.length": "2 epochs", "run.clip_norm": 0.5, "loader.micro_batch_size": 3}
    overrides["step.accumulate_grad_batches"] = every
    run = fit(ours, Splits(), out="run", overrides=overrides)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert (sizes, len(run.train)) == (([3, 2] * 4 + [2]) * 2, 10)


def test_a_skipped_batch_is_a_row_with_no_loss():
    run = fit(Skipping(), loader(slice(22)), out="run")
    assert run.train["loss"].isna().tolist() == [True, False, False, True, False]


def test_the_gradient_norm_before_clipping_is_recorded():
    run = fit(Classifier(), loader(slice(5)), out="run", overrides={"run.clip_norm": 0.01})
    (module := Classifier()).loss(next(iter(loader(slice(5))))).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).norm()
    assert run.train["grad_norm_before_clip"].item() == pytest.approx(norm.item())


def test_each_optimizers_learning_rate_is_recorded():
    run = fit(Adversarial(), loader(slice(10)), out="run", overrides={"run.length": "2 epochs"})
    assert run.train["lr"].tolist() == pytest.approx([0.1] * 4)
    assert run.train["optimizer_1_lr"].tolist() == pytest.approx([0.1, 0.1, 0.05, 0.05])


@pytest.mark.slow
def test_the_fp16_loss_scale_survives_a_resume():
    def train(out, **options):
        settings = {"run.length": "2 epochs", "run.precision": "fp16"}
        module = type(
            "Steep", (Classifier,), {"loss": lambda *arguments: Classifier.loss(*arguments) * 50}
        )()
        return module, fit(module, Splits(), out=out, overrides=settings, **options)

    module, whole = train("whole")
    assert module.trainer.scaler.get_scale() < 2**14
    train("run", until="4 steps")
    assert_same_run(train("run", resume=True)[1], whole)


@pytest.mark.slow
def test_manual_optimisation_never_waits_for_the_gpu():
    with simulated_gpu():
        run = fit(Adversarial(), Splits(), out="run", overrides={"run.device": "cuda"})
    assert run.status == "finished"


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        (Adversarial, "loader.micro_batch_size", "and loader.micro_batch_size"),
        (Adversarial, "run.clip_norm", "remove run.clip_norm"),
    ],
)
def test_settings_that_would_not_give_lightnings_weights_are_refused(kind, key, message):
    with pytest.raises(InputError, match=message):
        fit(kind(), loader(slice(10)), out="run", overrides={key: 2})
