import optuna
import pytest

from data_pipeline import UserError
from nmp_jax.search import storage
from nmp_jax.search.storage import Journal


@pytest.mark.parametrize("garbled", [b'{"op_code":', b"\xff\x00", b'{"op_kode":4}', b"[]"])
def test_a_damaged_line_is_named_and_removed_only_if_that_is_safe(tmp_path, garbled):
    path = tmp_path / "shard-0.log"
    study = optuna.create_study(storage=Journal(path).trials)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 3)
    lines = path.read_bytes().splitlines(keepends=True)
    for number, mend in (5, "restore the file"), (len(lines), "it is the last, so remove it"):
        path.write_bytes(b"".join([*lines[: number - 1], garbled, b"\n", *lines[number:]]))
        with pytest.raises(UserError, match=f"line {number} of .* is damaged; {mend}"):
            Journal(path)
    path.write_bytes(b"".join(lines)[:-5])  # as a kill leaves it
    assert len(Journal(path).trials.get_all_trials(0)) == 3


def test_only_one_machine_at_a_time_writes_a_journal(tmp_path, monkeypatch):
    path = tmp_path / "shard-0.log"
    with Journal(path).writing(), Journal(path).writing():
        markers = [*tmp_path.glob(".*writer-*")]
        monkeypatch.setattr(storage, "_machine", lambda: "other")
        with pytest.raises(UserError, match="another machine"), Journal(path).writing():
            pass
    markers[0].touch()  # as a killed worker leaves it
    with Journal(path).writing():
        assert not markers[0].exists()
