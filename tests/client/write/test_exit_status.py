"""A file that is open as its program exits is written only if the status is known to be 0."""

import sys

import pytest

from tests.client.write.programs import LATE_PRELUDE, NAMES, PRELUDE

IS_MONITORED = sys.version_info >= (3, 12)


@pytest.mark.parametrize(
    ("ending", "is_written"),
    [("sys.exit(0)", True), ("sys.exit(len([]))", True), ("raise SystemExit", True), ("sys.exit(1)", False)],
)
def test_a_script_may_end_with_an_exit_of_its_own(run_program, ending, is_written):
    assert run_program(f"file = begin('a'); {ending}") == ((["a"], 0) if is_written else ([], 1))


def test_an_exit_that_answers_an_exception_is_no_good_ending(run_program):
    script = """
try:
    work("1 / 0")
except ZeroDivisionError as error:
    sys.exit(str(error))
"""
    assert not set(run_program(script)[0]) & set(NAMES)


@pytest.mark.parametrize(
    ("ending", "is_written"),
    [
        ("sys.exit(main(0))", True),
        ("sys.exit(main(1))", False),
        ("raise SystemExit(main('no'))", False),
        ("sys.exit((lambda: main(0))())", True),
        ("sys.exit((lambda: main(1))())", False),
        ("sys.exit((lambda: int(main(0)))())", True),
        ("sys.exit((lambda: main(0, lambda _: 1 / 0))())", False),
        ("sys.exit(main(0) or 0)", True),
        ("sys.exit(main(0, lambda _: exec('raise SystemExit(1)')) or 0)", False),
        ("main(0, exit)", True),
        ("main(0, lambda _: quit(1))", False),
        ("import asyncio\nasync def run(): main(0, lambda _: sys.exit())\nasyncio.run(run())", True),
        ("import asyncio\nasync def run(): main(0, lambda _: 1 / 0)\nasyncio.run(run())", False),
        ("run_app(0)", True),
        ("run_app(2)", False),
        ("run_command(0)", True),
        ("run_command(1)", False),
    ],
)
def test_the_status_of_an_exit_decides_at_any_depth(run_program, ending, is_written):
    script = f"""
def main(status, leave=int):
    global kept
    kept, local = begin("global"), begin("local")
    atexit.register(begin("closed at exit").close)
    leave(0)
    atexit.register(id, local)  # It outlives the return.
    return status

def run_app(status):
    try:
        sys.exit(main(status))
    finally:
        sys.stdout.flush()

def run_command(status):
    def leave(_):
        try:
            raise RuntimeError
        except RuntimeError:
            sys.exit(status)

    main(0, leave)

{ending}
"""
    assert run_program(script) == ((["closed at exit", "global", "local"], 0) if is_written else ([], 3))


MAIN = """
import contextlib
STATUS = {status}

def main(status):
    global kept
    kept = begin("a")
    {body}

sys.exit(main(STATUS))
"""
either_status = pytest.mark.parametrize(("status", "result"), [(0, (["a"], 0)), (2, ([], 1))])


@either_status
def test_a_tracker_may_have_hooked_exit_before_warmfs_is_imported(run_program, status, result):
    hook = """
import sys

class Hooks:
    def exit(self, code=0, original=sys.exit):
        original(code)

sys.exit = Hooks().exit
"""
    assert run_program(MAIN.format(status=status, body="return int(status)"), hook + PRELUDE) == result


@either_status
def test_a_script_may_have_imported_exit_before_warmfs(run_program, status, result):
    script = MAIN.format(status=status, body="exit(status)")
    assert run_program(script, f"from sys import exit\n{PRELUDE}") == result


@either_status
@pytest.mark.parametrize("body", ["return 1 if status else 0", "return int(status)"])
def test_main_may_work_out_its_status(run_program, body, status, result):
    assert run_program(MAIN.format(status=status, body=body)) == result


@either_status
@pytest.mark.parametrize(
    "body",
    [
        "return STATUS",
        "with contextlib.nullcontext(): return status",
        "try: return status\n    finally: sys.stdout.flush()",
        "try: 1 / 0\n    except ZeroDivisionError as error: return status",
    ],
)
def test_the_status_of_main_decides_though_warmfs_is_imported_inside_it(run_program, body, status, result):
    assert run_program(MAIN.format(status=status, body=body), LATE_PRELUDE) == result


@pytest.mark.parametrize(("status", "result"), [("len([])", (["a"], 0)), ("len([0])", ([], 1))])
def test_the_result_of_a_main_task_may_be_the_status(run_program, status, result):
    script = f"""
import asyncio

async def main():
    global kept
    kept = begin("a")
    return {status}

sys.exit(asyncio.run(main()))
"""
    assert run_program(script) == result


def test_an_exit_from_a_signal_handler_of_asyncio_publishes_nothing(run_program):
    script = """
import asyncio

async def main():
    file = begin("a")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: sys.exit(0))
    signal.raise_signal(signal.SIGTERM)
    await asyncio.Event().wait()

asyncio.run(main())
"""
    assert run_program(script) == ([], 1)


