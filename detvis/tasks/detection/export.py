"""A saved detector as torchvision's module."""

from detvis.nn.model_folder import Saved
from detvis.stock import detectors, tiling
from detvis.system.text import call_text
from detvis.tasks.detection.detector import Detector
from detvis.tasks.detection.onnx_graph import detector_graph, get_row_limit
from detvis.tasks.export import Export, stock_module

# With these values, one call of torchvision builds the same module.
_TORCHVISION = {"backbone": "resnet50", "head_channels": 256, "anchor_size": 32, "head_convs": 4}
_TORCHVISION |= {"proposals": 2000, "upscale": True, "max_detections": 100, "anchors_per_cell": 9}
_TORCHVISION |= {"box_voting": False}
_LARGEST_SAMPLE = 800
_TILING_INSTRUCTIONS = (
    "Large images need tiles, as preprocessing.tiles defines. To get the boxes of `detvis predict` "
    "at any image size, call detect_image(image, run_model, description) from the file that "
    "`tiling_script` names, with a uint8 array [H, W, 3] and this JSON object. run_model takes "
    "float32 [3, H, W] and returns its boxes, scores and labels with resizing off: in ONNX, set "
    "the float32 scalar input resize_enabled to 0; in PyTorch, set "
    "model.transform.resize_enabled = 0."
)


def torchvision_export(saved: Saved, network: Detector, function: str, threshold: float) -> Export:
    design = {"name": network.name, **vars(network.architecture)}
    preprocessing, first_label = saved.description.preprocessing, network.head_layout.background
    sizes = {key: preprocessing[key] for key in ("min_size", "max_size")}
    arguments = design | sizes | {"upscale": preprocessing.get("upscale", True)}
    arguments["max_detections"] = saved.description.inference.get("max_detections", 100)
    arguments |= {key: list(preprocessing[key]) for key in ("mean", "std")}
    call = None
    if design["norm"] != "group" and all(arguments.get(k, v) == v for k, v in _TORCHVISION.items()):
        head = {"weights_backbone": None, "num_classes": design["num_classes"] + first_label}
        call = call_text(f"torchvision.models.detection.{function}", head | sizes)
    module = stock_module(detectors, arguments, saved)
    instructions = (
        f"Scale RGB pixels to 0 to 1. Label {first_label} is the first class. Boxes that score "
        "`threshold` or more are the detections. A pass returns at most `row_limit` boxes: for "
        "images more crowded than the run's, raise inference.max_detections in model.json and "
        "export again."
    )
    script = tiling if "tiles" in preprocessing else None
    if script:
        instructions += f" {_TILING_INSTRUCTIONS}"
    graph = detector_graph(module, min(sizes["min_size"], _LARGEST_SAMPLE))
    facts = {"threshold": threshold, "row_limit": get_row_limit(module)}
    return Export(module, instructions, graph, detectors, arguments, call, facts, script)
