import json
import re

import pytest

import meshplan
from meshplan.models.base.errors import InputError
from meshplan.planner.calibration.sources.nccl import read_nccl_logs

INFO = "gpu0:77:77 [0] NCCL INFO Channel 00/16 :    0   3   1   2"


@pytest.fixture
def read(tmp_path):
    def read_log(text, *collectives, encoding="utf-8", **options):
        (tmp_path / "log.txt").write_bytes(text.encode(encoding))
        return read_nccl_logs([tmp_path / "log.txt"], None, collectives, **options)[0]

    return read_log


def readings(log):
    return [(it.op, *it.shape.values(), it.time_us, it.set_aside) for it in log.measurements]


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize("style", ["named", "new", "old"])
def test_each_style_gives_the_out_of_place_times(read, nccl_text, style):
    log = read(nccl_text(ranks=16, nodes=2, style=style, sizes=[0, 0, 1000, 16 * 10**8]), "AllReduce")
    assert log.gpu == "H100_80G_SXM"
    assert readings(log) == [("all_reduce", 1000, 16, 2, 30.01, None), ("all_reduce", 16 * 10**8, 16, 2, 10030, None)]


@pytest.mark.parametrize(
    "disturb",
    [
        lambda text: text.replace("\n", f"\n{INFO}\n"),
        lambda text: text.replace("sum      -1", f"sum      -1{INFO}\n{INFO}\n"),  # in the middle of a row
        lambda text: text.replace("\n", "\r\n"),
        lambda text: prefixed(text, "[1,0]<stdout>:"),
        lambda text: prefixed(text, "0: "),
        lambda text: prefixed(text, " 0: "),
        lambda text: prefixed(text, "2026-03-01T10:00:00.123Z "),
        lambda text: prefixed(text, "\x1b[0m"),
        lambda text: text.partition("#  size")[0] + "Test NCCL failure common.cu:958\n" + text,  # a first try died
        lambda text: text + "  8589934592  2147483648  float  sum  -1  501",  # and this one was killed
        lambda text: re.sub(r" on gpu\d", "", text),
    ],
)
def test_noise_changes_nothing(read, nccl_text, disturb):
    text = nccl_text(ranks=16, nodes=2)
    assert readings(read(disturb(text))) == readings(read(text))


def test_a_log_saved_by_powershell(read, nccl_text):
    assert readings(read(nccl_text(), encoding="utf-16")) == readings(read(nccl_text()))


def test_several_tests_in_a_file(read, nccl_text):
    log = read("".join(nccl_text(op) for op in ("all_gather", "alltoall", "hypercube", "sendrecv")))
    assert list(dict.fromkeys(it.op for it in log.measurements)) == ["all_gather", "all_to_all", "send_recv"]
    assert "hypercube" in log.notes[0]
    unnamed = nccl_text("all_reduce", style="new") + nccl_text("broadcast", ranks=4, style="new")
    last = read(unnamed, "all_reduce", "broadcast").measurements[-1]
    assert (last.op, last.shape["ranks"]) == ("broadcast", 4)


def test_named_and_unnamed_logs_go_in_one_call(tmp_path, nccl_text):
    styles = {"all_reduce": "old", "all_gather": "named", "broadcast": "new"}
    paths = [tmp_path / f"{index}.txt" for index in range(len(styles))]
    for path, (op, style) in zip(paths, styles.items(), strict=True):
        path.write_text(nccl_text(op, style=style))
    for count, asked in ((2, ["all_reduce"]), (3, ["all_reduce", "broadcast"])):
        logs = read_nccl_logs(paths[:count], None, asked)
        assert [log.measurements[0].op for log in logs] == list(styles)[:count]
    with pytest.raises(InputError, match=r"2\.txt.*not that of all_reduce"):
        read_nccl_logs(paths, None, ["all_reduce"])


def test_the_launch_command_names_the_collective(read, nccl_text):
    log = read("$ mpirun -np 8 ./build/reduce_scatter_perf -b 8\n" + nccl_text("reduce_scatter", style="new"))
    assert {it.op for it in log.measurements} == {"reduce_scatter"}


def test_the_collective_is_asked_for_and_checked(read, nccl_text):
    assert readings(read(nccl_text(style="new"))) == readings(read(nccl_text()))  # nothing else has its bus bandwidth
    assert read(nccl_text("broadcast", style="new").replace("sum      -1", "none 0")).measurements[0].op == "broadcast"
    with pytest.raises(InputError, match=r"log\.txt.*--collective.*fits all_gather or"):
        read(nccl_text("all_gather", style="new"))
    with pytest.raises(InputError, match="not that of all_gather over 8 ranks"):
        read(nccl_text(style="new"), "all_gather")
    with pytest.raises(InputError, match="says that it holds all_reduce"):
        read(nccl_text(), "broadcast")


def test_a_cut_device_list_needs_the_counts(read, nccl_text):
    cut = re.sub(r"#  Rank  [2-9].*\n", "", nccl_text(ranks=16, nodes=2))
    with pytest.raises(InputError, match="--ranks and --nodes"):
        read(cut)
    assert read(cut, ranks=16, nodes=2).measurements[0].shape["nodes"] == 2


