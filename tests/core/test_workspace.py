import signal
import subprocess
import sys
import time

import psutil
import pytest

import hal
from hal.plugin import Workspace


def wait_until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("the condition never came to hold")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_abort_names_the_signal_and_keeps_stderr():
    with Workspace(60) as workspace, pytest.raises(hal.CompilerCrashError, match="SIGABRT") as caught:
        workspace.run("cc", ["sh", "-c", "ulimit -c 0; echo assertion failed >&2; kill -ABRT $$"])
    assert caught.value.signal == "SIGABRT"
    assert "assertion failed" in caught.value.stderr
    assert not workspace.path.exists()


def test_failure_is_not_a_crash():
    with Workspace(60) as workspace, pytest.raises(hal.CompileError, match=r"(?s)status 3.*bad op") as caught:
        workspace.run("cc", ["sh", "-c", "echo bad op >&2; exit 3"])
    assert not isinstance(caught.value, hal.CompilerCrashError)


def test_hang_ends_the_tool_and_its_children():
    with Workspace(1) as workspace:
        with pytest.raises(hal.CompileTimeoutError, match="1 s"):
            workspace.run("cc", ["sh", "-c", "sleep 600 & echo $! > pid; wait"])
        pid = int((workspace.path / "pid").read_text())
        wait_until(lambda: is_gone(pid))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_caller(tmp_path, monkeypatch, ending):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from hal.plugin import Workspace\n"
        "with Workspace(600) as w: w.run('cc', ['sh', '-c', 'sleep 0.2; touch started; sleep 600'])"
    )
    caller = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
    wait_until(lambda: list(tmp_path.glob("*/started")))
    family = psutil.Process(caller.pid).children(recursive=True)
    caller.send_signal(ending)
    caller.wait()
    wait_until(lambda: all(is_gone(process.pid) for process in family) and not list(tmp_path.iterdir()))
    assert len(family) >= 2


def test_a_system_without_process_groups_is_refused(monkeypatch):
    monkeypatch.delattr("os.killpg")
    with pytest.raises(hal.UnavailableError, match="POSIX"), Workspace(60):
        pass
