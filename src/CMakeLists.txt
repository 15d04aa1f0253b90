# A folder may include only those before it. Those joined by "|" stand side by side, and cannot include each other.
maskl_order_layers(
  kernels/abi kernels/ptx kernels/language kernels/plan kernels/attention kernels/auxiliary
  "kernels/hopper|kernels/portable" kernels/tables kernels/decode kernels/gather kernels/audit
  src/core src/compiler/ir "src/compiler/lang|src/compiler/passes" src/compiler/schedule src/runtime
  "src/backends/cpu|src/backends/cuda" src/api)

foreach(layer core compiler/ir compiler/lang compiler/passes compiler/schedule runtime runtime/cache backends/cuda
              backends/cpu api python)
  add_subdirectory(${layer})
endforeach()
