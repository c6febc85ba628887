# In a guest: `bond MODE` joins two namespaces by two links of 12 Mbit/s, and `send FLOWS` records
# that many of NCCL's data connections across them, which carry at least 16 MiB in all.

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
            ip -n $side link set $member mtu 9000 up
        done
        tc -n near qdisc add dev $member root tbf rate 12mbit burst 64kb latency 500ms
    done
    ip -n near address add 10.0.0.1/24 dev bond0
    ip -n far address add 10.0.0.2/24 dev bond0
    for side in near far; do ip -n $side link set bond0 mtu 9000 up; done
    until ip netns exec near ping -c 1 -W 1 10.0.0.2 >/dev/null; do :; done
}

send() {
    rm -rf captures
    : >received
    blocks="bs=256k count=$(($1 == 1 ? 64 : 16))"
    # Like a job's connections, each stays open until the end.
    cat >sender <<END
printf '\154\235\113\374\362\271\112\126\003\0\0\0'; dd if=/dev/zero $blocks; exec sleep 900
END
    echo "dd of=/dev/null iflag=fullblock $blocks; echo >>received; exec cat >/dev/null" >receiver
    for flow in $(seq $1); do
        ip netns exec far nc -l -p $((7000 + flow)) -e sh receiver 2>/dev/null &
    done
    until [ $(ip netns exec far netstat -ltn | grep -c LISTEN) -ge $1 ]; do sleep 0.2; done
    ip netns exec near ranksnoop run --dir captures -- sh -c "
        for flow in \$(seq $1); do nc 10.0.0.2 \$((7000 + flow)) -e sh sender & done
        until [ \$(wc -l <received) = $1 ]; do sleep 1; done
        killall sleep" >/dev/null 2>&1
    echo '=== report'
    ranksnoop report captures --format json
}