@pytest.mark.parametrize("lag", [0, 3, 11])
def test_interleaved_jobs_are_named_as_the_cause(read, nccl_text, lag):
    first, second = (nccl_text(style="new", bus_gb_per_s=rate).splitlines() for rate in (300, 200))
    mixed = first[:lag] + [line for pair in zip(first[lag:] + [""] * lag, second, strict=True) for line in pair]
    with pytest.raises(InputError, match=r"interleaved.*without MPI"):
        read("\n".join(mixed), "all_reduce")


def test_wrong_and_disturbed_rows_are_set_aside(read, nccl_text):
    text = nccl_text(sizes=[1024, 2048, 4096, 8192]).replace("30.01", "990.0", 1)
    text = re.sub(r"(?m)^( +4096 .*) 0$", r"\1 17", text)
    assert [(it.set_aside or "").partition(":")[0] for it in read(text).measurements] == ["noisy", "", "wrong", ""]


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("extra", [{}, {"i_min": "1.50", "i_max": "90.1", "i_p99": "88.0", "i_cv%": "3"}])
def test_each_column_is_found_whatever_stands_between(read, nccl_text, has_header, extra):
    names, more = " ".join(["time algbw busbw #wrong", *extra]), " ".join(extra.values())
    lines = [nccl_text().partition("#  size")[0], f"# size count type redop root {names} {names}" * has_header]
    for power, in_place_us, errors in [(20, 100, "0"), (21, 20, "0"), (22, 100, "2.09715e+06")]:
        rates = f"{2**power / 1e5:.2f} {1.75 * 2**power / 1e5:.2f}"
        lines.append(f"{2**power} 1 float sum -1 100.0 {rates} 0 {more} {in_place_us}.0 {rates} {errors} {more}")
    found = read("\n".join(lines)).measurements
    assert [(it.time_us, (it.set_aside or "")[:5]) for it in found] == [(100, ""), (100, "noisy"), (100, "wrong")]


def test_the_json_of_a_test_reads_as_what_it_printed(read, nccl_text):
    text, results = nccl_text(ranks=16, nodes=2), []
    for cells in (line.split() for line in text.splitlines() if "float" in line):
        halves = [
            dict(zip(("time", "alg_bw", "bus_bw", "nwrong"), map(float, it), strict=True))
            for it in (cells[5:9], cells[9:])
        ]
        results.append({"size": int(cells[0]), "type": "float", "out_of_place": halves[0], "in_place": halves[1]})
    devices = [
        {"rank": n, "group": 0, "hostname": f"gpu{n // 8}", "device_info": "NVIDIA H100 80GB HBM3"} for n in range(16)
    ]
    report = {
        "args": ["build/all_reduce_perf"],
        "nccl_version": 22707,
        "config": {"devices": devices},
        "results": results,
    }
    assert readings(read(json.dumps(report))) == readings(read(text))
    with pytest.raises(InputError, match="unfinished"):
        read(json.dumps(report)[:-50])


@pytest.mark.parametrize("text", ["", "hello\n", "0 0 float sum -1 30.0 0.00 0.00\n"])
def test_other_files_are_refused(cli, db, tmp_path, text):
    (tmp_path / "log").write_text(text)
    outcome = cli("calibrate", "--nccl", tmp_path / "log", "--gpu", "h100", "--collective", "all_reduce")
    assert outcome.code == 2 and str(tmp_path / "log") in outcome.err and not db.exists()


@pytest.mark.parametrize(("bus_gb_per_s", "usable"), [(480, True), (5000, False)])
def test_in_switch_reduction_may_beat_a_ring_but_not_the_link(cli, tmp_path, nccl_text, bus_gb_per_s, usable):
    (tmp_path / "log").write_text(nccl_text(bus_gb_per_s=bus_gb_per_s, sizes=[2**30, 2**33]))
    outcome = cli("calibrate", "--nccl", tmp_path / "log", "--json")
    assert (outcome.code, outcome.json["active"]) == (0, usable)
    assert ("impossible" in outcome.err) != usable


def test_a_slow_fabric_slows_other_collectives_and_sizes_of_job(cli, tmp_path, nccl_text, job):
    job["cluster"]["num_gpus"], job["software"] = 64, {"dp_overlap": False}
    one_node = job | {"cluster": {"gpu": "H100", "num_gpus": 8}}
    before, alone = meshplan.estimate(job), meshplan.estimate(one_node)
    (tmp_path / "log").write_text(nccl_text(ranks=16, nodes=2, bus_gb_per_s=90))  # a quarter of what 8 NICs carry
    assert cli("calibrate", "--nccl", tmp_path / "log", "--accept").code == 0
    assert 2.5 < meshplan.estimate(job).time_breakdown_s["dp"] / before.time_breakdown_s["dp"] < 5
    assert meshplan.estimate(one_node).step_time_s == alone.step_time_s


def test_a_job_is_told_where_the_table_overrides_it_or_passes_it_by(cli, tmp_path, nccl_text, job):
    (tmp_path / "log").write_text(nccl_text(ranks=16, nodes=2))
    assert cli("calibrate", "--nccl", tmp_path / "log", "--accept").code == 0
    assert meshplan.estimate(job).warnings == ()
    faster = meshplan.load_job(job, overrides={"cluster.scaleout_gbps": 800})
    assert "overrides scaleout_gbps = 800" in meshplan.estimate(faster).warnings[0]
    variant = meshplan.load_job(job, overrides={"cluster.gpu": {"base": "h100", "memory_gib": 95}, "search.top": 1})
    result = meshplan.search(variant)
    assert "does not apply" in result.warnings[0] and result.plans[0].cost_table_id is None
