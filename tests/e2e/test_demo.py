import re
import subprocess
import sys

import pytest
from dumps import page_data
from harness import ROOT, TAILGATE

pytestmark = pytest.mark.plain_only


def test_the_demo_runs_every_policy_and_writes_the_report(tmp_path):
    report = tmp_path / "report.html"
    command = [sys.executable, ROOT / "examples/demo.py", "--tailgate", TAILGATE, "--report", report]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^(\w+) +\d+ s +sync to v1 +\d+ s +sync to v2 +\d+ s +\d\.\d\dx least_in_flight", printed, re.M)
    assert "SIMULATED" in printed and len(set(rows)) == 8
    assert [wave["requests"] for wave in page_data(report.read_bytes())["waves"]] == [512] * 3
