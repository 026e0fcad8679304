import json
import os
import sys
from types import SimpleNamespace

import mock
import pytest

from capacity.drivers.command import CommandFailed, Runner, paced
from capacity.errors import AccessDenied, BackendError, ConfigError, OutcomeUnknown

RUNNER = Runner({}, timeout_s=60)
IMPATIENT = Runner({}, timeout_s=0.2)


def script(folder, name, text):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_arguments_reach_the_program_as_they_are():
    words = ["a b", "$HOME", "; true", "*", "`id`", "", "é"]
    echo = "import json, sys; print(json.dumps(sys.argv[1:]))"
    assert json.loads(RUNNER.run(sys.executable, "-c", echo, *words)) == words


def test_the_locale_is_fixed(monkeypatch):
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    assert RUNNER.run("printenv", "LC_ALL") == "C\n"


def test_a_failure_says_what_ran_and_what_it_said():
    with pytest.raises(CommandFailed, match=r"`sh -c .*` failed with status 5: no space") as caught:
        RUNNER.run("sh", "-c", "echo partial; echo no space >&2; exit 5")
    assert caught.value.stdout == "partial\n"
    assert "sh" not in caught.value.public.split()


def test_a_program_that_complains_at_length_neither_blocks_nor_floods_the_message():
    with pytest.raises(CommandFailed, match=r"the cause$") as caught:
        RUNNER.run("sh", "-c", "yes | head -c 300000 >&2; echo the cause >&2; exit 1")
    assert len(str(caught.value)) < 1000


def test_a_missing_program_names_its_package():
    runner = Runner({"no-such-program": "its-package"}, timeout_s=60)
    for call in (runner.check, lambda: runner.run("no-such-program")):
        with pytest.raises(AccessDenied, match="no-such-program is missing: install the package its-package"):
            call()


@pytest.mark.parametrize("prelude", ["", "trap '' TERM;"])
def test_a_timeout_is_an_unknown_outcome_and_ends_the_program(prelude):
    with RUNNER.start("sh", "-c", f"{prelude} echo $$; exec sleep 600") as process:
        pid = int(process.read(100))
        with mock.patch.object(process, "_runner", IMPATIENT), pytest.raises(OutcomeUnknown, match=r"within 0\.2 s"):
            process.finish()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_deadline_binds_commands_that_are_each_within_the_timeout():
    with pytest.raises(OutcomeUnknown):
        RUNNER.within(0.1).run("sleep", "30")


def test_a_program_that_is_killed_has_an_unknown_outcome():
    with pytest.raises(OutcomeUnknown, match="signal 9"):
        RUNNER.run("sh", "-c", "kill -9 $$")


def test_a_program_that_asks_a_question_gets_no_answer():
    with pytest.raises(CommandFailed):
        RUNNER.run("sh", "-c", "read answer")


def test_a_stream_carries_more_than_a_pipe_holds():
    with RUNNER.start("wc", "-c") as process:
        process.write(bytes(3_000_000))
        assert process.finish() == "3000000\n"


@pytest.mark.parametrize("use", [lambda process: process.read(1), lambda process: process.write(bytes(1 << 22))])
def test_a_stream_that_stalls_times_out(use):
    with IMPATIENT.start("sleep", "600") as process, pytest.raises(OutcomeUnknown):
        use(process)


@pytest.mark.parametrize(("status", "message"), [(3, "disk on fire"), (0, "before it had read all")])
def test_writing_to_a_program_that_has_ended_fails(status, message):
    with RUNNER.start("sh", "-c", f"echo disk on fire >&2; exit {status}") as process:
        with pytest.raises(BackendError, match=message):
            process.write(bytes(1 << 22))


def test_variables_get_past_a_root_helper_that_clears_them(tmp_path):
    helper = script(tmp_path, "my helper", 'test "$1" = -n && shift && exec env -i "$@"')
    conf = SimpleNamespace(root_helper=f"'{helper}' -n", command_timeout=60)
    assert Runner.from_conf(conf, {}, {"WHERE": "a b"}).run("printenv", "WHERE") == "a b\n"


def test_a_root_helper_that_refuses_names_the_right(tmp_path):
    helper = script(tmp_path, "sudo", "echo 'sudo: a password is required' >&2; exit 1")
    with pytest.raises(AccessDenied, match="needs the right to run `true x`"):
        Runner({}, 60, [helper]).run("true", "x")


def test_a_warning_of_the_root_helper_does_not_hide_the_programs_failure(tmp_path):
    helper = script(tmp_path, "sudo", "echo 'sudo: unable to resolve host' >&2; exec \"$@\"")
    with pytest.raises(CommandFailed, match="broken"):
        Runner({}, 60, [helper]).run("sh", "-c", "echo broken >&2; exit 1")


def test_a_root_helper_with_an_open_quote_is_a_configuration_error():
    with pytest.raises(ConfigError, match="root_helper"):
        Runner.from_conf(SimpleNamespace(root_helper="sudo 'x", command_timeout=1), {})


def test_a_paced_check_takes_a_tenth_of_the_time_and_stays_false():
    clock = SimpleNamespace(now=0, checks=0, answer=True)

    def check():
        clock.now += 0.1
        clock.checks += 1
        return clock.answer

    with mock.patch("capacity.drivers.command.time", SimpleNamespace(monotonic=lambda: clock.now)):
        holds = paced(check)
        assert [holds(), holds(), clock.checks] == [True, True, 2]
        while clock.now < 100:
            clock.now += 0.01
            holds()
        assert clock.checks == pytest.approx(110, abs=2)
        clock.now, clock.answer = 102, False
        assert not holds()
        clock.now, clock.answer = 200, True
        assert not holds()
