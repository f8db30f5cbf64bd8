"""Large models have files of their own, which pass from a reply to the store without a copy."""

import os

import numpy as np
import pytest
import xxhash

from fedflower.strategies import DamagedStoreError, FileStore, Layout, ModelFile
from fedflower.strategies.consensus import Consensus
from fedflower.strategies.store import model_file
from fedflower.strategies.store.files import Generation
from fedflower.strategies.store.model_file import LinkedModelFile

MODELS = [{"w": np.full(100, row, "f4"), "count": np.array([row])} for row in range(4)]
LAYOUT = Layout.of(MODELS[0])


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(model_file, "LARGE_MODEL_BYTES", 100)
    monkeypatch.setattr(model_file, "_MOST_OPEN_FILES", 2)


@pytest.fixture
def reply(tmp_path):
    file = LinkedModelFile(tmp_path / "reply-a.bin", LAYOUT)
    for row, model in enumerate(MODELS):
        file.write(row, model)
    return file


def stored(folder, models):
    store = FileStore(folder)
    store.start(models)
    return store


def values(file):
    """Each row's first and last weight, read in both ways."""
    block, found = np.empty(1, "f4"), []
    with file.block_reader() as read:
        for row in range(4):
            read(row, "w", 99, block)
            found.append((file.read(row)["w"][0], block[0]))
    return found


@pytest.mark.parametrize("has_links", [True, False])
def test_a_reply_is_stored_as_the_same_file_and_outlives_its_name(tmp_path, reply, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    generation = Generation(tmp_path / "round-1.bin", LAYOUT)
    for row in range(4):
        generation.write(row, reply.read(3 - row))
    assert generation.path.samefile(tmp_path / "reply-a.3.bin") == has_links
    reply.delete()
    assert values(generation) == [(3, 3), (2, 2), (1, 1), (0, 0)]
    assert not list(tmp_path.glob("reply-*"))


def test_a_model_that_a_strategy_has_changed_is_stored_as_changed(tmp_path, reply):
    mixed_up = reply.read(0) | {"w": reply.read(2)["w"]}
    scaled = reply.read(1)
    scaled["w"] = scaled["w"] * 7
    store = stored(tmp_path, [mixed_up, scaled, reply.read(2), reply.read(3)])
    assert values(store.current) == [(2, 2), (7, 7), (2, 2), (3, 3)]


def test_writing_a_row_again_spares_the_generation_that_it_came_from(tmp_path):
    store = stored(tmp_path, MODELS)
    store.write(1, store.read(1))
    later = store._unfinished
    later.write(1, MODELS[3])
    assert (store.current.read(1)["w"][0], later.read(1)["w"][0]) == (1, 3)
    store.discard_unfinished()
    assert len(list(tmp_path.iterdir())) == 4


def test_a_restored_store_keeps_all_its_files_and_misses_a_lost_one(tmp_path):
    description, store = stored(tmp_path, MODELS).flush(), FileStore(tmp_path)
    store.restore(description)
    store.prune()
    assert values(store.current) == [(row, row) for row in range(4)]
    next(tmp_path.glob("*.2.bin")).unlink()
    with pytest.raises(DamagedStoreError):
        store.restore(description)


@pytest.mark.parametrize("has_own_files", [False, True])
def test_both_stored_layouts_open_at_the_real_limit(tmp_path, monkeypatch, has_own_files):
    """The bytes are written here by hand, since stored checkpoints depend on the limit and on the files' names."""
    monkeypatch.undo()
    rows = [np.full(2**19, row, "<f4") for row in range(3)]
    for name, row in zip(["round-1.bin", "round-1.1.bin", "round-1.2.bin"], rows, strict=True):
        with open(tmp_path / (name if has_own_files else "round-1.bin"), "ab") as file:
            file.write(row.tobytes())
    checksums = [xxhash.xxh3_64_hexdigest(row.tobytes()) for row in rows]
    store = FileStore(tmp_path)
    store.restore({"file": "round-1.bin", "layout": Layout.of({"w": rows[0]}).to_json(), "checksums": checksums})
    store.prune()
    assert [store.current.read(row)["w"][-1] for row in range(3)] == [0, 1, 2]


def test_an_earlier_releases_single_file_still_opens(tmp_path):
    description = stored(tmp_path / "new", MODELS).flush()
    for row, model in enumerate(MODELS):
        ModelFile(tmp_path / description["file"], LAYOUT).write(row, model)
    store = FileStore(tmp_path)
    store.restore(description)
    assert values(store.current) == [(row, row) for row in range(4)]
    store = stored(tmp_path, [store.current.read(row) for row in range(4)])
    assert values(store.current) == [(row, row) for row in range(4)]


def test_the_consensus_of_stored_models_has_the_bits_of_one_in_memory(tmp_path):
    rows = np.random.default_rng(0).normal(size=(21, 70_003)).astype("f4")
    models = [{"w": row[:-3], "tracker/w": row[-3:]} for row in rows]
    file, in_memory, mapped = LinkedModelFile(tmp_path / "models.bin", Layout.of(models[0])), Consensus(), Consensus()
    for row, model in enumerate(models):
        file.write(row, model)
        in_memory.include(model)
        mapped.include(model if row == 18 else file.read(row))
    mean, distance = mapped.mean_and_distance()
    np.testing.assert_equal((mean, distance), in_memory.mean_and_distance())
    np.testing.assert_allclose(np.concatenate(list(mean.values())), rows.mean(0, "f8"), atol=1e-7)
    assert distance == pytest.approx(rows[:, :-3].var(0, "f8").sum(), rel=1e-5)
