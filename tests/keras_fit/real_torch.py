"""`controller.fit` on PyTorch's DataLoader. PyTorch is large, so `make test-torch` runs these."""

import numpy as np
import pytest
import torch

import controller
from tests.fitting import (
    Crash,
    CrashAfter,
    assert_as_in_keras,
    assert_resumes,
    by_us,
    forget_this_process,
    network,
    table,
)

X, Y = table()


def loader(x=X, y=Y, **options):
    rows = torch.utils.data.TensorDataset(torch.from_numpy(x).float(), torch.from_numpy(y))
    return torch.utils.data.DataLoader(rows, batch_size=8, **options)


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = X.astype("float32")

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index]) + torch.randn(4) * np.random.rand(), Y[index]


def test_it_gives_what_keras_gives():
    def program(fit):
        model = network()
        return model, fit(model, loader(), epochs=3, validation_data=loader(*table(11, seed=1)))

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffle_and_noise_differ_in_each_epoch_and_resume_exactly(workers, capsys):
    def program(fit):
        model = network(rate=0.0 if workers else 0.02)
        data = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
        return model, fit(model, data, epochs=4, steps_per_epoch=3)

    _, history, _ = assert_resumes(program, 5, 9)
    assert len(set(history["loss"])) == 4
    assert "warning" not in capsys.readouterr().err


def test_a_finished_call_sees_an_edited_label_and_no_other_change():
    edited = np.append(Y[:-1], (Y[-1] + 1) % 3)
    for _ in range(2):
        by_us(network(), loader(shuffle=True))
        forget_this_process()
    with pytest.raises(controller.ConfigError, match="'train' data has changed"):
        by_us(network(), loader(X, edited, shuffle=True))


def test_a_loader_with_a_generator_of_its_own_resumes_exactly(capsys):
    def program(fit):
        model = network()
        data = loader(shuffle=True, generator=torch.Generator().manual_seed(0))
        return model, fit(model, data, epochs=3)

    assert_resumes(program, 5)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("examples", [lambda: loader().dataset, Noisy], ids=["tensors", "own"])
def test_a_restart_refuses_a_random_split_that_is_drawn_anew(examples):
    def program(seed, **options):
        forget_this_process()
        draws = torch.Generator().manual_seed(seed)
        parts = torch.utils.data.random_split(examples(), [16, 6], generator=draws)
        training, validation = (torch.utils.data.DataLoader(part, 2) for part in parts)
        by_us(network(), training, validation_data=validation, epochs=4, **options)

    for step in (9, 18):
        with pytest.raises(Crash):
            program(0, hooks=[CrashAfter(at_steps=[step])])
    with pytest.raises(controller.ConfigError, match="that this run has trained on"):
        program(1)
