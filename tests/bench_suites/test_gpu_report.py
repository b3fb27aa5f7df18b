"""The report survives its parts. Small programs stand in for those that need a GPU."""

from bench.gpu_report import Part, run
from bench.results import Report, Row, Table

SAVED = Report("bench", {"GPU": "none"}, [Table("kernels", "Some kernels", [Row("merge", "ours", {"ms": 1.5})])])
SAVE = f"import sys, time; open(sys.argv[-1], 'w').write({SAVED.to_json()!r})"


def test_failures_and_hangs_are_recorded_and_the_rest_still_runs(tmp_path):
    output = tmp_path / "report.md"
    parts = [
        Part("crash", ["-c", "raise SystemExit('it ' + 'broke')"], 60),
        Part("hang", ["-c", "import time; time.sleep(60)"], 0.2),
        Part("half", ["-c", f"{SAVE}; sys.exit(3)"], 60, is_benchmark=True),
        Part("sound", ["-c", SAVE], 60, is_benchmark=True),
    ]
    assert not run([parts[:2], [], parts[2:]], output)
    text = output.read_text()
    for expected in ("crash | failed with status 1", "it broke", "hang | stopped", "half | failed", "sound | passed"):
        assert expected in text
    assert "| merge | ours | 1.50 |" in text
    assert Report.load(output).tables == SAVED.tables * 2
    assert run([parts[-1:]], output)


def test_parts_past_the_deadline_are_failures(tmp_path):
    assert not run([[Part("late", ["-c", "pass"], 60)]], tmp_path / "report.md", seconds=0)
    assert "late | not run" in (tmp_path / "report.md").read_text()
