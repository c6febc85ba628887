#!/bin/sh
# Slurm's Epilog: ends the recording that prolog.sh began, which then writes its report.

(
    here=${0%/*}
    . "$here/ranksnoop.conf"
    . "$here/common.sh"
    is_recording && kill -TERM "$(cat "$pid_file")"
    wait_while is_recording
    is_recording && kill -KILL "$(cat "$pid_file")"
    rm -f "$pid_file"
    hand_over
) </dev/null >/dev/null 2>&1

# Any other status would drain the node.
exit 0
