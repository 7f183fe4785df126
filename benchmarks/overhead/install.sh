#!/usr/bin/env bash
# Installs the peers into $PEERS_HOME, with one launcher for each in $PEERS_HOME/bin.
# Requires Debian with its archive keyring, and micromamba. Does not require root.
set -euo pipefail

peers_home=$(realpath --canonicalize-missing "${PEERS_HOME:-$HOME/.cache/overhead-peers}")
mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}

# Writes the launcher $1, which runs the remaining arguments followed by its own.
write_launcher() {
    local path=$peers_home/bin/$1
    shift
    printf '#!/bin/sh\nexec %s "$@"\n' "${*@Q}" >"$path"
    chmod +x "$path"
}

# Unpacks packages of $suite with all of their dependencies. `apt-get install` would replace the
# system's C library, and start services on public ports.
unpack_debian() {
    local suite=$1 prefix=$peers_home/$1 archive
    shift
    local apt_directory=$prefix/apt
    local options=(
        --quiet=2 -o "Dir::State=$apt_directory" -o "Dir::State::status=$apt_directory/status"
        -o "Dir::Cache=$apt_directory" -o "Dir::Etc::SourceList=$apt_directory/sources.list"
        -o "Dir::Etc::SourceParts=$apt_directory/none" -o "APT::Sandbox::User=$(id --user --name)"
    )
    rm -rf "$prefix"
    mkdir -p "$apt_directory"/{lists,archives}/partial "$apt_directory/none"
    touch "$apt_directory/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$apt_directory/sources.list"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --yes --download-only --no-install-recommends "$@"
    for archive in "$apt_directory"/archives/*.deb; do
        dpkg-deb --extract "$archive" "$prefix"
    done
    rm -r "$apt_directory"
}

# Writes a launcher PROGRAM-$suite for each path, which runs it with that suite's loader and libraries.
write_debian_launchers() {
    local suite=$1 prefix=$peers_home/$1 path loader library_path
    shift
    loader=$(find "$prefix" -type f -name 'ld-linux*.so.*' -print -quit)
    library_path=$(find "$prefix" -type d \( -path '*/lib/*-linux-gnu' -o -path '*/lib/trafficserver' \) -printf '%p:')
    for path; do
        write_launcher "$(basename "$path")-$suite" \
            env "TS_ROOT=$prefix/usr" "$loader" --library-path "${library_path%:}" "$prefix/$path"
    done
}

mkdir -p "$peers_home/bin"
if ((EUID == 0)) && ! runuser --user nobody -- test -x "$peers_home"; then
    echo "Squid drops root privileges, and could not read $peers_home; set PEERS_HOME=/opt/overhead-peers" >&2
    exit 1
fi
# Debian unstable has no Traffic Server.
unpack_debian bookworm squid-openssl nginx haproxy trafficserver
unpack_debian unstable squid-openssl nginx haproxy
ln -s squid-openssl "$peers_home/unstable/usr/sbin/squid"
for suite in bookworm unstable; do
    write_debian_launchers "$suite" usr/sbin/{squid,nginx,haproxy} usr/lib/squid/security_file_certgen
done
write_debian_launchers bookworm usr/bin/traffic_server

rm -rf "$peers_home/conda"
micromamba create --yes --quiet --prefix "$peers_home/conda" --override-channels --channel conda-forge nginx mitmproxy
write_launcher nginx-conda "$peers_home/conda/sbin/nginx"
write_launcher mitmdump-conda "$peers_home/conda/bin/mitmdump"
echo "installed in $peers_home"
