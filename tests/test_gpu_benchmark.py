"""The GPU benchmark patches private functions by name, so a rename can break it."""

import sys

from benchmarks import gpu


def test_cpu_dry_run_reports_phase_timings(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse", "--only", "fits"])
    gpu.main()
    assert capsys.readouterr().out.count("factoring blocks") == 2
