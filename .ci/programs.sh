# Sourced by .ci/run: installs the outside programs that tests need and this machine lacks. Each entry is PROGRAM:PACKAGE.
debian=(
  chromium:chromium
  curl:curl
  g++:g++
  ibv_devices:ibverbs-utils
  nginx:nginx-light
  pgrep:procps
  prometheus:prometheus
  promtool:prometheus
  redis-sentinel:redis-sentinel
  redis-server:redis-server
)
conda_forge=(
  docker-compose:docker-compose
  etcd:etcd
  helm:kubernetes-helm
  kube-apiserver:kubernetes-server
)

conda_prefix=${XDG_CACHE_HOME:-$HOME/.cache}/pd-router-ci
export PATH=$PATH:/usr/sbin:$conda_prefix/bin

missing() {
  for entry in "$@"; do command -v "${entry%%:*}" >/dev/null || echo "${entry#*:}"; done | sort -u
}

mapfile -t packages < <(missing "${debian[@]}")
if [ ${#packages[@]} -gt 0 ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}" >/dev/null
fi

mapfile -t packages < <(missing "${conda_forge[@]}")
if [ ${#packages[@]} -gt 0 ]; then
  [ -d "$conda_prefix/conda-meta" ] && action=install || action=create
  micromamba "$action" --quiet --yes --prefix "$conda_prefix" --channel conda-forge "${packages[@]}"
fi
