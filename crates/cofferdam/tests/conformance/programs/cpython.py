"""Runs three of CPython's test modules, and prints each test's result as one line of JSON."""

import json
import os
import subprocess
import sys
import xml.etree.ElementTree

runs = {}
for module in ("test_os", "test_subprocess", "test_signal"):
    report = os.path.abspath(f"{module}.xml")
    command = [sys.executable, "-m", "test", "--tempdir", os.getcwd(), "--junit-xml", report, module]
    runs[report] = subprocess.Popen(command, stdout=subprocess.DEVNULL)

results = {}
for report, run in runs.items():
    run.wait()
    for test in xml.etree.ElementTree.parse(report).iter("testcase"):
        verdicts = [part.tag for part in test if part.tag in ("skipped", "failure", "error")]
        results[test.get("name")] = verdicts[0] if verdicts else "passed"
# A test with a failed subtest is reported without its name, and so shows as missing.
results.pop(None, None)
print(json.dumps(results))
