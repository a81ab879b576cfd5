"""A change to each chunk that gives the rows other features."""

from abc import ABC, abstractmethod

from ..data import Chunk
from ..plan.shape import Shape
from .jobs import Broadcast


class Reshaping(Broadcast, ABC):
    """Passes that are viewed through it plan for its shape."""

    @abstractmethod
    def __call__(self, chunk: Chunk) -> Chunk: ...

    @abstractmethod
    def shape(self, stored: Shape) -> Shape: ...
