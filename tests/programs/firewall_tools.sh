#!/bin/sh
# Makes ufw and firewalld, unpacked in $1, look installed on one lab host. Whatever they write goes to memory.
set -eu
for kind in mnt net; do
    [ "$(readlink /proc/self/ns/$kind)" != "$(readlink /proc/1/ns/$kind)" ]
done

mount -t tmpfs private /run
mount -t tmpfs private /var/log
mkdir /run/dbus /run/lock /run/root
cp -a "$1/etc" "$1/usr" /run/root
[ ! -d "$1/lib" ] || cp -a "$1/lib" /run/root/usr
# An overlay does not show the files that the lab has mounted.
cp /etc/hosts /etc/resolv.conf /run/root/etc
for folder in etc usr; do
    mkdir /run/$folder.work
    mount -t overlay private -o lowerdir=/$folder,upperdir=/run/root/$folder,workdir=/run/$folder.work /$folder
done

# What the packages' install scripts do, less starting and enabling the services.
policy=/usr/share/polkit-1/actions/org.fedoraproject.FirewallD1
cp $policy.server.policy.choice $policy.policy
cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
sed -i 's/^IPT_SYSCTL=.*/IPT_SYSCTL=/' /etc/default/ufw
