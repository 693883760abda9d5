"""Hyperparameters that enable every option of each trial."""

SUPERVISED = {"vertical_flip": True, "quarter_turns": True, "colour_jitter": 0.3}
SUPERVISED |= {"repeat_threshold": 0.9, "optimizer": "muon"}
DETECTOR = SUPERVISED | {"zoom": 1.5, "mosaic": 0.5, "crop_size": 64, "backbone_lr_scale": 0.5}
DETECTOR |= {"box_voting": True}
OPTIONS = {
    "retinanet": DETECTOR
    | {"backbone": "test_efficientnet", "anchors_per_cell": 1, "matching": "task_aligned"},
    "faster_rcnn": DETECTOR | {"backbone": "test_convnext"},
    "classifier": SUPERVISED,
    "cyclegan": {"networks": "projected", "pretrained": None, "backbone": "test_efficientnet"},
}


def all_options(tiny):
    every = {"ema_epochs": 1, "patience": 9, "batch_rule": True, "reference_batch_size": 1}
    return OPTIONS[tiny.model] | every | {"validate_every": 1}
