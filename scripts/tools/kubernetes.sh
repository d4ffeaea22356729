#!/usr/bin/env bash
# What the tests of helm/, deploy/ and pod discovery run: a control plane with no nodes, and three checkers.
source "$(dirname "$0")/../lib.sh"

# Copies elsewhere on PATH are not used: the tests depend on these releases.
need() {
    [ -x "$TOOLS/bin/$2" ] || from_conda "$@" ||
        fail "the Kubernetes tests need ${*:2} in .tools/bin. Install micromamba, and this takes them from" \
            "conda-forge ($1); or link your own copies there"
}

need 'kubernetes-helm=4' helm
need 'kubernetes-server=1.34' kube-apiserver kube-controller-manager
need 'kubernetes-client=1.34' kubectl
need etcd etcd
need docker-compose docker-compose

# conda-forge's prometheus has no promtool. Debian's is only unpacked, since installing it starts a server.
unpack_promtool() {
    have apt-get || return 1
    say "unpacking promtool from apt's package"
    local folder=$TOOLS/promtool package=prometheus
    if [ "$(id -u)" = 0 ]; then apt-get update -qq || true; fi
    if apt-cache show promtool 2>/dev/null | grep -q '^Filename:'; then package=promtool; fi
    rm -rf "$folder" && mkdir -p "$folder" &&
        (cd "$folder" && apt-get download -qq "$package" 2>/dev/null && dpkg-deb --extract ./*.deb .) &&
        mv "$folder/usr/bin/promtool" "$TOOLS/bin/" && rm -rf "$folder"
}

have promtool || unpack_promtool ||
    fail "the tests of the alerts need promtool on PATH. It comes with Prometheus: https://prometheus.io/download/"
