"""Plans for the benchmarks' shapes, with no data."""

from dataclasses import replace

import pytest

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR
from madr_stream.errors import BudgetError
from madr_stream.plan import costs, memory
from madr_stream.plan.planner import make_plan
from madr_stream.plan.shape import Shape
from madr_stream.system.calls import cpu_quota
from madr_stream.system.resources import Resources

THREADS = (1, 2, 8, 64, 256)


def dense(n, d):
    return Shape(n, d, d, 4 * d + 8)


def sparse(n, d, per_row):
    return Shape(n, d, per_row, 8 * per_row + 16, sparse=True)


SHAPES = {
    "tall": dense(4_000_000, 90),
    "wide": sparse(400_000, 500_000, 50),
    "curved": dense(500_000, 16).with_landmarks(1000),
    "2,000 landmarks": dense(5_000_000, 16).with_landmarks(2000),
    "3,600 landmarks": dense(500_000, 16).with_landmarks(3600),
    "small kernel": dense(2000, 8).with_landmarks(1000),
    "three rows": sparse(3, 1_000_000, 2),
    "on a cluster": replace(sparse(400_000, 500_000, 50), n_shards=8),
    **{
        f"dense {n} x {d}": dense(n, d)
        for n, d in [(1000, 33), (10_000, 33), (2_000_000, 33), (50_000_000, 4)]
    },
    **{f"dense 100000 x {d}": dense(100_000, d) for d in (4, 33, 200, 700, 1000)},
    **{f"dense {n} x {d}": dense(n, d) for n, d in [(500_000, 700), (20_000, 5000)]},
    **{f"sparse {each}": sparse(*each) for each in [(1_000_000, 50_000, 3), (300_000, 300, 20)]},
    **{f"sparse {each}": sparse(*each) for each in [(100_000, 2_000_000, 60), (20_000, 100_000, 600)]},
}
MODELS = [MADRRegressor(C=1), MADRRegressor(lambda1=0, lambda2=0), TwinSVR(C=3), TPISVR(C=1), PINSVR(C=1)]


def plan_of(shape, threads, size="1GB", model=MODELS[0]):
    settings = model._settings()
    return make_plan(shape, settings.losses, settings.solver, Resources.parse(size, threads))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("size", ["16MB", "128MB", "1GB", "8GB"])
def test_what_fits_one_thread_gets_a_plan_for_any_number(name, size):
    shape = SHAPES[name]
    for model in MODELS:
        try:
            alone = plan_of(shape, 1, size, model)
        except BudgetError:
            assert size in ("16MB", "128MB") or shape.n_columns > 1_000_000
            continue
        for threads in THREADS:
            plan, resources = plan_of(shape, threads, size, model), Resources.parse(size, threads)
            assert plan.least_memory == alone.least_memory <= plan.memory
            assert plan.threads == min(threads, plan.memory >> 23)
            ends = [stage.until for stage in plan.stages]
            assert ends == sorted(set(ends)) and ends[-1] == 5000
            for lane in (memory.square_bytes(shape.n_features), memory.MOMENT_COLUMN_BYTES * shape.n_columns):
                further = (memory.lanes_that_fit(shape, resources, lane) - 1) * lane
                assert further <= plan.memory / 3


@pytest.mark.parametrize("threads", THREADS)
def test_each_shape_gets_its_method(threads):
    def route(name, model=MODELS[0]):
        return [
            (each.method, each.preconditioner) for each in plan_of(SHAPES[name], threads, model=model).stages
        ]

    assert route("tall") == route("curved") == [("primal", "gram")]
    assert route("tall", MODELS[1]) == [("asgd", "gram"), ("primal", "gram")]
    assert route("wide")[-1] == route("on a cluster")[-1] == ("dual", "diagonal")
    assert plan_of(SHAPES["small kernel"], threads).kernel_cache == "whitened"


def test_many_threads_share_one_large_square_and_each_have_a_small_one():
    assert plan_of(SHAPES["3,600 landmarks"], 64).gram_sharers == 64
    assert plan_of(SHAPES["tall"], 64).gram_sharers == 1


def test_wide_sums_get_only_the_lanes_that_repay_their_merging():
    assert costs.split_pass(SHAPES["tall"], 0, 1500, 64)[0] == 64
    assert costs.split_pass(sparse(20_000, 2_000_000, 60), 0, 32e6, 64)[0] == 1


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
        ("0::/", {}, float("inf")),
    ],
)
def test_a_containers_cpu_quota_is_found(groups, files, expected, tmp_path):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == expected
