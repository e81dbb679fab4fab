# Sourced by the other scripts. `use_venv [EXTRA]` puts an environment that holds this checkout first on PATH.
# It makes .venv, and installs again when pyproject.toml changes. VENV names a ready environment to use instead.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_venv() {
  local extra=${1:-} venv=${VENV:-$root/.venv}
  local installed_from=$venv/installed-$extra.toml
  if [ -z "${VENV:-}" ] && ! cmp -s "$root/pyproject.toml" "$installed_from"; then
    echo "Installing pd-router${extra:+[$extra]} in $venv" >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${extra:+[$extra]}" >&2
    cp "$root/pyproject.toml" "$installed_from"
  fi
  export PATH=$venv/bin:$PATH
}
