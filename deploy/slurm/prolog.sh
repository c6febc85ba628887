#!/bin/sh
# Slurm's Prolog: records the job's tasks on this node until epilog.sh runs.

is_starting() {
    is_recording && ! timeout 1 grep -q 'Ctrl-C' "$folder/report.txt"
}

(
    here=${0%/*}
    . "$here/ranksnoop.conf"
    . "$here/common.sh"
    umask 022
    timeout 10 mkdir -p "$RANKSNOOP_RUN" "$folder" || exit
    umask 077
    # Slurm kills a prolog's process group when it ends.
    # shellcheck disable=SC2086
    setsid "$RANKSNOOP" attach --slurm-job "$SLURM_JOB_ID" --dir "$folder" $RANKSNOOP_OPTIONS \
        >>"$folder/report.txt" 2>&1 &
    echo $! >"$pid_file"
    sleep 0.1
    wait_while is_starting
    hand_over
) </dev/null >/dev/null 2>&1

# Any other status would drain the node and requeue the job.
exit 0
