"""Ways of watching a run. Each gives a function to call after a step, with its number and loss.

The peers log at every step, as gradsift does.
"""

import contextlib


@contextlib.contextmanager
def bare(training, steps):
    yield lambda step, loss: None


def _gradsift(**options):
    @contextlib.contextmanager
    def watch(training, steps):
        import gradsift

        with gradsift.profile(training.model, training.optimizer, steps=steps, **options) as run:
            yield lambda step, loss: run.log(loss=loss)

    return watch


@contextlib.contextmanager
def tensorboard(training, steps):
    from torch.utils.tensorboard import SummaryWriter

    def log(step, loss):
        writer.add_scalar("loss", loss, step)
        for name, parameter in training.model.named_parameters():
            writer.add_histogram(name, parameter.grad, step)

    with SummaryWriter() as writer:
        yield log


@contextlib.contextmanager
def wandb_watch(training, steps):
    import wandb

    run = wandb.init(mode="offline")
    run.watch(training.model, log_freq=1)
    yield lambda step, loss: run.log({"loss": loss})
    run.finish()


@contextlib.contextmanager
def lightning(training, steps):
    from lightning.pytorch.loggers import TensorBoardLogger
    from lightning.pytorch.utilities import grad_norm

    logger = TensorBoardLogger(".")
    yield lambda step, loss: logger.log_metrics(
        {"loss": loss, **grad_norm(training.model, 2)}, step
    )
    logger.finalize("success")


BARE = "bare"
OURS = {"bare again": bare, "gradsift": _gradsift(), "gradsift, no probes": _gradsift(probes=False)}
PEERS = {
    "TensorBoard histograms": tensorboard,
    "wandb.watch": wandb_watch,
    "Lightning grad_norm": lightning,
}
WATCHERS = {BARE: bare} | OURS | PEERS
