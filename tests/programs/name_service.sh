#!/bin/sh
# Makes one daemon the name service of a test host, which has its own mounts:
# name_service.sh UNPACKED_PACKAGES SCRATCH_FOLDER nscd|resolved|resolved-stub|sssd NAME_SERVER
set -eu
packages=$1 scratch=$2 service=$3 server=$4

replace() {
    cat >"$scratch/$(basename "$1")"
    mount --bind "$scratch/$(basename "$1")" "$1"
}

mount -t overlay overlay -o "lowerdir=$packages/usr:/usr" /usr
for folder in /run /var/cache /var/lib /var/log; do
    mount -t tmpfs none $folder
done
case $service in
nscd)
    mkdir /run/nscd
    printf '%s\n' 'enable-cache hosts yes' 'shared hosts yes' 'persistent hosts no' \
        'positive-time-to-live hosts 3600' 'negative-time-to-live hosts 20' >"$scratch/nscd.conf"
    echo 'hosts: files dns' | replace /etc/nsswitch.conf
    exec /usr/sbin/nscd --foreground --config-file "$scratch/nscd.conf"
    ;;
resolved | resolved-stub)
    mkdir -p /run/systemd/resolve /run/systemd/resolved.conf.d
    printf '%s\n' '[Resolve]' "DNS=$server" 'Domains=cluster.test' 'FallbackDNS=' 'LLMNR=no' \
        'MulticastDNS=no' 'DNSSEC=no' >/run/systemd/resolved.conf.d/test.conf
    printf '%s\n' 'nameserver 127.0.0.53' 'search cluster.test' 'options timeout:2' >/etc/resolv.conf
    if [ "$service" = resolved ]; then
        echo 'hosts: files resolve [!UNAVAIL=return] dns'
    else
        echo 'hosts: files dns'
    fi | replace /etc/nsswitch.conf
    chown nobody /run/systemd/resolve
    rights=+net_bind_service,+net_raw,+setpcap
    exec setpriv --reuid=nobody --regid=nogroup --clear-groups --pdeathsig KILL \
        --inh-caps=$rights --ambient-caps=$rights \
        /usr/lib/systemd/systemd-resolved
    ;;
sssd)
    mkdir -p /var/lib/sss/db /var/lib/sss/mc /var/lib/sss/pipes/private /var/lib/sss/pubconf /var/log/sssd
    printf '%s\n' '[sssd]' 'services = nss' 'domains = test' '[nss]' 'entry_negative_timeout = 1' \
        '[domain/test]' 'id_provider = proxy' 'proxy_lib_name = files' 'auth_provider = none' \
        'resolver_provider = proxy' 'proxy_resolver_lib_name = files' >"$scratch/sssd.conf"
    chmod 600 "$scratch/sssd.conf"
    echo 'hosts: sss' | replace /etc/nsswitch.conf
    # The namespace ends its helpers with it.
    exec unshare --pid --kill-child /usr/sbin/sssd --interactive --config "$scratch/sssd.conf"
    ;;
esac
