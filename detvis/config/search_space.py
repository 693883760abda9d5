"""Determined's hyperparameter types, as ranges for Optuna."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from detvis.config.determined_keys import whole_number
from detvis.config.files import Config, section
from detvis.errors import UserError


class _Type(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Const(_Type):
    type: Literal["const"]
    val: Any


class _Categorical(_Type):
    """Optuna draws a place in the list, as values may be lists or mappings."""

    type: Literal["categorical"]
    vals: list[Any] = Field(min_length=1)

    def suggest(self, trial: Any, key: str) -> Any:
        return self.vals[trial.suggest_categorical(key, self.grid(key))]

    def middle(self) -> Any:
        return self.vals[0]

    def grid(self, key: str) -> list[Any]:
        return list(range(len(self.vals)))


class _Double(_Type):
    type: Literal["double"]
    minval: float
    maxval: float
    count: PositiveInt | None = None

    def suggest(self, trial: Any, key: str) -> Any:
        return trial.suggest_float(key, self.minval, self.maxval)

    def middle(self) -> Any:
        return (self.minval + self.maxval) / 2

    def grid(self, key: str) -> list[Any]:
        if not self.count:
            raise UserError(f"hyperparameters.{key} needs a count in a grid search.")
        shares = [0.5] if self.count == 1 else [i / (self.count - 1) for i in range(self.count)]
        span = self.maxval - self.minval
        return sorted({min(self.minval + share * span, self.maxval) for share in shares})


class _Log(_Double):
    """The bounds are exponents."""

    type: Literal["log"]  # type: ignore[assignment]
    base: PositiveFloat

    def suggest(self, trial: Any, key: str) -> Any:
        return self.base ** super().suggest(trial, key)

    def middle(self) -> Any:
        return self.base ** super().middle()


class _Int(_Double):
    type: Literal["int"]  # type: ignore[assignment]
    minval: int
    maxval: int

    def suggest(self, trial: Any, key: str) -> Any:
        return trial.suggest_int(key, self.minval, self.maxval)

    def middle(self) -> Any:
        return round(super().middle())

    def grid(self, key: str) -> list[Any]:
        # As in Determined, halves round away from zero.
        return sorted({int(x + math.copysign(0.5, x)) for x in super().grid(key)})


Range = _Categorical | _Double
_ANY_TYPE: TypeAdapter[_Const | Range] = TypeAdapter(
    Annotated[_Const | _Categorical | _Double | _Log | _Int, Field(discriminator="type")]
)


def ranges(hparams: Config, prefix: str = "") -> Iterator[tuple[str, Range]]:
    """What there is to search, by dotted key. Sorted, so that the order of the lines is no seed."""
    for name, value in sorted(hparams.items(), key=lambda pair: str(pair[0])):
        if isinstance(value, dict) and "type" not in value:
            yield from ranges(value, f"{prefix}{name}.")
        elif isinstance(value, dict):
            parsed = _parse(prefix + name, value)
            if not isinstance(parsed, _Const):
                yield prefix + name, parsed


def count_trials(config: Config) -> int:
    searcher = section(config, "searcher")
    if searcher.get("name") == "grid":
        space = ranges(section(config, "hyperparameters"))
        return math.prod(len(values.grid(key)) for key, values in space)
    is_search = searcher.get("name", "single") != "single"
    return whole_number(config, "searcher.max_trials") or 0 if is_search else 1


def filled(hparams: Config, chosen: Mapping[str, Any], prefix: str = "") -> Config:
    """Plain values: constants in their short form, and what was chosen in place of each range."""

    def value_of(key: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "type" not in value:
            return filled(value, chosen, f"{key}.")
        if value["type"] == "const" and "val" in value:
            return value["val"]
        if key not in chosen:
            raise UserError(
                f"hyperparameters.{key} is a range to search. Give it one value, or set "
                "searcher.name and run `detvis search`."
            )
        return chosen[key]

    return {name: value_of(f"{prefix}{name}", value) for name, value in hparams.items()}


def _parse(key: str, value: Config) -> _Const | Range:
    try:
        parsed = _ANY_TYPE.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, [key, *first["loc"][1:]]))
        raise UserError(f"hyperparameters.{where}: {first['msg']}.") from None
    if isinstance(parsed, _Double) and parsed.minval > parsed.maxval:
        raise UserError(f"hyperparameters.{key} has a minval above its maxval. Swap them.")
    return parsed