def test_an_exit_that_was_caught_hides_no_later_failure(run_program):
    script = """
def fail(error):
    try:
        sys.exit(0)
    except SystemExit:
        pass
    raise error

def main(name, error):
    file = begin(name)
    fail(error)

multiprocessing.get_context("fork").Process(target=main, args=["child", ValueError]).start()
main("parent", SystemExit(1))
"""
    assert run_program(script) == ([], 2)


REPLACED_EXIT = """
def fail():
    raise ValueError

def main(handler, ending):
    global kept
    kept, local = begin(f"{ending} {handler} global"), begin(f"{ending} {handler} local")
    exec(f"try:\\n try: sys.exit(0)\\n {handler}: {ending}\\nfinally: pass")
"""


def test_a_child_whose_exit_gives_way_to_a_failure_publishes_nothing(run_program):
    script = """
def leave():
    raise SystemExit(1)

for ending in ["raise ValueError", "fail()", "sys.exit(1)", "leave()", "sys.exit(0)", "raise"]:
    for handler in ["except SystemExit", "finally"]:
        multiprocessing.get_context("fork").Process(target=main, args=[handler, ending]).start()
"""
    written, discards = run_program(REPLACED_EXIT + script)
    endings = [name.partition(" except")[0].partition(" finally")[0] for name in written]
    assert (endings, discards) == (["raise"] * 4 + ["sys.exit(0)"] * 4, 16)


@pytest.mark.parametrize(
    ("handler", "ending", "is_written"),
    [
        ("except SystemExit", "raise SystemExit(1)", False),
        pytest.param("finally", "sys.exit(1)", False, marks=pytest.mark.full),
        pytest.param("except SystemExit", "exit(1)", False, marks=pytest.mark.full),
        pytest.param("except SystemExit", "fail()", False, marks=pytest.mark.full),
        pytest.param("except SystemExit", "raise", True, marks=pytest.mark.full),
        pytest.param("except KeyboardInterrupt", "exit(1)", True, marks=pytest.mark.full),
        pytest.param("except Exception", "raise SystemExit(1)", True, marks=pytest.mark.full),
    ],
)
def test_a_program_whose_exit_gives_way_to_a_failure_publishes_nothing(
    run_program, handler, ending, is_written
):
    written, discards = run_program(f"{REPLACED_EXIT}main{handler, ending}")
    assert (len(written), discards) == ((2, 0) if is_written else (0, 2))


def cases(*values):
    """Each starts a program, so `make test` runs only the first."""
    return [values[0], *(pytest.param(each, marks=pytest.mark.full) for each in values[1:])]


def late_main(status, body="return status", ending="sys.exit(main(STATUS))"):
    return MAIN.format(status=status, body=body).replace("sys.exit(main(STATUS))", ending), LATE_PRELUDE


@either_status
@pytest.mark.parametrize(
    "result_of_main",
    cases(
        "int(status > 1)",
        "not status == 0",
        "status or None or 0",
        "status and 1",
        "1 if status is not None and outcome.errors else 0",
        "0 if status == 0 else 'It has failed'",
        "len(outcome.errors)",
        "outcome.status",
        "bool(outcome.errors)",
    ),
)
def test_a_status_that_main_computes_decides(run_program, result_of_main, status, result):
    body = "import types; outcome = types.SimpleNamespace(status=status, errors=[0] * status)\n    return "
    assert run_program(*late_main(status, body + result_of_main, "raise SystemExit(main(STATUS))")) == result


@either_status
@pytest.mark.parametrize(
    "given", cases("1 if main(STATUS) else 0", "main(STATUS) or 0", "not main(STATUS) == 0")
)
def test_the_result_of_main_may_be_turned_into_the_status(run_program, given, status, result):
    body = "with contextlib.nullcontext(): return 1 if status else 0"
    assert run_program(*late_main(status, body, f"sys.exit({given})")) == result


HIDDEN = {
    "a call": {"body": "return abs(status)"},
    "a choice by a call": {"body": "return 1 if abs(status) else 0"},
    "a variable that is reused": {"body": "try: return status\n    finally: status = 0"},
    "a list that is emptied": {
        "body": "errors = [0] * status\n    try: return len(errors)\n    finally: errors.clear()"
    },
    "a global that the caller resets": {
        "body": "return STATUS",
        "ending": "try: sys.exit(main(0))\nfinally: STATUS = 0",
    },
    "arithmetic": {"body": "return status * 1"},
    "a length of the user's": {"body": "return len(type('Sized', (), {'__len__': lambda _: status})())"},
    "a result that is passed on": {"ending": "sys.exit(abs(main(STATUS)))"},
    "a raise in a function": {"body": "raise SystemExit(status)"},
    "a library's exit": {
        "body": "leave(status)",
        "ending": "leave = lambda status, exit=sys.exit: exit(status)\nmain(STATUS)",
    },
    "a second exit": {
        "body": "return 0",
        "ending": "try: sys.exit(main(0))\nexcept SystemExit: raise SystemExit(STATUS)",
    },
    "a status that is changed": {
        "body": "return 0",
        "ending": "try: sys.exit(main(0))\nexcept SystemExit as error: error.code = STATUS; raise",
    },
}


