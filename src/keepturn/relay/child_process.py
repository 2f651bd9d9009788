"""Runs a command as a shell would: each signal reaches it once, and its exit status is propagated."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":

    def run_command(command: Sequence[str], env: Mapping[str, str]) -> int:
        for signal_number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(signal_number, lambda *_: None)  # the console signals every attached process
        return subprocess.call(command, env=env)

    def propagate_exit_status(status: int) -> int:
        return status

else:
    _KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
    _FORWARDED_SIGNALS = (*_KEYBOARD_SIGNALS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

    def run_command(command: Sequence[str], env: Mapping[str, str]) -> int:
        """Return the command's exit status, or the negated number of the signal that terminated it.

        On a terminal it shares our process group, and the terminal signals it directly. Elsewhere it
        gets a group of its own, so that a signal to our process group does not reach it twice.
        """
        has_terminal = _get_foreground_group() is not None
        child: subprocess.Popen[bytes] | None = None
        pending_signals: list[int] = []

        def forward_signal(signal_number: int, _: object = None) -> None:
            if child is None:
                pending_signals.append(signal_number)
            elif not (signal_number in _KEYBOARD_SIGNALS and _get_foreground_group() == os.getpgrp()):
                with suppress(ProcessLookupError):
                    (os.kill if has_terminal else os.killpg)(child.pid, signal_number)

        # A signal that is ignored, as under nohup, stays ignored.
        handled = [number for number in _FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous_handlers = {number: signal.signal(number, forward_signal) for number in handled}
        try:
            group = None if has_terminal else 0
            child = subprocess.Popen(command, env=env, process_group=group, close_fds=False)
            for signal_number in pending_signals:
                child.send_signal(signal_number)
            while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED if has_terminal else 0)[1]):
                os.kill(os.getpid(), signal.SIGSTOP)  # Ctrl-Z: the shell waits for us, not for the child
                os.kill(child.pid, signal.SIGCONT)
            child.returncode = os.waitstatus_to_exitcode(status)
            return child.returncode
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def propagate_exit_status(status: int) -> int:
        """Re-raise a terminating signal: a shell stops a script on Ctrl-C only if its child died of it."""
        if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        return status if status >= 0 else 128 - status

    def _get_foreground_group() -> int | None:
        with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
        return None
