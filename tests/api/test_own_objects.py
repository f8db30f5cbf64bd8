"""Data, partitions, numbers and metrics as a researcher has them in Python. Each image's shade is its row."""

import shutil
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import log_loss
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fedflower
from fedflower import Config, InputError
from fedflower.experiment.inputs import Inputs
from fedflower.launch import runner
from tests.support import in_process
from tests.support.data_sets import contents, shades, write_images
from tests.support.numbered_rows import COUNT, IMAGES, LABELS, dealt
from tests.support.real_flower import SMALL, bits

ROWS = [list(range(0, 120, 2)), list(range(199, 119, -1)), []]
TINY = {"num_server_rounds": 2, "local_epochs": 1, "report": False}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read(monkeypatch):
    """What a run would train on."""
    monkeypatch.setattr("fedflower.api._run", lambda config, *_: Inputs.load(config))
    return fedflower.run


@pytest.fixture
def without_flower(monkeypatch):
    def run_one(settings, nodes=None, quiet=False):
        settings = settings.to_dict() if isinstance(settings, Config) else settings
        in_process.serve(settings, in_process.InProcessGrid())
        return SimpleNamespace(folder=settings.get("resume") or settings["output-dir"])

    monkeypatch.setattr(runner, "run_one", run_one)


@pytest.fixture
def partitioners():
    return pytest.importorskip("flwr_datasets.partitioner")


def table(**columns):
    cells = {"img": list(map(Image.fromarray, IMAGES)), "label": LABELS, **columns}
    return datasets.Dataset.from_dict(cells).cast_column("label", datasets.ClassLabel(names=["0", "1", "2"]))


