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
  {
    flock 9  # Scripts that run side by side take turns, since apt-get would refuse the second.
    "${as_root[@]}" apt-get update -qq || echo "Some package lists could not be updated; trying with those at hand." >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
      -o Dpkg::Use-Pty=0 "${missing[@]}" >/dev/null
  } 9<tools/scripts/common.sh
}

# side_by_side FIRST SECOND: runs two commands without arguments at once, and fails if either does. The second's output
# follows the first's.
side_by_side() (
  log=$(mktemp)
  trap 'cat "$log" && rm "$log"' EXIT
  "$2" >"$log" 2>&1 | "$1"  # Nothing passes through the pipe, but Ctrl-C reaches both ends of one.
)

# unpack_wheels FOLDER WHEEL...: for NVIDIA's wheels, which are wanted for their files alone.
unpack_wheels() {
  need python3-pip ca-certificates
  say "Installing into $1: ${*:2}"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --only-binary :all: --upgrade --target "$@"
}

# conda_environment FOLDER PACKAGE...: makes FOLDER hold those packages of conda-forge, unless it does.
conda_environment() {
  [[ $(cat "$1/installed.txt" 2>/dev/null) != "${*:2}" ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba, conda-forge's package manager, on the PATH." >&2
    exit 1
  fi
  say "Installing into $1: ${*:2}"
  rm -rf "$1"
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
  echo "${*:2}" >"$1/installed.txt"
}
