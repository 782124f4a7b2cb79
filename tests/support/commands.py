"""Running the command line and scripts."""

import json
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

from hal.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_hal(capfd, *arguments):
    """In this process, which spares each test the import of torch."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["hal", *map(str, arguments)])
        patch.setattr(sys, "path", list(sys.path))
        main()
    return Result(ended.value.code or 0, *capfd.readouterr())


def run_python(source, **options):
    """As a script on stdin: no file, and no __main__ guard."""
    done = subprocess.run(
        [sys.executable, "-"],
        input=textwrap.dedent(source),
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    return Result(done.returncode, done.stdout, done.stderr)
