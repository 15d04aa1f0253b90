# What the scripts in tools/ share. Sourcing it moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

build=${MASKL_BUILD_DIR:-build}

say() { printf '\n== %s\n' "$*"; }

# need PACKAGE...: installs those Debian or Ubuntu packages that are missing, and names them first.
need() {
  if ! command -v apt-get >/dev/null; then
    say "This system has no apt-get, so it must already have the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing with apt-get: ${missing[*]}"
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "That takes root, and there is no sudo. Install them as root, then run this again." >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq || echo "Some package lists could not be updated; trying with those at hand." >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    -o Dpkg::Use-Pty=0 "${missing[@]}" >/dev/null
}

# unpack_wheels FOLDER WHEEL...: for NVIDIA's wheels, which are wanted for their files alone.
unpack_wheels() {
  need python3-pip ca-certificates
  say "Installing into $1: ${*:2}"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --only-binary :all: --upgrade --target "$@"
}
