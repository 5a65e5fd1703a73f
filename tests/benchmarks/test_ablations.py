from pathlib import Path

import ablations
import pytest
from PIL import Image
from support.shapes import create_shapes_image

from slotrae.presets import expand_size, get_preset
from slotrae.training.loop import Trainer

ROWS = [row for path in sorted(Path(ablations.__file__).parent.glob("*.toml")) for row in ablations.read_rows(path)]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.preset}: {row.name}")
def test_every_row_builds(row, build_meta_model):
    model = build_meta_model(get_preset(row.preset).with_overrides(expand_size(row.settings)).model)
    assert list(model.generator.parameters())


def test_a_study_prints_its_table_and_trains_nothing_twice(shapes_directory, tmp_path, capsys, monkeypatch):
    for directory in ("images", "masks"):
        (tmp_path / "set" / directory).mkdir(parents=True)
    for seed in range(100, 104):
        image, labels = create_shapes_image(seed)
        image.save(tmp_path / f"set/images/{seed}.png")
        Image.fromarray(labels).save(tmp_path / f"set/masks/{seed}.png")
    rows = tmp_path / "rows.toml"
    rows.write_text('preset = "tiny"\n[[row]]\nname = "base"\n[[row]]\nname = "one"\nsettings = { "slots.count" = 1 }')

    def run_study():
        ablations.ablate(rows, shapes_directory, tmp_path / "set", tmp_path / "out", steps=2, image_metrics=("psnr",))
        return capsys.readouterr().out

    first = run_study()
    base, one = (line.split(" | ") for line in first.splitlines()[2:4])
    assert float(one[1].removesuffix(" *")) < float(base[1]) and one[1].endswith("*")
    monkeypatch.delattr(Trainer, "train_step")
    assert run_study() == first


def build_result(*scores):
    per_image = {str(index): {"mbo_i": score} for index, score in enumerate(scores)}
    return {"discovery": {"mbo_i": sum(scores) / len(scores), "per_image": per_image}}


def test_only_significant_differences_are_marked():
    results = {
        "reference": [build_result(10, 30), build_result(12, 32)],
        "within the seeds' spread": [build_result(11, 31), build_result(13, 33)],
        "owed to one image": [build_result(10, 50), build_result(12, 52)],
        "better everywhere": [build_result(20, 40), build_result(22, 42)],
    }
    assert ablations.format_column("mbo_i", results) == ["21.0", "22.0", "31.0", "31.0 *"]
