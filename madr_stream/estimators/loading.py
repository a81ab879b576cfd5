"""The estimators by kind, and loading one from its file."""

from ..errors import ParameterError
from ..model.file import damaged, read_model
from ..system.output import Path
from ..system.urls import located
from .base import Estimator
from .madr import MADRRegressor
from .parameters import check_parameters
from .twins import PINSVR, TPISVR, TwinSVR

ESTIMATORS: dict[str, type[Estimator]] = {cls.kind: cls for cls in (MADRRegressor, TwinSVR, TPISVR, PINSVR)}


def load_model(path: Path) -> Estimator:
    """Read a model that `save` or `madr-stream train` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : str or path-like
        The model's file.

    Returns
    -------
    MADRRegressor, TwinSVR, TPISVR or PINSVR
        The fitted estimator, with the parameters that it was fitted with.

    Raises
    ------
    DataError
        If the file is not a model, is damaged, or has a newer format.
    """
    model = read_model(path)
    try:
        estimator = ESTIMATORS[model.kind](**model.parameters)
        check_parameters(estimator)
    except (TypeError, ParameterError) as error:
        raise damaged(located(path), error) from None
    return estimator._adopt(model)
