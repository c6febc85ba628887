# In a guest: `bond MODE` joins two namespaces by two links of 20 Mbit/s, and `send FLOWS` records
# that many of NCCL's data connections across them, until 16 MB have been seen.

bond() {
    mkdir -p /run /var/run
    for side in near far; do ip netns delete $side 2>/dev/null; ip netns add $side; done
    ip -n near link add bond0 type bond mode $1 miimon 100
    case $1 in
        802.3ad) ip -n far link add bond0 type bond mode $1 miimon 100 ;;
        *) ip -n far link add bond0 type bridge ;;
    esac
    for member in eth0 eth1; do
        ip -n near link add $member type veth peer name $member netns far
        for side in near far; do
            ip -n $side link set $member master bond0
            ip -n $side link set $member up
        done
        tc -n near qdisc add dev $member root tbf rate 20mbit burst 64kb latency 100ms
    done
    ip -n near address add 10.0.0.1/24 dev bond0
    ip -n far address add 10.0.0.2/24 dev bond0
    for side in near far; do ip -n $side link set bond0 up; done
    until ip netns exec near ping -c 1 -W 1 10.0.0.2 >/dev/null; do :; done
}

send() {
    rm -rf captures
    for flow in $(seq $1); do
        sleep 600 | ip netns exec far nc -l -p $((7000 + flow)) >/dev/null 2>&1 &
    done
    until [ $(ip netns exec far netstat -ltn | grep -c LISTEN) -ge $1 ]; do sleep 0.2; done
    ip netns exec near ranksnoop run --dir captures -- sh -c "
        for flow in \$(seq $1); do
            (printf '\154\235\113\374\362\271\112\126\003\0\0\0'; cat /dev/zero) |
                nc 10.0.0.2 \$((7000 + flow)) &
        done
        until ranksnoop report captures | grep -E ' (1[6-9]|[2-9].)\.. MB '; do sleep 1; done
        killall nc" >/dev/null 2>&1
    killall sleep
    echo '=== report'
    ranksnoop report captures --format json
}
