add_subdirectory(masklc)
add_subdirectory(examples)
add_subdirectory(benchmarks)
