"""Batch preprocessing, against torchvision on one image at a time."""

import itertools

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import functional

from fedflower.data.batches import Preprocessor, crop_boxes, to_tensor

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


def noise(count, side):
    return to_tensor(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), dtype=np.uint8), "cpu")


def normalised(images):
    return functional.normalize(images.double() / 255, MEAN, STD)


@pytest.mark.filterwarnings("error")
def test_read_only_pixels_become_a_channels_last_tensor():
    pixels = np.arange(2 * 4 * 4 * 3, dtype=np.uint8).reshape(2, 4, 4, 3)
    pixels.flags.writeable = False
    images = to_tensor(pixels, "cpu")
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert images[1, 2, 3, 0] == pixels[1, 3, 0, 2]


@pytest.mark.parametrize("size", [6, 16, 40])
def test_test_images_are_normalised_and_resized(size):
    images = noise(3, 16)
    result = Preprocessor(MEAN, STD, size, "crop-flip", torch.float64).test(images)
    torch.testing.assert_close(result, functional.resize(normalised(images), [size, size]))


@pytest.mark.parametrize("augment", ["none", "crop-flip", "resized-crop"])
@pytest.mark.parametrize(("count", "side", "size"), [(0, 8, 8), (1, 1, 4), (5, 8, 8), (5, 8, 20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shape_layout_and_repeatability(augment, count, side, size, dtype):
    preprocessor = Preprocessor(MEAN, STD, size, augment, dtype)
    first, again = (preprocessor.train(noise(count, side), np.random.default_rng(1)) for _ in range(2))
    assert (first.shape, first.dtype) == ((count, 3, size, size), dtype)
    assert first.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(first, again)


def test_crop_flip_draws_the_papers_crops_at_the_papers_rates():
    image = noise(1, 32)
    padded = functional.pad(normalised(image)[0], [4])
    variants = list(itertools.product((False, True), range(9), range(9)))
    candidates = torch.stack(
        [functional.crop(padded.flip(2) if flip else padded, top, left, 32, 32) for flip, top, left in variants]
    )
    results = Preprocessor(MEAN, STD, 32, "crop-flip").train(image.expand(1500, -1, -1, -1), np.random.default_rng(0))
    nearest = torch.cdist(results.flatten(1), candidates.float().flatten(1)).argmin(dim=1)
    torch.testing.assert_close(results, candidates[nearest].float())
    flip, top, left = np.array(variants)[nearest].T
    moved = (top != 4) | (left != 4)
    assert (flip.mean(), moved.mean()) == pytest.approx((0.5, 0.5 * 80 / 81), abs=0.04)
    assert flip[moved].mean() == pytest.approx(0.5, abs=0.06)
    assert len(set(zip(top, left, strict=True))) == 81


@pytest.mark.parametrize("size", [8, 32, 56])
def test_resized_crop_equals_torchvisions(size):
    images = noise(12, 32)
    results = Preprocessor(MEAN, STD, size, "resized-crop", torch.float64).train(images, np.random.default_rng(3))
    boxes = crop_boxes(12, 32, np.random.default_rng(3)).T.tolist()
    for image, box, result in zip(normalised(images), boxes, results, strict=True):
        torch.testing.assert_close(result, functional.resized_crop(image, *box, [size, size]))


def test_crop_boxes_are_distributed_as_torchvisions():
    image = torch.zeros(3, 32, 32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = [transforms.RandomResizedCrop.get_params(image, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    ours = crop_boxes(20_000, 32, np.random.default_rng(0)).T
    assert ours.mean(axis=0) == pytest.approx(np.mean(theirs, axis=0), abs=0.5)
    assert ours.std(axis=0) == pytest.approx(np.std(theirs, axis=0), abs=0.5)
    assert (ours[:, :2] + ours[:, 2:]).max() == 32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("augment", ["crop-flip", "resized-crop"])
def test_a_gpu_sees_the_same_augmentation(augment):
    preprocessor, images = Preprocessor(MEAN, STD, 48, augment, torch.float64), noise(8, 32)
    on_cpu, on_gpu = (preprocessor.train(images.to(device), np.random.default_rng(0)) for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu)
