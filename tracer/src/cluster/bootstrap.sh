# Becomes the agent on a host. It is given $protocol, and the $machine and $size of the copy on offer.
# Standard input is the controller, which sends nothing more until it is asked.

ask() { printf '@ranksnoop "wants-%s"\n' "$1"; }
fail() { echo "ranksnoop: error: $1" >&2; exit 1; }

# Whether root may trust a path: nobody else can replace it, or any folder above it.
is_safe() {
    [ "$uid" = 0 ] || return 0
    path=$1
    while [ -n "$path" ]; do
        case $(stat -c '%u %A' "$path") in
            '0 '?????-??-? | '0 d'????????t) path=${path%/*} ;;
            *) return 1 ;;
        esac
    done
}

# Whether a folder can take the copy and leave the job 256 MiB. A tmpfs would take the job's memory.
has_room() {
    set -- $(stat -f -c '%a %S %T' "$1")
    case $3 in
        '' | tmpfs | ramfs) return 1 ;;
    esac
    [ $(($1 * $2)) -ge $((size + 256 * 1024 * 1024)) ]
}

# A user may own folders of the inherited PATH. The agent gets it back, to find the job's Python.
on_path=$(command -v ranksnoop)
inherited=$PATH
PATH=/usr/bin:/bin:/usr/sbin:/sbin

# A step of the job or a shell in its pod has these, and would be taken for one of its processes.
unset RANK WORLD_SIZE SLURM_STEP_ID
export NO_COLOR=1
uid=$(id -u) || fail "it has no \`id\`. Install coreutils there"
[ "$uid" = 0 ] || PATH=$inherited

# Asking first spares the host's log a refused command.
if [ "$uid" != 0 ] && { sudo -n -l /bin/sh && sudo -n /bin/sh -c :; } </dev/null >/dev/null 2>&1; then
    ask script
    # By its last word the agent knows to give root back to the caller.
    exec sudo -n /bin/sh -s ranksnoop
fi

for program in /usr/bin/ranksnoop /usr/local/bin/ranksnoop "$on_path"; do
    if [ -x "$program" ] && program=$(readlink -f "$program") && is_safe "$program" &&
        [ "$("$program" internal agent-protocol </dev/null 2>/dev/null)" = "$protocol" ]; then
        PATH=$inherited
        exec "$program" internal agent
    fi
done

[ "$(uname -sm)" = "Linux $machine" ] ||
    fail "it is $(uname -sm), and this ranksnoop is for Linux $machine. Install this release there"

# A controller that is cut off may never close the channel.
limit='timeout 600'
$limit true </dev/null 2>/dev/null || limit=

# The copy loses its name before it gets a byte, so nobody can swap it and nothing stays behind.
for place in /tmp /var/tmp; do
    [ -d "$place" ] && place=$(readlink -f "$place") && is_safe "$place" && has_room "$place" ||
        continue
    folder=$(mktemp -d "$place/ranksnoop.XXXXXX" 2>/dev/null) || continue
    copy=$folder/ranksnoop
    # Under noexec no file counts as executable.
    if touch "$copy" && chmod 755 "$copy" && [ -x "$copy" ]; then
        exec 3<"$copy" 4>"$copy"
        rm -r "$folder"
        ask copy
        $limit head -c "$size" >&4
        exec 4>&-
        [ "$(wc -c <&3)" -eq "$size" ] ||
            fail "only part of ranksnoop could be copied to $place. Install it there"
        PATH=$inherited
        exec /proc/self/fd/3 internal agent
    fi
    rm -r "$folder"
done
fail "neither /tmp nor /var/tmp is on a disk with room for a program. Install this release there"
