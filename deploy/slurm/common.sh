# What prolog.sh and epilog.sh share. Slurm gives them no PATH.
PATH=/usr/sbin:/usr/bin:/sbin:/bin

pid_file=$RANKSNOOP_RUN/$SLURM_JOB_ID-$SLURMD_NODENAME.pid

# A running process's start time, which tells it from a later one with its pid.
start_time() {
    sed 's/.*) //' "/proc/$1/stat" | grep -v '^Z' | cut -d ' ' -f 20
}
