#!/bin/sh
# Slurm's Epilog: ends the recording that prolog.sh began, which then writes its report.

is_recording() {
    [ -n "$started" ] && [ "$(start_time "$pid")" = "$started" ]
}

(
    here=${0%/*}
    . "$here/ranksnoop.conf"
    . "$here/common.sh"
    read -r pid started <"$pid_file" || exit
    is_recording && kill -TERM "$pid"
    for _ in $(seq 100); do
        is_recording || break
        sleep 0.1
    done
    is_recording && kill -KILL "$pid"
    rm -f "$pid_file"
) </dev/null >/dev/null 2>&1

# Any other status would drain the node.
exit 0
