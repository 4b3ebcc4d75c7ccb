import numpy as np
import pytest
import torch

from octfl.common.aborting import Aborted, aborted_by
from octfl.common.errors import InputError
from octfl.data.cache.store import Rows
from octfl.data.preprocess.augment import AUGMENTATIONS
from octfl.models.weights import build, weights_of
from octfl.training.device import Compute, choose_compute
from octfl.training.loop import Diverged, Recipe, batches, features, fit, probabilities
from octfl.training.losses import cross_entropy, distillation, log_prior

LABELS = np.arange(24) % 2
IMAGES = Rows(
    (np.random.default_rng(0).random((24, 32, 32)) * (60 + 190 * LABELS[:, None, None])).astype(np.uint8), np.arange(24)
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def loss(model, batch):
    return cross_entropy(model(batch.images), batch.take(LABELS))


def train(compute, rate=1e-3):
    model = compute.place(build("resnet18-lite", 2))
    recipe = Recipe(
        epochs=10, batch_size=8, learning_rate=rate, weight_decay=0, augment=["flip", "shift", "speckle", "blur"]
    )

    fit(model, compute.hold(IMAGES), np.arange(24), loss, recipe, compute, np.random.default_rng(0))
    return model


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", None),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
        pytest.param("cuda", torch.float16, marks=needs_gpu),
    ],
)
@pytest.mark.slow
def test_the_loop_learns_in_every_precision_and_features_stay_float32(device, precision):
    compute = Compute(torch.device(device), precision)
    model = train(compute)
    assert (probabilities(model, IMAGES, compute).argmax(axis=1) == LABELS).sum() >= 23
    assert features(model, IMAGES, compute).dtype == np.float32


@needs_gpu
def test_a_gpu_is_waited_for_once_in_an_epoch_and_not_in_each_step():
    compute = choose_compute("cuda")
    model, images = train(compute), compute.hold(IMAGES)
    recipe = Recipe(
        epochs=1, batch_size=2, learning_rate=1e-3, weight_decay=0, augment=list(AUGMENTATIONS), clip_norm=5
    )
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            fit(model, images, np.arange(24), loss, recipe, compute, np.random.default_rng(0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


def test_a_frozen_stage_keeps_its_weights_and_its_batch_statistics():
    compute = Compute(torch.device("cpu"), None)
    before = weights_of(model := compute.place(build("resnet18-lite", 2)))
    fit(
        model,
        IMAGES,
        np.arange(8),
        loss,
        Recipe(1, 8, 1e-3, 1e-2, (), frozen_stages=2),
        compute,
        np.random.default_rng(0),
    )
    changed = {name for name, array in weights_of(model).items() if not np.array_equal(array, before[name])}
    assert changed == {name for name in before if name.startswith(("stages.2.", "head."))}


def test_a_loss_that_stops_being_a_number_is_reported():
    with pytest.raises(Diverged, match="learning_rate"):
        train(choose_compute("cpu"), rate=1e30)


@pytest.mark.parametrize(
    ("scans", "size", "expected"), [(33, 32, [17, 16]), (64, 32, [32, 32]), (5, 2, [3, 2]), (1, 8, [])]
)
def test_no_batch_holds_a_single_scan(scans, size, expected):
    assert [len(batch) for batch in batches(np.arange(scans), size, np.random.default_rng(0))] == expected


@pytest.mark.parametrize(("capability", "precision"), [("avx512_bf16", torch.bfloat16), ("avx512_f", None)])
def test_bf16_counts_only_where_the_cpu_has_the_instructions(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, capability: True})
    assert choose_compute("cpu").autocast_type == precision


def test_logit_adjustment_and_distillation_give_the_worked_values():
    adjusted = torch.tensor([[2.0, 1, 0]]) + torch.from_numpy(log_prior(np.array([10, 30, 60])))
    assert cross_entropy(adjusted, torch.tensor([1])).item() == pytest.approx(0.971480, abs=1e-5)
    assert distillation(adjusted, torch.tensor([[0.0, 2, 1]]), 0.8).item() == pytest.approx(0.316228, abs=1e-5)
    np.testing.assert_allclose(np.exp(log_prior(np.array([3, 0]))), [0.75, 0.25])


def test_an_abort_stops_training_within_a_batch():
    compute, steps = choose_compute("cpu"), []
    recipe = Recipe(1, 2, 1e-3, 0, (), after_step=lambda: steps.append(1))
    with aborted_by(lambda: len(steps) == 2), pytest.raises(Aborted):
        fit(build("resnet18-lite", 2), IMAGES, np.arange(24), loss, recipe, compute, np.random.default_rng(0))
    assert len(steps) == 2


def test_the_loss_scale_carries_over_to_the_next_round():
    compute, model, scales = Compute(torch.device("cpu"), torch.float16), torch.nn.Linear(1, 1), []

    def overflowing(model, batch):
        return 1000 * model(torch.ones(1, 1)).float()

    for _ in range(2):
        fit(model, IMAGES, np.arange(4), overflowing, Recipe(1, 2, 1e-3, 0, ()), compute, np.random.default_rng(0))
        scales.append(compute.scaler.get_scale())
    assert scales == [2**14, 2**12]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that cannot use a GPU")
def test_a_gpu_that_is_counted_but_cannot_be_used_is_left_for_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_compute("auto").device.type == "cpu"
    assert "cannot use cuda:0" in caplog.text
    with pytest.raises(InputError, match="set 'device' to cpu"):
        choose_compute("cuda")
