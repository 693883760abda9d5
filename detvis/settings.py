"""The keys under `data:` and `hyperparameters:`, with their types and defaults."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
)

from detvis.errors import UserError

T = TypeVar("T")
D = TypeVar("D", bound="Data")
AnyCase = Annotated[T, BeforeValidator(lambda text: text.lower() if type(text) is str else text)]
Auto = AnyCase[Literal["auto"]]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Scaling = AnyCase[Literal["linear", "sqrt", "none"]]

MAX_IMAGE_SIDE = 16_384
MAX_BATCH = 1 << 20
MAX_DETECTIONS = 20_000
ImageSide = Annotated[int, Field(ge=32, le=MAX_IMAGE_SIDE)]
HeightWidth = Annotated[list[ImageSide], Field(min_length=2, max_length=2)]


class Section(BaseModel):
    # With `defer_build`, a process builds the validators of only those sections that it uses.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # Keys that leave what is learnt at each step alone, and so may change when a run is resumed.
    free_on_resume: ClassVar[set[str]]

    # What runs from before a key existed did, where that is not the key's default.
    before_keys: ClassVar[dict[str, Any]] = {}

    @classmethod
    def expanded(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """With each preset replaced by the keys that it stands for."""
        return keys


def as_list(sources: str | list[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []


def _as_text(value: object) -> object:
    """YAML reads a class or a split that is named 2 or true as no text."""
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return str(value).lower() if isinstance(value, int) else value


def _rises(window: tuple[int, ...]) -> tuple[int, ...]:
    inner = window[1:3] if len(window) == 4 else window
    is_ordered = list(window) == sorted(window) and len(inner) == 2 and inner[0] < inner[1]
    if not (is_ordered and window[0] >= -(2**31) and window[-1] < 2**32):
        raise ValueError("should be the value for black, then a higher one for white")
    return window


Text = Annotated[str, Field(min_length=1)]
Name = Annotated[Text, BeforeValidator(_as_text)]
Sources = Text | Annotated[list[Text], Field(min_length=1)]
Window = Annotated[tuple[int, ...], AfterValidator(_rises)]
LeftOut = AnyCase[Literal["columns", "images", "labels", "pages"]]


class Data(Section):
    source: Sources = Field(validation_alias=AliasChoices("source", "dataset_name"))
    validation_source: Sources | None = None
    train_split: Name | None = None
    validation_split: Name | None = None
    group_by: str | None = None
    near_duplicates: AnyCase[Literal["auto", "exclude", "keep"]] = "auto"
    skip_bad_files: bool = False
    leave_out: LeftOut | list[LeftOut] | None = None
    intensity_window: Window | None = None
    reader_version: Literal[1, 2, 3] = 3
    downloaded_path: str | None = None
    n_cpu: NonNegativeInt | None = None
    sample_interval: NonNegativeInt = 3000

    # The sources may move, and be named in other ways: a resumed run compares what they hold.
    free_on_resume = {
        *("source", "validation_source", "train_split", "validation_split", "group_by"),
        *("skip_bad_files", "leave_out", "intensity_window", "reader_version"),
        *("near_duplicates", "downloaded_path", "n_cpu", "sample_interval"),
    }

    _inherited_indexes: tuple[Any, ...] = PrivateAttr(())

    @property
    def inherited_indexes(self) -> tuple[Any, ...]:
        """The `ImageIndex` of what trained the model of `init_from`, if there is one."""
        return self._inherited_indexes

    def inherit_index(self: "D", index: Any) -> "D":
        """Return a copy under which no image of `index` is used for validation."""
        data = self.model_copy()
        data._inherited_indexes = () if index is None or not len(index) else (index,)
        return data


class ClassedData(Data):
    classes: Annotated[list[Text] | dict[str, Text | None] | None, BeforeValidator(_as_text)] = None
    image_column: Name | None = None
    label_column: Name | None = None
    split_column: Name | None = None

    free_on_resume = Data.free_on_resume | {
        "classes",
        "image_column",
        "label_column",
        "split_column",
    }


class DetectionData(ClassedData):
    format: AnyCase[Literal["auto", "coco", "voc", "yolo", "csv"]] = "auto"
    box_format: AnyCase[Literal["auto", "xyxy", "xywh", "cxcywh", "polygon"]] = "auto"
    box_columns: Name | Annotated[list[Name], Field(min_length=4, max_length=4)] | None = None
    unlabelled: AnyCase[Literal["auto", "background", "skip"]] = "auto"
    crowd: AnyCase[Literal["auto", "ignore", "objects"]] = "auto"
    exif: AnyCase[Literal["auto", "upright", "stored"]] = "auto"

    free_on_resume = ClassedData.free_on_resume | {
        *("format", "box_format", "box_columns", "unlabelled", "crowd")
    }


class Hyperparameters(Section):
    global_batch_size: Annotated[PositiveInt, Field(le=MAX_BATCH)]
    epochs: PositiveFloat | None = None
    batch_rule: bool = True
    max_batches: PositiveInt | None = None
    patience: PositiveFloat | None = None
    ema_epochs: PositiveFloat | None = None
    validate_every: PositiveFloat | None = None
    checkpoint_every: PositiveFloat | None = None
    init_from: str | None = None
    precision: AnyCase[Literal["auto", "fp32", "bf16", "fp16", "fp64"]] = "auto"
    compile: Auto | bool = "auto"
    cuda_graphs: Auto | bool = "auto"
    compress_gradients: Auto | bool = "auto"
    micro_batch_size: Auto | PositiveInt = "auto"

    before_keys = {"batch_rule": False}
    # The batch rule's cap on a whole run, for `data.reader_version` 1 and 2.
    enough_updates: ClassVar[int] = 10_000

    free_on_resume = {
        "epochs",
        "max_batches",
        "patience",
        "validate_every",
        "checkpoint_every",
        "compile",
        "cuda_graphs",
        "compress_gradients",
        "micro_batch_size",
    }

    def get_max_stretched_steps(self) -> int:
        """The batch rule stretches an epoch no further. These make 10,000 updates in 5 epochs."""
        return 2000


def _by_optimizer(*, sgd: object, adamw: object) -> Any:
    return Field(default_factory=lambda keys: sgd if keys.get("optimizer") == "sgd" else adamw)


def _by_start(*, pretrained: object, scratch: object) -> Any:
    return Field(default_factory=lambda keys: pretrained if keys.get("pretrained") else scratch)


class OptimizerHyperparameters(Hyperparameters):
    optimizer: AnyCase[Literal["sgd", "adamw", "muon"]] = "adamw"
    lr: PositiveFloat = _by_optimizer(sgd=0.01, adamw=1e-4)
    reference_batch_size: PositiveInt = 16
    lr_scaling: Scaling = _by_optimizer(sgd="linear", adamw="sqrt")
    momentum: Fraction = 0.9
    b2: Fraction = 0.999
    weight_decay: NonNegativeFloat = _by_optimizer(sgd=1e-4, adamw=0.05)
    decay_norms: bool = _by_optimizer(sgd=True, adamw=False)
    clip_grad_norm: PositiveFloat | None = None
    warmup_epochs: NonNegativeFloat = 0.135
    lr_decay: AnyCase[Literal["step", "cosine"]] = "step"
    decay_epochs: list[PositiveFloat] | None = None


class SupervisedHyperparameters(OptimizerHyperparameters):
    pretrained: str | None = None
    norm: AnyCase[Literal["frozen", "group", "batch"]] = _by_start(
        pretrained="frozen", scratch="group"
    )
    flip: Auto | bool = "auto"
    vertical_flip: bool = False
    quarter_turns: bool = False
    colour_jitter: Share = 0
    repeat_threshold: Share = 0


# Starts on the hub that are not timm's, and the backbone that each has.
HUB_BACKBONES = {
    "facebook/detr-resnet-50": "resnet50",
    "facebook/detr-resnet-101": "resnet101",
    "facebook/dinov2-small": "vit_small_patch14_dinov2",
    "facebook/dinov2-base": "vit_base_patch14_dinov2",
}


def _of_pretrained(otherwise: str) -> Any:
    def backbone(keys: dict[str, Any]) -> str:
        owner, _, model = (name := str(keys.get("pretrained"))).partition("/")
        return model.partition(".")[0] if owner == "timm" else HUB_BACKBONES.get(name, otherwise)

    return Field(default_factory=backbone)


def _stages_to_train(keys: dict[str, Any]) -> int:
    return 0 if keys.get("pretrained") in HUB_BACKBONES else 3 if keys.get("pretrained") else 5


class DetectorHyperparameters(SupervisedHyperparameters):
    backbone: AnyCase[str] = _of_pretrained("resnet50")
    trainable_stages: Annotated[int, Field(ge=0, le=5)] = Field(default_factory=_stages_to_train)
    backbone_lr_scale: PositiveFloat = 1
    head_channels: Annotated[int, Field(ge=64, multiple_of=32)] = 256
    anchor_size: Auto | Annotated[int, Field(ge=8)] = 32

    min_size: Auto | ImageSide = 800
    max_size: Auto | ImageSide = Field(1333, validate_default=True)
    upscale: bool = True
    min_scale: Annotated[float, Field(ge=0.1, le=1)] = 1.0
    scale_steps: Annotated[int, Field(ge=2, le=32)] | None = None
    crop_size: Auto | Annotated[ImageSide, Field(multiple_of=32)] | None = None
    zoom: Annotated[float, Field(ge=1, le=10)] = 1
    mosaic: Share = 0
    mosaic_until: Share = 0.8

    box_voting: bool = False
    max_detections: Auto | Annotated[int, Field(gt=10, le=MAX_DETECTIONS)] = "auto"
    scorer: AnyCase[Literal["hotcoco", "pycocotools"]] = "hotcoco"

    free_on_resume = Hyperparameters.free_on_resume | {"scorer"}

    def get_max_stretched_steps(self) -> int:
        """400 at COCO's reference batch of 16: published runs at batch 256 take 462 an epoch."""
        return max(400, 6400 // self.reference_batch_size)

    @field_validator("max_size")
    @classmethod
    def _leaves_room_for_min_size(cls, max_size: Any, info: ValidationInfo) -> Any:
        min_size = info.data.get("min_size")
        if "auto" not in (min_size, max_size) and max_size < (min_size or 0):
            raise ValueError(f"should be at least min_size, which is {min_size}")
        return max_size


class RetinaNetHyperparameters(DetectorHyperparameters):
    head_convs: Annotated[int, Field(ge=1, le=4)] = 4
    class_loss: AnyCase[Literal["focal", "quality"]] = "focal"
    box_loss_weight: PositiveFloat = 1
    anchors_per_cell: Literal[1, 9] = 9
    matching: AnyCase[Literal["iou", "top_k", "atss", "task_aligned"]] = "iou"
    box_init_scale: PositiveFloat = 1
    box_lr_scale: PositiveFloat = 1

    @classmethod
    def expanded(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if "loss" not in keys:
            return keys
        names = ("class_loss", "box_loss_weight", "matching", "box_init_scale", "box_lr_scale")
        presets = {
            "focal": ("focal", 1, "iou", 1, 1),
            "quality": ("quality", 2, "top_k", 0.15, 0.15),
        }
        if (preset := str(keys["loss"]).lower()) not in presets or keys.keys() & names:
            raise UserError(
                f"hyperparameters.loss is focal or quality, and is short for {', '.join(names)}. "
                "Set either it or those keys."
            )
        others = {key: value for key, value in keys.items() if key != "loss"}
        return others | dict(zip(names, presets[preset], strict=True))


class FasterRCNNHyperparameters(DetectorHyperparameters):
    version: AnyCase[Literal["v1", "v2"]] = "v1"
    proposals: Annotated[int, Field(ge=16, le=20_000)] = 2000
    regions_per_image: Annotated[int, Field(ge=8, le=4096)] = 512
    lr: PositiveFloat = _by_optimizer(sgd=0.02, adamw=1e-4)


class ClassifierData(ClassedData):
    class_depth: Annotated[int, Field(ge=1, le=16)] | None = None

    free_on_resume = ClassedData.free_on_resume | {"class_depth"}


class ClassifierHyperparameters(SupervisedHyperparameters):
    backbone: AnyCase[str] = _of_pretrained("mobilenetv2_100")
    trainable: AnyCase[Literal["all", "head"]] = "all"
    image_size: ImageSide | HeightWidth | None = None
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.35
    label_smoothing: Fraction = 0.0


class CycleGANData(Data):
    img_height: Annotated[ImageSide, Field(multiple_of=4)] = 256
    img_width: Annotated[ImageSide, Field(multiple_of=4)] = 256
    channels: Literal[1, 3] = 3
    intensity_window: Window | dict[Literal["A", "B"], Window | None] | None = None  # type: ignore[assignment]

    @property
    def size(self) -> tuple[int, int]:
        return self.img_height, self.img_width


def _cyclegan_weights(keys: dict[str, Any]) -> str | None:
    return "timm/efficientnet_lite0.ra_in1k" if keys.get("networks") == "projected" else None


class CycleGANHyperparameters(Hyperparameters):
    networks: AnyCase[Literal["post", "paper", "light", "projected"]] = "post"
    pretrained: str | None = Field(default_factory=_cyclegan_weights)
    backbone: AnyCase[str] = _of_pretrained("efficientnet_lite0")
    n_residual_blocks: NonNegativeInt = 9
    filters: PositiveInt = 64
    lambda_cyc: NonNegativeFloat = 10.0
    lambda_id: NonNegativeFloat = 5.0
    pool_size: NonNegativeInt = 50
    extractor: str | None = None

    lr: PositiveFloat = 2e-4
    reference_batch_size: PositiveInt = 1
    lr_scaling: Scaling = "none"
    b1: Fraction = 0.5
    b2: Fraction = 0.999
    decay_epoch: NonNegativeInt | None = None

    enough_updates = 100_000

    def get_max_stretched_steps(self) -> int:
        """Published GANs take 100,000 updates or more in 200 epochs, at any batch."""
        return 500
