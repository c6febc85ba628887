#!/bin/sh
# Slurm's Prolog: records the job's tasks on this node until epilog.sh runs.

(
    here=${0%/*}
    . "$here/ranksnoop.conf"
    . "$here/common.sh"
    # The node's folder is the user's, and root never touches anything in it.
    folder=$RANKSNOOP_DIR/$SLURM_JOB_ID/$SLURMD_NODENAME
    umask 022
    timeout 10 mkdir -p "$RANKSNOOP_RUN" "$RANKSNOOP_DIR/$SLURM_JOB_ID" || exit
    timeout 10 install -d -m 700 -o "$SLURM_JOB_UID" "$folder" || exit
    umask 077
    # The pipe closes once the recording has begun. Until then it takes any error to the system's log.
    {
        # Slurm kills a prolog's process group when it ends.
        # shellcheck disable=SC2086
        setsid "$RANKSNOOP" attach --slurm-job "$SLURM_JOB_ID" --user "$SLURM_JOB_UID" \
            --dir "$folder" --log "$folder/report.txt" $RANKSNOOP_OPTIONS &
        echo "$! $(start_time $!)" >"$pid_file"
    } 2>&1 | timeout 10 logger -t ranksnoop
) </dev/null >/dev/null 2>&1

# Any other status would drain the node and requeue the job.
exit 0
