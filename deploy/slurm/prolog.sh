#!/bin/sh
# Slurm's Prolog: records the job's tasks on this node until epilog.sh runs.

# Those of this node's folders that are too old, or beyond the latest of their user.
old_folders() {
    now=$(date +%s)
    timeout 5 find "$RANKSNOOP_DIR" -mindepth 2 -maxdepth 2 -type d -name "$SLURMD_NODENAME" \
        -printf '%T@ %U %P\n' | sort -rn |
        awk -v oldest=$((now - ${RANKSNOOP_KEEP_DAYS:-14} * 86400)) -v most="${RANKSNOOP_KEEP_JOBS:-50}" \
            '$3 ~ /^[0-9]+\// && (++count[$2] > most || $1 < oldest) { sub("/.*", "", $3); print $2, $3 }'
}

# Each is emptied with its owner's rights. A few at a time keep the prolog short.
remove_folders() {
    tail -n 20 | while read -r owner job; do
        [ -e "$RANKSNOOP_RUN/$job-$SLURMD_NODENAME.pid" ] && continue
        folder=$RANKSNOOP_DIR/$job/$SLURMD_NODENAME
        timeout 5 setpriv --reuid "$owner" --regid 65534 --clear-groups \
            find "$folder" -mindepth 1 -maxdepth 1 \( -name '*.jsonl.zst' -o -name '._*' -o -name report.txt \) -delete
        [ $? = 124 ] && break
        rmdir "$folder" "$RANKSNOOP_DIR/$job"
    done
}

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
    old_folders | remove_folders
) </dev/null >/dev/null 2>&1

# Any other status would drain the node and requeue the job.
exit 0
