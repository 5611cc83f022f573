"""Nothing in the folder is lost, and nothing is read from it that is not whole."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from uncertainty_suite.cli import main
from uncertainty_suite.models import EnsembleError, LazyEnsemble, load_model
from uncertainty_suite.models.ensemble import compiled
from uncertainty_suite.models.ensemble.store import Store

STORED = Path(__file__).parent / "stored"


def test_opening_again_deletes_nothing(ensemble, files):
    before = files(ensemble)
    again = LazyEnsemble(3, ensemble.model_save_path)
    assert files(again) == before
    assert again.seed == 7
    with pytest.raises(ValueError, match=r"num_models is 4.*ensemble of 3"):
        LazyEnsemble(4, ensemble.model_save_path)
    assert files(again) == before


def test_create_does_not_overwrite(ensemble, classifier, files):
    before = files(ensemble)
    with pytest.raises(FileExistsError, match=r"resume=True.*delete_existing=True"):
        ensemble.create(classifier)
    assert files(ensemble) == before


def test_resume_makes_only_what_is_missing(ensemble, classifier, files, x):
    before, expected = files(ensemble), ensemble.predict_samples(x)
    (ensemble.model_save_path / "member-1.keras").unlink()
    (ensemble.model_save_path / "member-2.keras").write_bytes(before["member-2.keras"][:999])
    assert ensemble.create(classifier, resume=True) == [None, "made 1", "made 2"]
    assert files(ensemble)["member-0.keras"] == before["member-0.keras"]
    np.testing.assert_array_equal(ensemble.predict_samples(x), expected)


def test_named_members_are_replaced(ensemble, classifier, add_one, counts):
    ensemble.modify(add_one)
    assert ensemble.create(classifier, models=[2, 0]) == ["made 0", "made 2"]
    assert counts(ensemble) == [0, 1, 0]


def test_delete_existing_spares_other_files(ensemble, files):
    others = ["notes.txt", "best.keras", "member-1.keras.bak", "member-01.keras", "member-9.keras"]
    for name in others:
        (ensemble.model_save_path / name).write_text("mine")
    fresh = LazyEnsemble(2, ensemble.model_save_path, delete_existing=True)
    assert set(files(fresh)) == {*others, "ensemble.json"}
    with pytest.raises(ValueError, match="ensemble of 2"):
        ensemble.consume(lambda i, model: i)


@pytest.mark.parametrize("text", ['{"name": "mine"}', "[1]", "", '{"format": "other"}'])
def test_a_foreign_manifest_is_left_alone(tmp_path, text):
    (tmp_path / "ensemble.json").write_text(text)
    with pytest.raises(ValueError, match="not an ensemble's manifest"):
        LazyEnsemble(2, tmp_path, delete_existing=True)
    assert (tmp_path / "ensemble.json").read_text() == text


def test_a_lost_manifest_is_written_again(ensemble, counts):
    (ensemble.model_save_path / "ensemble.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"ensemble\.json"):
        LazyEnsemble.load(ensemble.model_save_path)
    with pytest.raises(ValueError, match="num_models=3"):
        LazyEnsemble(2, ensemble.model_save_path)
    assert counts(LazyEnsemble(3, ensemble.model_save_path)) == [0, 0, 0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"version": "1"}, "version is '1'"),
        ({"num_models": None}, "num_models is None"),
        ({"num_models": 2}, r"counts 2 members, but .*member-2\.keras is one more"),
    ],
)
def test_an_edited_manifest_is_explained(ensemble, edit, message):
    path = ensemble.model_save_path / "ensemble.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(ValueError, match=message):
        load_model(ensemble.model_save_path)


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "flipped"])
def test_a_damaged_member_is_named(ensemble, x, damage):
    ensemble.predict(x)  # what is kept warm must not hide the damage
    path = ensemble.model_save_path / "member-1.keras"
    content = bytearray(path.read_bytes())
    path.unlink()
    content[len(content) // 2] ^= 1
    if damage != "missing":
        path.write_bytes(content[: {"empty": 0, "truncated": -50}.get(damage)])
    for call in (
        lambda: ensemble.predict_quantified(x, "var_ratio"),
        lambda: ensemble.consume(lambda i, model: i),
    ):
        with pytest.raises(EnsembleError, match=r"member-1\.keras is .*(missing|damaged)") as error:
            call()
        assert error.value.failed == [1]


@pytest.mark.parametrize("damage", ["missing", "flipped"])
def test_the_command_names_a_damaged_member_in_one_line(ensemble, x, damage, tmp_path, capsys):
    path = ensemble.model_save_path / "member-1.keras"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    if damage == "flipped":
        path.write_bytes(content)
    np.save(tmp_path / "x.npy", x)
    assert main(["quantify", str(path.parent), str(tmp_path / "x.npy"), "-q", "var_ratio"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "member-1.keras is" in line
    assert "only the failed ones" not in line  # that would be a result from fewer members


@pytest.mark.parametrize("room", [0, 5000])
@pytest.mark.parametrize(("owner", "name"), [(keras.Model, "save"), (Store, "write")])
def test_a_full_disk_leaves_the_old_member(
    ensemble, add_one, counts, monkeypatch, owner, name, room
):
    """The system itself cuts the second member's file short: the scratch one, or the folder's."""
    resource = pytest.importorskip("resource")
    usual, write = resource.getrlimit(resource.RLIMIT_FSIZE), getattr(owner, name)
    limits = iter([usual, (room, usual[1]), usual])

    def limited(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, next(limits))
        try:
            write(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    monkeypatch.setattr(owner, name, limited)
    with pytest.raises(EnsembleError, match="File too large") as error:
        ensemble.modify(add_one)
    assert error.value.failed == [1]
    assert counts(ensemble) == [1, 0, 1]
    assert not list(ensemble.model_save_path.glob(".partial*"))


def test_a_failed_save_leaves_the_old_member(ensemble, files):
    class Unsaveable(keras.layers.Identity):
        def get_config(self):
            raise KeyError("no config")

    before = files(ensemble)
    with pytest.raises(EnsembleError, match="no config"):
        ensemble.modify(lambda i, model: (keras.Sequential([model, Unsaveable()]), None))
    assert files(ensemble) == before


def test_a_member_that_changes_during_a_prediction_is_refused(ensemble, add_one, x):
    def batches():
        yield x
        ensemble.modify(add_one, models=[2])
        yield x

    with pytest.raises(EnsembleError, match="changed during this call"):
        ensemble.predict(batches())


def test_a_moved_folder_loads(ensemble, x, tmp_path):
    expected = ensemble.predict_samples(x)
    fingerprint = ensemble.fingerprint()
    moved = load_model(shutil.move(ensemble.model_save_path, tmp_path / "élan [2]"))
    assert moved.fingerprint() == fingerprint
    np.testing.assert_array_equal(moved.predict_samples(x), expected)


def test_a_relative_path_survives_a_change_of_folder(ensemble, counts, monkeypatch):
    monkeypatch.chdir(ensemble.model_save_path.parent)
    relative = LazyEnsemble(3, "ensemble")
    monkeypatch.chdir(ensemble.model_save_path)
    assert counts(relative) == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_files_saved_by_keras_alone_are_members(tmp_path, classifier, by_keras, x):
    for id_ in range(2):
        classifier(id_)[0].save(tmp_path / f"member-{id_}.keras")
    adopted = LazyEnsemble(2, tmp_path)
    np.testing.assert_allclose(adopted.predict_samples(x), by_keras(adopted, x), atol=1e-6)


def test_identical_files_saved_by_keras_alone_are_refused(tmp_path, x):
    def save(id_, bias):
        layer = keras.layers.Dense(2, "softmax", kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((64,)), layer])
        layer.bias.assign(np.full(2, bias, "float32"))  # softmax hides it
        model.save(tmp_path / f"member-{id_}.keras")

    save(0, 0)
    save(1, 0)
    with pytest.raises(ValueError, match="All 2 members are identical"):
        LazyEnsemble(2, tmp_path).predict_quantified(x, "var_ratio")
    save(1, 1)
    assert (LazyEnsemble(2, tmp_path).predict_quantified(x, "var_ratio")[1] == 0).all()


def test_the_label_counts_changes(ensemble, add_one):
    fingerprint = ensemble.fingerprint()
    ensemble.modify(add_one, models=[1])
    assert ensemble.fingerprint() != fingerprint
    with zipfile.ZipFile(ensemble.model_save_path / "member-1.keras") as archive:
        assert archive.comment.startswith(b"revision=1 weights=")


@pytest.mark.core
def test_the_stored_ensemble_opens():
    """Member i of the stored ensemble computes (i + 1) * x + i."""
    samples = load_model(STORED / "version-1").predict_samples(np.array([[2.0], [-1.0]]))
    assert samples[..., 0].tolist() == [[2, 5], [-1, -1]]


@pytest.mark.core
def test_members_that_pytorch_saved_load_and_train_on_any_back_end(ensemble, x):
    expected = ensemble.predict_samples(x, models=[1])
    path = ensemble.model_save_path / "member-1.keras"
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(entries["config.json"])
    config["compile_config"]["optimizer"] |= {
        "module": "keras.src.backend.torch.optimizers.torch_adam",
        "registered_name": "Adam",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)
    assert isinstance(load_model(path).optimizer, keras.optimizers.Adam)
    compiled.clear()
    np.testing.assert_allclose(ensemble.predict_samples(x, models=[1]), expected, atol=1e-6)
    ensemble.fit(x, np.arange(len(x)) % 10, models=[1], batch_size=len(x))
    assert ensemble.consume(lambda i, m: int(m.optimizer.iterations.numpy()), models=[1]) == [1]
