# What prolog.sh and epilog.sh share. Slurm gives them no PATH.
PATH=/usr/sbin:/usr/bin:/sbin:/bin

folder=$RANKSNOOP_DIR/$SLURM_JOB_ID/$SLURMD_NODENAME
pid_file=$RANKSNOOP_RUN/$SLURM_JOB_ID-$SLURMD_NODENAME.pid

# Whether the pid on file is still this job's ranksnoop.
is_recording() {
    tr '\0' ' ' 2>/dev/null <"/proc/$(cat "$pid_file")/cmdline" |
        grep -qF -e "--slurm-job $SLURM_JOB_ID "
}

# Waits for at most ten seconds while a command succeeds.
wait_while() {
    for _ in $(seq 100); do
        "$@" || return 0
        sleep 0.1
    done
}

# The folders stay root's, so the user cannot steer root's writes with a link.
hand_over() {
    timeout 10 chown "$SLURM_JOB_UID" "$folder"/*
}
