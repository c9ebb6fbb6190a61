import os
import pty
import subprocess
import sys

NOISY = """
import logging, os, sys, warnings
from smidgen.cli.terminal import progress, working
with working(sys.argv[1] == "verbose"):
    progress.info("Calibrating")
    print("python noise")
    os.write(1, b"native noise\\n")
    logging.getLogger("other").warning("logged noise")
    warnings.warn("warned noise")
print("result")
"""


def run(mode, stderr=subprocess.PIPE):
    command = [sys.executable, "-c", NOISY, mode]
    variables = {**os.environ, "TERM": "xterm"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=stderr, text=True, check=True, env=variables
    )
    assert done.stdout == "result\n"
    return done.stderr


def test_a_pipe_gets_no_progress_and_no_noise():
    assert run("quiet") == ""


def test_a_terminal_gets_progress_and_no_noise():
    ours, theirs = pty.openpty()
    run("quiet", theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "Calibrating" in shown and "noise" not in shown


def test_verbose_shows_steps_and_noise_on_standard_error():
    shown = run("verbose")
    for part in ("Calibrating", "python noise", "native noise", "logged noise", "warned noise"):
        assert part in shown