KINDS = {
    "arrays": lambda: (IMAGES, LABELS),
    "tensors": lambda: (torch.tensor(IMAGES)[:, None] / 255, torch.eye(3)[LABELS]),
    "colour floats": lambda: (np.stack([IMAGES / 255] * 3, axis=-1).astype(np.float16), LABELS),
    "pillow": lambda: (list(map(Image.fromarray, IMAGES)), list(map(str, LABELS))),
    "torch": lambda: TensorDataset(torch.tensor(IMAGES)[:, None].repeat(1, 3, 1, 1), torch.tensor(LABELS)),
    "table": table,
    "reordered table": lambda: table().select(range(COUNT)[::-1]).flatten_indices().select(range(COUNT)[::-1]),
    "formatted table": lambda: table().with_format("torch"),
    "table of numbers": lambda: datasets.Dataset.from_dict({"pixels": IMAGES, "label": LABELS}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_row_numbers_mean_the_callers_rows_although_some_are_held_out(kind, read):
    inputs = read(dataset=KINDS[kind](), partition=ROWS)
    data, held_out = inputs.dataset, shades(inputs.dataset.test)
    assert data.image_size == 8
    assert 20 < len(held_out) < 60 and sorted(held_out + shades(data.train)) == list(range(COUNT))
    assert dealt(inputs) == [[row for row in own if row not in held_out] for own in ROWS]
    assert data.classes == ("0", "1", "2") and data.train.labels.tolist() == LABELS[shades(data.train)].tolist()


@pytest.mark.parametrize("part", [lambda rows: (IMAGES[rows], LABELS[rows]), lambda rows: table().select(rows)])
def test_a_test_split_of_ones_own_leaves_every_row_in_place(part, read):
    dataset = {"test": part(range(150, 200)), "train": part(range(150))}
    inputs = read(dataset=dataset, partition={1: np.arange(5), 0: torch.tensor([149, 7])})
    assert dealt(inputs) == [[149, 7], [0, 1, 2, 3, 4]] and shades(inputs.dataset.test) == list(range(150, 200))
    with pytest.raises(InputError, match="the row 150, and the rows run from 0 to 149"):
        read(dataset=dataset, partition=[range(1, 151)])


def test_torchs_subsets_are_row_numbers(read):
    dataset = KINDS["torch"]()
    subsets = [Subset(dataset, own) for own in ROWS]
    assert dealt(read(dataset=dataset, partition=subsets)) == dealt(read(dataset=dataset, partition=ROWS))


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_torchvisions_class_names_are_kept_in_each_split(transform, read, tmp_path):
    write_images(tmp_path, "a/cat/0.png a/cat/1.png a/dog/2.png a/emu/3.png b/dog/4.png b/emu/5.png")
    dataset = {"train": Subset(ImageFolder("a", transform), [1, 2, 3]), "test": ImageFolder("b", transform)}
    data = read(dataset=dataset, pixel_range="0,1").dataset
    assert contents(data) == ({1: "cat", 2: "dog", 3: "emu"}, {4: "dog", 5: "emu"})


def test_a_tables_owners_and_groups_count(read):
    columns = {"site": ["north", "south"] * 100, "patient_id": np.arange(COUNT) // 4}
    for dataset in (table(**columns), datasets.Dataset.from_dict({"image": IMAGES, "label": LABELS, **columns})):
        data = read(dataset=dataset).dataset
        assert data.owner_names == ("north", "south")
        assert {row // 4 for row in shades(data.train)}.isdisjoint(row // 4 for row in shades(data.test))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "new",
    [
        lambda kinds: kinds.DirichletPartitioner(4, "label", 0.5, min_partition_size=5),
        lambda kinds: kinds.ShardPartitioner(4, "label", num_shards_per_partition=2),
        lambda kinds: kinds.NaturalIdPartitioner("camera"),
    ],
)
def test_a_partitioner_deals_as_it_does_in_flower_datasets(new, partitioners, read):
    dataset, fresh, used = table(camera=np.arange(COUNT) // 70), new(partitioners), new(partitioners)
    used.dataset = dataset
    expected = [[image.getpixel((0, 0)) for image in used.load_partition(c)["img"]] for c in range(used.num_partitions)]
    for partitioner in (fresh, fresh, used):
        inputs = read(dataset=dataset, partition=partitioner)
        assert dealt(inputs) == [[row for row in own if row not in shades(inputs.dataset.test)] for own in expected]
    with pytest.raises(InputError, match="another data set"):
        read(dataset=dataset.select(range(100)), partition=used)


def test_a_partitioner_deals_other_data_by_its_labels(partitioners, read):
    for dataset in ("digits", (IMAGES, LABELS)):
        inputs = read(dataset=dataset, partition=partitioners.NaturalIdPartitioner("label"))
        labels = inputs.dataset.train.labels
        assert sorted(own.tolist() for own in inputs.rows) == sorted(
            np.flatnonzero(labels == label).tolist() for label in set(labels)
        )
    with pytest.raises(InputError, match=r"further columns only where dataset is a datasets\.Dataset"):
        read(partition=partitioners.NaturalIdPartitioner("writer"))


class Noisy(TensorDataset):
    def __getitem__(self, row):
        return torch.rand(8, 8), 0


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda: IMAGES, "cannot be this ndarray"),
        (lambda: torch.utils.data.DataLoader(IMAGES), "cannot be this DataLoader"),
        (lambda: (IMAGES, LABELS[:-1]), "200 images, and 199 labels"),
        (lambda: (IMAGES.reshape(COUNT, -1), LABELS), "reshape flat rows"),
        (lambda: ((IMAGES, LABELS), (IMAGES, LABELS)), "under 'train' and 'test'"),
        (lambda: {"images": IMAGES, "labels": LABELS}, "has the keys 'images', 'labels'"),
        (lambda: (IMAGES[:0], LABELS[:0]), "without images"),
        (lambda: ([IMAGES[0], IMAGES[1, :4], IMAGES[2]], [0, 1, 0]), "Row 1 .* one shape"),
        (lambda: (IMAGES, np.ones((COUNT, 3))), "several labels"),
        (lambda: ([Image.fromarray(IMAGES[0]), *IMAGES[1:]], LABELS), "both arrays and Pillow images"),
        (lambda: TensorDataset, "cannot be this type"),
        (lambda: Noisy(torch.zeros(9)), "other pixels each time"),
        (lambda: table().with_transform(dict), "has a transform"),
    ],
)
def test_data_that_would_be_misread_is_refused(dataset, message, read):
    with pytest.raises(InputError, match=message):
        read(dataset=dataset())


def test_numpys_numbers_are_pythons(read):
    given = {"seed": np.int64(3), "learning_rate": np.float32(0.1), "report": np.False_, "strategy": np.str_("gossip")}
    config = read(**given, keep_rounds=np.arange(1, 3), num_clients=torch.tensor(4)).config
    assert config == read(
        seed=3, learning_rate=0.1, report=False, strategy="gossip", keep_rounds="1,2", num_clients=4
    ).config  # fmt: skip
    assert repr(Config().replace(**given)) == "Config(strategy='gossip', seed=3, learning_rate=0.1, report=False)"


def test_such_a_run_resumes_and_gives_its_partition_to_another(without_flower, tmp_path, monkeypatch):
    keys = TINY | {"dataset": (IMAGES, LABELS), "partition": ROWS}
    first = fedflower.run(**keys | {"num_server_rounds": 1}, out="runs/first")
    whole = fedflower.run(**keys | {"partition": first.partition}, out="runs/whole")
    assert whole.partition == first.partition and len(list(tmp_path.glob("runs/*/*.npz"))) == 1
    monkeypatch.setenv("FEDFLOWER_CACHE", str(tmp_path / "empty"))
    assert bits(fedflower.resume(first.path, rounds=2).path) == bits(whole.path)
    shutil.rmtree(tmp_path / "runs" / "fedflower-inputs")
    with pytest.raises(InputError, match="not the data that the run began with"):
        fedflower.resume(first.path, rounds=3, dataset=(IMAGES, LABELS[::-1]))
    run = fedflower.resume(first.path, rounds=3, dataset=(IMAGES, LABELS))
    accuracy = run.rounds()["test_accuracy"].iloc[2]
    assert (
        repr(run) == f"<Run {run.path}: fedavg, 3 clients, 3 of 3 rounds, finished, last test accuracy {accuracy:.1%}>"
    )


def measures(evaluated):
    found = {
        "my_loss": log_loss(evaluated.labels, evaluated.probabilities),
        "norm": sum(weights.norm() for weights in evaluated.model.parameters()),
        "test_accuracy": evaluated.round,
    }
    torch.nn.init.zeros_(next(evaluated.model.parameters()))
    return found


@pytest.mark.parametrize("strategy", ["fedavg", "alone"])
def test_a_function_adds_metrics_and_changes_nothing(strategy, without_flower):
    keys = SMALL | {"eval-every": 2, "strategy": strategy, "eval-samples": 300}
    plain, run = fedflower.run(**keys, out="plain"), fedflower.run(**keys, extra_metrics=measures, out="measured")
    assert bits(run.path) == bits(plain.path) and run.curve("test_accuracy") == plain.curve("test_accuracy")
    assert run.curve("my_loss") == pytest.approx(plain.curve("test_loss"), rel=1e-5)
    assert run.curve("extra_test_accuracy") == {2: 2, 4: 4}
    if strategy == "fedavg":
        norm = sum(weights.detach().norm() for weights in fedflower.load_model(plain).parameters())
        assert run.curve("norm")[4] == pytest.approx(norm)


def test_a_metric_that_fails_is_named(without_flower):
    with pytest.raises(InputError, match=r"'builtins:repr' failed in round 1.*returns a number"):
        fedflower.run(**SMALL, extra_metrics="builtins:repr", out="run")
    with pytest.raises(InputError, match="importing absent failed"):
        fedflower.run(**SMALL, extra_metrics="absent:metric", out="other")
