"""The report survives its parts and its own interruption. Small programs stand in for those that need a GPU."""

import os
import signal

import pytest

from bench import goals, gpu_report
from bench.gpu_report import QUICK_SECONDS, phases, quick, run
from bench.parts import Part
from bench.results import Report, Row, Table

GOAL = f"{goals.PREFIX}: merging, at 1 ms: met"
TABLE = Table("kernels", "Some kernels", [Row("merge", "ours", {"ms": 1.5})], [GOAL])
SAVED = Report("bench", {"GPU": "none"}, [TABLE])
SAVE = f"import sys, time; open(sys.argv[-1], 'w').write({SAVED.to_json()!r})"


def names(chosen):
    return [part.name for phase in chosen for part in phase]


def test_failures_and_hangs_are_recorded_and_the_rest_still_runs(tmp_path):
    output = tmp_path / "report.md"
    parts = [
        Part("crash", ["-c", "raise SystemExit('it ' + 'broke')"], 60),
        Part("hang", ["-c", "import time; time.sleep(60)"], 0.2),
        Part("half", ["-c", f"{SAVE}; sys.exit(3)"], 60, is_benchmark=True),
        Part("sound", ["-c", SAVE], 60, is_benchmark=True),
    ]
    assert not run([parts[:2], [], parts[2:]], output, "subject")
    text = output.read_text()
    for expected in ("crash | failed with status 1", "it broke", "hang | stopped", "half | failed", "sound | passed"):
        assert expected in text
    assert "| merge | ours | 1.50 |" in text and text.index(f"{GOAL} (sound)") < text.index("## ")
    assert Report.load(output).tables == SAVED.tables * 2
    assert run([parts[-1:]], output, "subject")


def test_an_interrupted_report_goes_on_where_it_stopped(tmp_path, monkeypatch):
    output, log, process_id = tmp_path / "report.md", tmp_path / "log", tmp_path / "id"

    def logging(name, then="pass"):
        return [Part(name, ["-c", f"import os, time; open({str(log)!r}, 'a').write({name!r}); {then}"], 60, True)]

    def report(*arguments, b="pass", subject="one"):
        monkeypatch.setattr(gpu_report, "phases", lambda gpus: [logging("a", SAVE), logging("b", b), logging("c")])
        monkeypatch.setattr(gpu_report, "subject_of_this_run", lambda: subject)
        log.write_text("")
        handler = signal.getsignal(signal.SIGTERM)
        try:
            return gpu_report.main(["--output", str(output), *arguments]), log.read_text()
        finally:
            signal.signal(signal.SIGTERM, handler)

    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    interrupt = f"open({str(process_id)!r}, 'w').write(str(os.getpid())); os.kill(os.getppid(), 15); time.sleep(60)"
    assert report(b=f"time.sleep(0.2); {interrupt}") == (130, "ab")
    assert "| a | passed" in output.read_text() and "| b |" not in output.read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process_id.read_text()), 0)

    assert report() == (0, "bc")
    assert Report.load(output).tables == SAVED.tables
    assert report() == (0, "")
    assert report("--only", "b", "--again", b="1 / 0") == (1, "b")
    assert report() == (1, "")
    assert report(subject="changed code") == (0, "abc")
    output.with_name("report.md.state").write_text("{")
    assert report("--quick", subject="changed code") == (0, "abc")


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_the_quick_parts_come_first_and_fit_ten_minutes(gpus):
    subset = quick(phases(gpus))
    assert sum(max(part.seconds for part in phase) for phase in subset) < QUICK_SECONDS == 600
    assert names(phases(gpus))[: len(names(subset))] == names(subset)
    assert {"check", "replay-goals", "blocks-goals"} <= set(names(subset))
