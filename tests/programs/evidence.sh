#!/bin/sh
# A job with one of each kind of evidence that confining the recorder could cost. It starts as root
# and runs as a user whose files are private. Its argument is a build of linked_nccl.c.
set -e
nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
     add rule inet wall in tcp dport 29700 drop'
iptables-legacy -A INPUT -p tcp --dport 29701 -j DROP

export HOME=/home/ada
install -d -o 4242 -m 700 $HOME /tmp/ada
echo NCCL_SOCKET_IFNAME=ib7 >$HOME/.nccl.conf
cp /usr/bin/python3 $HOME/python3
cp "$1" /tmp/ada/linked_nccl

rank() { RANK=$1 WORLD_SIZE=2 setpriv --reuid 4242 --regid 4242 --clear-groups sh -c "exec $2"; }
rank 0 "/tmp/ada/linked_nccl 200" &
rank 1 "$HOME/python3 -S -c '
import _socket, _thread
listener = _socket.socket(); listener.listen()
def stuck(lock): lock.acquire(); lock.acquire()
stuck(_thread.allocate_lock())'"
