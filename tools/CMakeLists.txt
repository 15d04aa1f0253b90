add_subdirectory(masklc)
add_subdirectory(examples)
