#!/bin/bash
# Builds what users install, into dist/: a manylinux_2_28 wheel, checked by auditwheel, and the C and C++ archive.
# It needs micromamba, which brings conda-forge's compiler, glibc 2.28 and LLVM into the build folder (about 2 GB).
#   tools/package.sh [TARGET...]     those are built too, as portably, in build/package/cmake/bin
# MASKL_PYTHON_VERSION is 3.12 by default, whose wheel has the stable ABI and so serves every later Python too.
source "$(dirname "$0")/scripts/common.sh"

python_version=${MASKL_PYTHON_VERSION:-3.12}
machine=$(uname -m)
folder=$(realpath -m "$build/package")
toolchain=$folder/toolchain runtime=$folder/runtime python=$folder/python-$python_version/bin/python
compiler=$toolchain/bin/$machine-conda-linux-gnu

subdir=linux-${machine/x86_64/64}
conda_environment "$toolchain" "gxx_$subdir=12.4" "sysroot_$subdir=2.28" llvmdev=19.1.7 fmt=9 cli11 nlohmann_json xxhash \
  zlib zstd-static catch2=2 cmake ninja
rm -f "$toolchain/include/iconv.h"  # GNU libiconv's, which would hide glibc's
conda_environment "$runtime" libstdcxx-ng=7.5 libgcc-ng=7.5
conda_environment "$folder/python-$python_version" "python=$python_version" pip
mapfile -t requirements < <(sed -n 's/^requires = //p' pyproject.toml | grep -o '"[^"]*"' | tr -d '"')
export PIP_ROOT_USER_ACTION=ignore
"$python" -m pip install --quiet auditwheel patchelf "${requirements[@]}"

# A process must have one C++ runtime, since exceptions leave the library. So the oldest libstdc++ that manylinux_2_28
# promises is linked as usual, and only what it lacks is taken from the compiler's archive.
mkdir -p "$folder/link"
echo "INPUT($runtime/lib/libstdc++.so.6 $("$compiler-g++" -print-file-name=libstdc++.a))" >"$folder/link/libstdc++.so"
# conda-forge's own specs would put the toolchain's folder on every run path.
"$compiler-g++" -dumpspecs >"$folder/link/specs"

say "Building in $folder/cmake"
options=(
  -DMASKL_STANDALONE=ON -DMASKL_TESTS=ON -DCMAKE_PREFIX_PATH="$toolchain" -DCMAKE_INSTALL_LIBDIR=lib
  -DMASKL_CUDA_INCLUDE_DIR="$folder/python-$python_version/lib/python$python_version/site-packages/nvidia/cu13/include"
  -DCMAKE_{C,CXX}_FLAGS="-specs=$folder/link/specs"
  -DCMAKE_{EXE,SHARED,MODULE}_LINKER_FLAGS="-L$folder/link -Wl,--exclude-libs,ALL"
)
rm -rf "$folder/dist" "$folder"/cmake/{python,src/python/assembled}  # lest a deleted module stay in the package
export PATH=$toolchain/bin:$PATH
CC=$compiler-gcc CXX=$compiler-g++ "$python" -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$folder/dist" \
  -Cbuild-dir="$folder/cmake" "${options[@]/#-D/-Ccmake.define.}" .
(($# == 0)) || cmake --build "$folder/cmake" --target "$@"
cpack --config "$folder/cmake/CPackConfig.cmake" -B "$folder/dist"

say "Checking the wheel, whose library and masklc are also the archive's"
PATH=$(dirname "$python"):$PATH auditwheel repair --plat "manylinux_2_28_$machine" --only-plat \
  --wheel-dir "$folder/dist/checked" "$folder"/dist/*.whl
if "$python" -m zipfile --list "$folder"/dist/checked/*.whl | grep -F maskl.libs/; then
  echo "auditwheel had to add those libraries, which the archive would lack." >&2
  exit 1
fi
mkdir -p dist
cp "$folder"/dist/checked/*.whl "$folder"/dist/*.tar.gz dist
ls -l dist
