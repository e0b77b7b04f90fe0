"""Every path that ipujax writes to may start with a tilde."""

import pytest
from zoo import column, just_w, scalar_trainer

from experiments import imdb
from ipujax.callbacks import CSVLogger, TensorBoard
from ipujax.data import Vocabulary


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    trainer, batch, vocabulary = scalar_trainer(just_w), column(0), Vocabulary.build(["a word"], 10)
    history = trainer.fit([batch], checkpoint_dir="~/run", callbacks=[CSVLogger("~/log.csv"), TensorBoard("~/events")])
    history.save("~/history.svg")
    trainer.profile(batch).save("~/profile.json")
    trainer.save("~/saved")
    trainer.export("~/model.safetensors")
    vocabulary.save("~/words.json")
    assert Vocabulary.load("~/words.json") == vocabulary
    assert imdb.parser.parse_args(["--json=~/results.json"]).json == home / "results.json"
    assert list(tmp_path.iterdir()) == [home]
    written = {"run", "log.csv", "events", "history.svg", "profile.json", "saved", "model.safetensors", "words.json"}
    assert written <= {path.name for path in home.iterdir()}


def test_a_tilde_before_no_users_name_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocabulary = Vocabulary.build(["a word"], 10)
    vocabulary.save("~words.json")
    assert Vocabulary.load("~words.json") == vocabulary
    scalar_trainer(just_w).export("~model.safetensors")
    assert imdb.parser.parse_args(["--json=~results.json"]).json.name == "~results.json"
    with pytest.raises(ValueError, match="only local files"):
        vocabulary.save("gs://bucket/words.json")
    assert {path.name for path in tmp_path.iterdir()} == {"~words.json", "~model.safetensors"}
