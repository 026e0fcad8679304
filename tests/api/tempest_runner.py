"""Run by tempest's own Python: runs its volume tests, and writes each one's outcome to a JSON file."""

import json
import sys
import unittest


def each_test(suite):
    for item in suite:
        yield from each_test(item) if isinstance(item, unittest.TestSuite) else [item]


def name(test):
    return test.id().removeprefix("tempest.api.volume.").partition("[")[0]


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(name(test))


tests = list(each_test(unittest.defaultTestLoader.discover("tempest.api.volume")))
names, outcomes = list(map(name, tests)), Outcomes()
unittest.TestSuite(tests).run(outcomes)
with open(sys.argv[1], "w") as file:
    failed = {name(test): text for test, text in (*outcomes.failures, *outcomes.errors)}
    skipped = {name(test): reason for test, reason in outcomes.skipped}
    json.dump({"all": names, "passed": outcomes.passed, "failed": failed, "skipped": skipped}, file)
