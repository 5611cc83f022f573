"""A script that copies its input to standard error, without the lines of a back end's log.

`quiet.py` runs it. It imports only the standard library, and so starts at once.
"""

import re
import signal
import sys

_LOG_LINE = re.compile(
    rb"[IWE]\d{4} \d\d:\d\d:[\d.]+ +\d+ \S+:\d+\] "  # F, for a fatal error, passes
    rb"|\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+: [IWE] \S+:\d+\] "
    rb"|WARNING: All log messages before absl::InitializeLog"
    rb"|WARNING:(tensorflow|absl):"
    rb"|INFO: Created TensorFlow Lite "
)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C it ends when its input does
    for line in sys.stdin.buffer:
        if not _LOG_LINE.match(line):
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()
