import copy
import signal

import numpy as np
import pytest
import torch
from torch import nn

from skelbbc.core.examples import TensorExamples
from skelbbc.core.models import accuracy
from skelbbc.training import Objective, Schedule, TrainingSettings, fit, train_classifier
from skelbbc.training.loop import Diverged, batch_rows


@pytest.fixture
def examples():
    torch.manual_seed(0)
    labels = torch.arange(40) % 2
    clips = torch.randn(40, 1, 4, 5, 3)
    clips[:, 0, :, 0, 1] += 4 * labels[:, None] - 2
    return TensorExamples(clips, labels)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


@pytest.mark.parametrize("size", [3, 7, 21])
def test_every_example_is_seen_once_an_epoch(size):
    rows = np.concatenate([batch_rows(7, size, seed=0, step=step) for step in range(21 // size)]).reshape(3, 7)
    assert (np.sort(rows) == np.arange(7)).all()
    assert len(np.unique(rows, axis=0)) == 3


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_it_learns_and_leaves_the_callers_random_numbers_alone(domain, examples, model, optimizer):
    before, state = accuracy(model, examples), torch.get_rng_state()
    train_classifier(model, domain, examples, settings=TrainingSettings(epochs=15, optimizer=optimizer))
    assert before < 0.8 < 0.95 < accuracy(model, examples)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_resumed_job_ends_bit_identical(domain, examples, model, tmp_path, stop):
    def train(model, **options):
        train_classifier(model, domain, examples, examples, TrainingSettings(epochs=6, batch_size=8), **options)
        return model.state_dict()

    stopped, resumed, passes = copy.deepcopy(model), copy.deepcopy(model), []

    def count(module, *_):
        passes.extend([1] * module.training)
        if module.training and len(passes) == 13:
            signal.raise_signal(stop)

    for each in (stopped, resumed):
        each.register_forward_hook(count)
    with pytest.raises(KeyboardInterrupt):
        train(stopped, checkpoint=tmp_path / "state")

    torch.testing.assert_close(train(resumed, checkpoint=tmp_path / "state"), train(model), atol=0, rtol=0)
    assert len(passes) == 30


def test_the_latest_of_the_best_scores_is_kept(examples):
    class Climb(Objective):
        def losses(self, model, batch):
            yield -model.bias.sum()

    model, scores = nn.Linear(1, 1), iter([0.1, 0.9, 0.5, 0.9, 0.8])
    nn.init.zeros_(model.bias)

    outcome = fit(
        model, examples, Climb(), torch.optim.SGD([model.bias], lr=1), Schedule(5, 4, 1), score=scores.__next__
    )

    assert outcome.selected_step == model.bias.item() == 4


def test_divergence_is_an_error(domain, examples, model):
    with pytest.raises(Diverged, match="diverged at step"):
        train_classifier(model, domain, examples, settings=TrainingSettings(lr=1e30, optimizer="sgd"))
