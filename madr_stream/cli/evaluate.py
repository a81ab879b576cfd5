"""Score a model on rows with known targets."""

from ..errors import ParameterError
from ..model.file import read_model
from ..model.metrics import Scoring
from ..model.plots import FitHistograms
from ..model.targets import require_one_target
from ..passes.cluster import open_passes
from .console import Parser, printable
from .files import check_plot_output, reading
from .fit_report import describe_band
from .options import Arguments, add_data, add_json, add_plot
from .report import counted, data_facts, data_lines, show
from .targets import SCORES, show_targets


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL")
    add_json(parser)
    add_plot(parser, "predicted against actual, and the residuals")
    parser.add_argument(
        "--leave-one-out",
        action="store_true",
        help="add the leave-one-out error; DATA must be the training data",
    )
    add_data(parser, cluster=True)


def run(arguments: Arguments) -> None:
    model = read_model(arguments.model)
    check_plot_output(arguments, arguments.model)
    if arguments.leave_one_out and model.kind != "madr":
        raise ParameterError(f"--leave-one-out is for madr models, and {arguments.model} is a {model.kind}")
    if arguments.plot:
        require_one_target(model.n_targets, "--plot", "leave it out")
    scoring = Scoring(model)
    with (
        reading(arguments, "scoring", model.schema) as (dataset, progress),
        open_passes(dataset, dataset.resources, progress.rows_done) as passes,
    ):
        scoring.require_targets(dataset.n_targets)
        histograms = FitHistograms.over(model, dataset) if arguments.plot else None
        sums, *counts = passes.run([scoring, histograms] if histograms else [scoring])
        scores = scoring.scores(sums)
        if arguments.leave_one_out:
            from ..estimators.madr import left_out_scores

            scores |= left_out_scores(passes, model)
    facts, band = data_facts(dataset), ("intervals", describe_band(model))
    means = {"scores": "means over the targets" if model.by_target else None, **scores, "targets": None}
    show(arguments.json, facts | scores, [*data_lines(dataset), *means.items(), band])
    if not arguments.json:
        show_targets(scores.get("targets", {}), SCORES)
    if histograms:
        title = f"{counted(facts['rows'], 'row')}: RMSE {scores['rmse']:.4g}, R² {scores['r2']:.3f}"
        title += f", {scores['coverage']:.1%} within the interval"
        histograms.plot(counts[0], arguments.plot, title, printable(facts["target"] or "target"))
