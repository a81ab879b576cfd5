"""The start of a stream whose splines or kind are still to be chosen."""

import threading
import warnings
from dataclasses import dataclass, field, replace

from ..data import Chunk, Dataset, Schema
from ..data.chunk import concatenate
from ..data.encoding.encoder import Encoder
from ..data.encoding.expansion import TermExpansion
from ..data.storage.held import HeldRows
from ..errors import WildValueWarning
from ..fit.interactions import listed_pairs
from ..fit.settings import FitSettings
from ..model.model import Model
from ..online.log_rows import require_amounts
from ..online.stream import MOST_UNMERGED, Stream, check_magnitudes, check_settings, reconfigured
from ..plan.shape import Shape
from ..plan.splines import MOST_SAMPLE_ROWS, plan_splines
from ..progress import Monitor
from ..system.resources import Resources

HELD_SHARE = 1 / 16  # of the memory
GROWTH = 1.5  # of the rows, after which a look chooses again


@dataclass(eq=False, repr=False)
class FirstRows:
    """It holds every row, and a look is a `fit`. Until the next fit is due, a stream goes on from the last.

    Once the rows are as many as a choice can use, or fill their room, it is `settled`: that stream is the
    whole state from then on.
    """

    schema: Schema
    settings: FitSettings
    resources: Resources
    chunks: list[Chunk] = field(default_factory=list)  # coded rows, if they are a table's
    fitted: Model | None = None  # until another is due
    stream: Stream | None = None  # if rows have come since
    warned: bool = False

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    @classmethod
    def start(cls, schema: Schema, settings: FitSettings, resources: Resources) -> "FirstRows":
        """What would make every later fit fail is refused now."""
        check_settings(settings, settings.parameters)
        listed_pairs(schema, settings.features.interactions)
        if settings.features.kernel == "spline":
            plan_splines(Shape(MOST_SAMPLE_ROWS, schema.n_features, schema.n_features, 0), resources)
        return cls(schema, settings, resources)

    @property
    def settled(self) -> Stream | None:
        return None if self.chunks else self.stream

    def configure(self, settings: FitSettings, resources: Resources) -> None:
        (self.settings, differs), self.resources = reconfigured(self.settings, settings), resources
        if differs:
            self.fitted = self.stream = None
        elif self.stream:
            self.stream.configure(settings, resources)

    def check(self, features: Chunk) -> None:
        """Refuse the values that a stream would."""
        check_magnitudes(features)
        if self.settings.parameters["log_target"]:
            require_amounts(features)

    def add(self, chunk: Chunk, schema: Schema) -> None:
        """The chunk is coded by `schema`, which may have gained levels."""
        chunks = [*self.chunks, chunk]
        n_rows, size = sum(each.n_rows for each in chunks), sum(each.nbytes for each in chunks)
        if n_rows >= MOST_SAMPLE_ROWS or size > HELD_SHARE * self.resources.memory:
            self.stream = self._stream_from(self._fit(chunks, schema), chunks)
            self.schema, self.chunks, self.fitted = schema, [], None
            return
        fitted = self.fitted
        if fitted and n_rows < GROWTH * (fitted.summary.rows + fitted.summary.skipped):
            stream = self.stream or self._stream_from(fitted, self.chunks)
            if fitted.splines:
                keyed = stream.schema
                if keyed.encoder and schema.encoder:
                    keyed = keyed.with_encoder(Encoder(schema.encoder.columns, keyed.encoder.terms))
                stream.grow(_features(chunk, keyed), keyed)
            stream.add(_features(chunk, stream.schema))
            self.stream = stream
        else:
            self.fitted = self.stream = None
        self.schema = schema
        self.chunks = [concatenate(chunks)] if len(chunks) > MOST_UNMERGED else [*chunks[:-1], chunk.copied()]

    def model(self) -> Model:
        with self._lock:
            self.fitted = self.fitted or self._fit(self.chunks, self.schema)
        return self.stream.model() if self.stream else self.fitted

    def described(self, model: Model) -> Model:
        return self.stream.described(model) if self.stream else model

    def _fit(self, chunks: list[Chunk], schema: Schema) -> Model:
        from .loading import ESTIMATORS

        parameters = self.settings.parameters
        estimator = ESTIMATORS[self.settings.kind](**parameters)
        estimator.set_params(random_state=self.settings.features.seed)
        rows = HeldRows("the rows given to partial_fit", replace(concatenate(chunks), start=0), schema)
        with warnings.catch_warnings():
            if self.warned:
                warnings.simplefilter("ignore", WildValueWarning)
            model = estimator._fit_dataset(Dataset([rows], self.resources), Monitor()).model_
        self.warned |= model.summary.skipped > 0
        return replace(model, parameters=parameters)

    def _stream_from(self, fitted: Model, chunks: list[Chunk]) -> Stream:
        rows = (_features(chunk, fitted.schema) for chunk in chunks)
        return Stream.of_fit(fitted, rows, self.settings, self.resources)


def _features(coded: Chunk, schema: Schema) -> Chunk:
    if schema.encoder is None:
        return coded
    return replace(TermExpansion(schema.encoder)(coded.values), y=coded.y, weights=coded.weights)
