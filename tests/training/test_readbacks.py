from collections import defaultdict

from support.readbacks import ReadbackRecorder

import slotrae
from slotrae.training.loop import Trainer


def test_training_steps_read_no_value_back_from_the_device(shapes_directory, tmp_path, monkeypatch):
    locations, train_step = defaultdict(set), Trainer.train_step

    def record_step(trainer, batch):
        with ReadbackRecorder() as recorder:
            metrics = train_step(trainer, batch)
        locations[trainer.task.name].update(recorder.locations)
        return metrics

    monkeypatch.setattr(Trainer, "train_step", record_step)
    slotrae.train(shapes_directory, tmp_path, preset="tiny", steps=10, device="cpu")
    assert {"slots", "pixels"} <= set(locations)
    assert locations["slots"] == locations["pixels"] == set()
