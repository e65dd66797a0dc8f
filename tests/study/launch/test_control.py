import json
import shutil

import pytest

from ablation.cli import resume
from ablation.errors import UsageError
from ablation.study.planning.frozen import check_unchanged
from ablation.study.store import read_study


def edit_plan(study, change):
    plan = json.loads((study.folder / "plan.json").read_text())
    change(plan)
    (study.folder / "plan.json").write_text(json.dumps(plan))
    return read_study(study.folder)


def test_a_changed_library_is_reported_and_not_refused(rehearse):
    study = rehearse().study
    assert check_unchanged(study) == []
    (note,) = check_unchanged(edit_plan(study, lambda plan: plan["library_versions"].update(torch="1.0")))
    assert note.startswith("torch was 1.0 at planning")


@pytest.mark.parametrize(("group", "key", "what"), [("gate", "bias_sigmas", "tolerances"), ("optimizer", "lr", "arms")])
def test_an_edited_plan_is_refused(rehearse, group, key, what):
    study = edit_plan(rehearse().study, lambda plan: plan["arms"][0]["config"][group].update({key: 9.0}))
    with pytest.raises(UsageError, match=f"{what} .* changed"):
        check_unchanged(study)


def test_tolerances_edited_in_their_file_are_refused(rehearse, tmp_path):
    own = tmp_path / "own" / "gate" / "mine.yaml"
    own.parent.mkdir(parents=True)
    own.write_text("defaults: [default, _self_]\nbias_sigmas: 5\n")
    study = rehearse("gate=mine", config_dir=str(tmp_path / "own")).study
    own.write_text("defaults: [default, _self_]\nbias_sigmas: 50\n")
    with pytest.raises(UsageError, match="tolerances"):
        resume.main([str(study.folder)])


def test_changed_weights_are_refused(rehearse, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "copy")
    study = rehearse(f"model.name={model}").study
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    with pytest.raises(UsageError, match=r"model .* has changed"):
        check_unchanged(study)


def test_changed_data_is_refused_and_data_that_is_gone_is_not_needed(rehearse, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("question,answer\n" + "".join(f"what is {n},{n}\n" for n in range(60)))
    study = rehearse("task=file", f"task.train={rows}").study
    rows.write_text(rows.read_text() + "one more,1\n")
    with pytest.raises(UsageError, match=r"rows\.csv has changed"):
        check_unchanged(study)
    rows.unlink()
    assert "frozen copy" in check_unchanged(study)[0]
    shutil.copy(study.folder / "splits/dev.json.gz", study.folder / "splits/held_out.json.gz")
    with pytest.raises(UsageError, match="splits has changed"):
        check_unchanged(study)