@pytest.mark.parametrize("case", cases(*HIDDEN))
def test_a_failure_publishes_nothing_however_its_status_comes_about(run_program, case):
    assert run_program(*late_main(2, **HIDDEN[case])) == ([], 1)


@pytest.mark.parametrize("case", cases(*HIDDEN))
def test_a_success_that_no_bytecode_shows_needs_monitoring(run_program, case):
    assert run_program(*late_main(0, **HIDDEN[case])) == ((["a"], 0) if IS_MONITORED else ([], 1))


@either_status
def test_a_script_may_compute_the_status_that_it_raises(run_program, status, result):
    assert run_program(f"file = begin('a'); errors = [0] * {status}\nraise SystemExit(len(errors))") == result


@pytest.mark.parametrize("status", ["0", "1", "abs(1)"])
def test_what_main_drops_by_returning_is_written_before_any_exit(run_program, status):
    script = f"""
def main():
    local, packed = begin("local"), begin("packed.gz")
    return {status}

raise SystemExit(main())
"""
    assert run_program(script) == (["local", "packed.gz"], 0)


@pytest.mark.parametrize(
    "ending",
    cases(
        "try: terminate()\nexcept SystemExit as error: sys.exit(error.code)",
        "try: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: sys.exit(0)",
        "try: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: raise SystemExit",
        "signal.signal(15, lambda *_: 1 / 0)\ntry: signal.raise_signal(15)\nexcept Exception: sys.exit(0)",
        "def stop(*given): del given; sys.exit(0)\nsignal.signal(15, stop); signal.raise_signal(15)",
        "def stop(*_): raise SystemExit\nsignal.signal(15, stop); signal.raise_signal(15)",
    ),
)
def test_an_exit_that_answers_a_signal_is_no_success(run_program, ending):
    assert run_program(f"file = begin('a')\n{ending}") == ([], 1)


def test_a_signal_handler_may_also_be_the_ordinary_way_out(run_program):
    script = """
def shut_down(number=None, frame=None):
    sys.exit(0)

signal.signal(signal.SIGTERM, shut_down)
file = begin("a")
shut_down()
"""
    assert run_program(script) == (["a"], 0)


def test_an_exit_leaves_the_arguments_on_its_way_alone(run_program):
    script = """
import weakref

file = begin("a")
(lambda dead: sys.exit(0))(weakref.proxy(set()))
"""
    assert run_program(script) == (["a"], 0)


ENDINGS = {"pass": True, "1 / 0": False, "sys.exit(0)": True, "sys.exit(1)": False, "terminate()": False}


@pytest.mark.parametrize("ending", cases("1 / 0", "pass", "sys.exit(0)", "sys.exit(1)", "terminate()"))
def test_a_package_may_write_before_its_module_runs(run_program, tmp_path, ending):
    (package := tmp_path / "package").mkdir()
    (package / "__init__.py").write_text(f"{PRELUDE}early = begin('early')")
    (package / "train.py").write_text(f"from package import *\nlate = begin('late')\n{ending}")
    expected = (["early", "late"], 0) if ENDINGS[ending] else ([], 2)
    assert run_program("", start=["-m", "package.train"]) == expected


@pytest.mark.parametrize("method", cases("spawn", "forkserver"))
def test_a_child_may_open_a_file_while_it_imports_its_program(run_program, method):
    script = f"""
if __name__ == "__main__":
    (context := multiprocessing.get_context({method!r})).set_forkserver_preload([])
    for ending in {list(ENDINGS)}:
        (child := context.Process(target=eval, args=["0"], name=ending)).start()
        child.join()
else:
    ending = multiprocessing.current_process().name
    log = begin(ending.replace("/", "by"))
    multiprocessing.process.BaseProcess.run = lambda _: exec(ending)
"""
    assert run_program(script) == (["pass", "sys.exit(0)"], 3)


def test_a_child_that_fails_to_import_its_program_publishes_nothing(run_program):
    script = """
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process().start()
else:
    log = begin("a")
    1 / 0
"""
    assert run_program(script) == ([], 1)


@pytest.mark.skipif(not IS_MONITORED, reason="needs sys.monitoring")
@either_status
def test_another_tool_may_be_monitoring_the_program(run_program, status, result):
    script = f"""
sys.monitoring.use_tool_id(4, "other")
seen = []
sys.monitoring.register_callback(4, sys.monitoring.events.PY_UNWIND, lambda *event: seen.append(event[2]))
sys.monitoring.set_events(4, sys.monitoring.events.PY_UNWIND)
atexit.register(lambda: SystemExit in map(type, seen) or 1 / 0)
file = begin("a")
sys.exit({status})
"""
    assert run_program(script) == result
