"""Score a model on rows with known targets."""

from ..metrics import Scoring
from ..model_file import read_model
from ..passes import Passes
from .files import reading
from .options import Arguments, Parser, add_data, add_json
from .report import data_facts, data_lines, show


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL")
    add_json(parser)
    add_data(parser)


def run(arguments: Arguments) -> None:
    model = read_model(arguments.model)
    scoring = Scoring(model)
    with (
        reading(arguments, "scoring", model.schema) as (dataset, progress),
        Passes(dataset, dataset.resources, progress.rows_done) as passes,
    ):
        scores = scoring.scores(passes.run([scoring])[0])
    show(arguments.json, data_facts(dataset) | scores, [*data_lines(dataset), *scores.items()])
