"""A model's columns in a table, where the model or the table has no names."""

from collections.abc import Sequence
from typing import NamedTuple

from ...errors import DataError
from ..source import Schema


class Positions(NamedTuple):
    """Column numbers."""

    features: list[int]
    targets: list[int]
    weights: int | None


def numbered(column: int) -> str:
    """The name of a column in a table with no header."""
    return f"column{column + 1}"


def column_names(schema: Schema) -> Sequence[str]:
    """The names by which options and messages refer to the features, even if they have none."""
    if schema.feature_names:
        return schema.feature_names
    if roles := schema.column_roles:
        return [numbered(roles.index(j)) for j in range(schema.n_features)]
    if schema.sep:
        names = [name for name in map(numbered, range(schema.n_features + 1)) if name != schema.target]
        return names[: schema.n_features]
    return list(map(str, range(schema.n_features)))


def column_roles(columns: Sequence[int], chosen: Positions) -> tuple[int | str, ...] | None:
    """`Schema.column_roles`, or None if all but one target are features, in order."""
    if chosen.features == [j for j in columns if [j] != chosen.targets]:
        return None
    roles: dict[int | None, int | str] = {j: number for number, j in enumerate(chosen.features)}
    roles |= dict.fromkeys(chosen.targets, "target")
    roles[chosen.weights] = "weights"
    return tuple(roles.get(j, "dropped") for j in columns)


def by_position(name: str, columns: list[int], named: Positions, model: Schema, remember: bool) -> Positions:
    """Match these columns to the model.

    `named` has the target and weights that were found by name, and all else as features.
    With `remember`, the table may also be laid out as in training, with or without the target.
    """
    counted = _by_count(named, model)
    roles = model.column_roles or ()
    remembered = _as_in_training(columns, roles) if remember else None
    if remembered and remembered.targets and model.targets:  # their names are their places in training
        places = dict(zip(map(numbered, range(len(roles))), columns, strict=True))
        remembered = remembered._replace(targets=[places.get(each, -1) for each in model.targets])
        remembered = remembered if -1 not in remembered.targets else None
    if remembered and counted and len(columns) < len(roles):
        if set(counted.features) != set(remembered.features):
            features, others = (",".join(map(numbered, each.features)) for each in (remembered, counted))
            raise DataError(
                f"{name} has fewer columns than the training data, and it is unclear which are absent; "
                f"pass --features {features} if the target is, or else --features {others}"
            )
        return remembered._replace(targets=counted.targets, weights=counted.weights)
    if found := remembered or counted:
        return found
    if not named.targets and len(named.features) == model.n_features + 1:
        raise DataError(
            f"{name} has one column more than the model has features; if that is the target, name it with "
            "--target, or else leave it out with --drop (without a header, columns are column1, column2, ...)"
        )
    remedy = "; leave out others with --drop" * (len(named.features) > model.n_features)
    raise DataError(
        f"{name} has {len(named.features)} features, but the model is expecting {model.n_features}{remedy}"
    )


def require_trailing_separator(name: str, width: int, features: list[int], model: Schema) -> None:
    """Refuse a table whose empty last column could be a feature with no values, rather than no column."""
    wider = _as_in_training(list(range(width)), model.column_roles or ())
    if wider and width - 1 in wider.features:
        without, missing = (",".join(map(numbered, each)) for each in (features, wider.features))
        raise DataError(
            f"{name} has nothing after its last separator; pass --features {without} if each line "
            f"only ends with one, or --features {missing} if the last column's values are missing"
        )


def _as_in_training(columns: list[int], roles: Sequence[int | str]) -> Positions | None:
    """The training data's layout, if it fits: whole, without the target, or without target and weights."""
    for absent in ((), ("target",), ("target", "weights")):
        present = [role for role in roles if role not in absent]
        if len(present) == len(columns):
            place = dict(zip(present, columns, strict=True))
            features = [place[number] for number in sorted(r for r in present if isinstance(r, int))]
            targets = [j for role, j in zip(present, columns, strict=True) if role == "target"]
            return Positions(features, targets, place.get("weights"))
    return None


def _by_count(named: Positions, model: Schema) -> Positions | None:
    """The reading in which every column is used, if there is one."""
    rest, targets, weights = named
    if len(rest) == model.n_features:
        return named
    remembered = model.target, *model.targets, model.weights
    numbers = [j for j in (*targets, weights) if j is not None and numbered(j) in remembered]
    if len(rest) + len(numbers) == model.n_features:  # the target is absent, and a feature has its number
        return Positions(sorted(rest + numbers), [], None)
    if not targets and len(rest) == model.n_features + 1:
        target_is_last = not model.feature_names and model.target in (None, numbered(rest[-1]))
        if target_is_last or model.features:
            return Positions(rest[:-1], rest[-1:], weights)
    return None
